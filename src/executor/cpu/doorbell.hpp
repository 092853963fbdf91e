// A futex on which a CPU rank sleeps until a peer has stored something for it. The word lies at the start of the rank's
// arena, and is 1 while the rank wants to be woken.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>

#include "protocol/atomics.hpp"

namespace braid::cpu {

/// All accesses are relaxed, since a fence in ring() would slow every step. A ring can therefore be missed if it
/// coincides with arm(), so the sleeper polls its links again for a while after arming, and never sleeps without a
/// limit.
class Doorbell {
 public:
  explicit Doorbell(std::byte* arena) : armed_(reinterpret_cast<uint32_t*>(arena)) {}

  void arm() const { storeRelaxed(*armed_, 1U); }
  void disarm() const { storeRelaxed(*armed_, 0U); }

  /// Returns at once if the doorbell has rung since arm().
  void sleep(std::chrono::nanoseconds limit) const {
    const timespec timeout{0, limit.count()};
    syscall(SYS_futex, armed_, FUTEX_WAIT, 1, &timeout);
  }

  void ring() const {
    if (loadRelaxed(*armed_) == 0) return;
    disarm();
    syscall(SYS_futex, armed_, FUTEX_WAKE, 1);
  }

 private:
  uint32_t* armed_;
};

}  // namespace braid::cpu
