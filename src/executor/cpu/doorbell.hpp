// Lets a CPU rank sleep until a peer has stored something for it. It lies at the start of the rank's arena.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>

#include "protocol/atomics.hpp"

namespace braid::cpu {

/// Ringing takes no fence, which would slow every step. A ring can therefore be missed if it coincides with arm(), so
/// the sleeper looks at its links again for a while after arming, and never sleeps without a limit.
class Doorbell {
 public:
  explicit Doorbell(std::byte* arena) : armed_(reinterpret_cast<uint32_t*>(arena)) {}

  void arm() const { storeRelaxed(*armed_, 1U); }
  void disarm() const { storeRelaxed(*armed_, 0U); }

  /// Returns at once if the bell has rung since arm().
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
