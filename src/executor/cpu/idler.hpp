// What a CPU rank does while all its steps are blocked: spin, then yield the core, then sleep.
#pragma once

#include <sched.h>

#include "base/deadline.hpp"
#include "executor/cpu/doorbell.hpp"

namespace braid::cpu {

/// The processor's hint for a spinning wait, to put between two polls.
inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

class Idler {
 public:
  /// `crowded` says that a peer may need this very core, so that spinning would hold it up. `allPeersRing` says that
  /// every awaited peer rings this doorbell. That is not so in a group over several communicators, whose sleeps must be
  /// short.
  Idler(Doorbell doorbell, bool crowded, bool allPeersRing)
      : doorbell_(doorbell), spinLimit_(crowded ? 0 : kSpins), sleepLimit_(allPeersRing ? kLongSleep : kShortSleep) {}
  Idler(const Idler&) = delete;
  Idler& operator=(const Idler&) = delete;
  ~Idler() { reset(); }

  /// Whether the wait has lasted long enough to look for aborts and departed peers.
  [[nodiscard]] bool isLong() const { return idles_ > spinLimit_; }

  /// Whether the next idle() sleeps.
  [[nodiscard]] bool willSleep() const { return armedFor_ == kPollsWhileArmed; }

  void reset() {
    idles_ = 0;
    if (armedFor_ > 0) doorbell_.disarm();
    armedFor_ = 0;
  }

  void idle() {
    if (++idles_ <= spinLimit_) {
      relax();
      return;
    }
    if (idles_ == spinLimit_ + 1) yieldingSince_ = Clock::now();
    if (willSleep()) {
      doorbell_.sleep(sleepLimit_);
      doorbell_.arm();
      armedFor_ = 1;
      return;
    }
    if (armedFor_ > 0) {
      ++armedFor_;
    } else if (Clock::now() - yieldingSince_ > kYieldTime) {
      doorbell_.arm();
      armedFor_ = 1;
    }
    sched_yield();
  }

 private:
  static constexpr uint64_t kSpins = 500;
  static constexpr int kPollsWhileArmed = 4;
  /// How long the rank yields before it sleeps: several times what it takes to wake a sleeping core.
  static constexpr std::chrono::microseconds kYieldTime{500};
  static constexpr std::chrono::microseconds kShortSleep{200};
  static constexpr std::chrono::microseconds kLongSleep{50'000};

  Doorbell doorbell_;
  uint64_t spinLimit_;
  std::chrono::microseconds sleepLimit_;
  uint64_t idles_ = 0;
  int armedFor_ = 0;  ///< The polls since the doorbell was armed; 0 if it is not armed.
  Clock::time_point yieldingSince_;
};

}  // namespace braid::cpu
