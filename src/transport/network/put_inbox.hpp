// Holds the puts that a PutServer has received for windows in GPU memory, until the GPU takes them from a PutRing.
//
// The server could copy them with CUDA. But its stream may share a hardware queue with the stream that waits for the
// put, and would then never run. So the waiting kernel itself moves the data.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/deadline.hpp"
#include "protocol/put_ring.hpp"

namespace braid {

/// The server's lock guards it.
class PutInbox {
 public:
  /// `signals` has kSignals counters for each rank. Both must outlive the inbox.
  PutInbox(PutRing& ring, std::span<uint32_t> signals) : ring_(ring), signals_(signals) {}

  /// Takes at most PutRing::kEntryBytes for the window with that serial.
  void write(uint64_t serial, std::byte* target, std::span<const std::byte> data);
  void signal(int peer, uint64_t signal);
  /// Lets only the launches up to `lastLaunch` write to that window, and holds `memory` for as long as they might. The
  /// server's thread drops it, and must not call CUDA.
  void withdraw(uint64_t serial, uint64_t lastLaunch, std::shared_ptr<void> memory);

  /// Posts what the ring has room for. Returns how soon to call it again, or nothing if no put is left over.
  std::optional<Clock::duration> advance();
  /// Whether the server must stop reading until the rank has waited for a signal. Ranks often all put before any waits,
  /// so there is room to fill every window, and 1 GiB more.
  [[nodiscard]] bool isFull(size_t bytesOfWindows) const { return backlogBytes_ >= bytesOfWindows + (size_t{1} << 30); }

 private:
  struct Pending {
    uint64_t serial = 0;
    PutRing::Entry entry;
    std::vector<std::byte> payload;
  };

  struct Withdrawn {
    uint32_t end;  ///< How many entries must have been taken before the memory may go.
    std::shared_ptr<void> memory;
  };

  Pending& append(uint64_t serial, std::byte* target);

  PutRing& ring_;
  std::span<uint32_t> signals_;
  std::deque<Pending> backlog_;
  size_t backlogBytes_ = 0;
  std::array<uint64_t, PutRing::kEntries> postedSerials_{};
  std::deque<Withdrawn> withdrawn_;
  Clock::time_point postedAt_;
};

}  // namespace braid
