// Chooses how a CPU rank fills Simple slots: through the caches, or with streaming (non-temporal) stores. Where cores
// share no cache, taking a slot's cache lines back from their readers costs more than writing to memory. Nothing tells
// a virtual machine which case it is in, and the case changes as threads move, so now and then a copy is timed both
// ways. Readers see no difference.
#pragma once

#include <cstddef>
#include <cstdint>

namespace braid::cpu {

class SlotWriter {
 public:
  /// Whether write() is likely to use streaming stores. A result should then not be reduced straight into a slot.
  [[nodiscard]] bool streams(size_t bytes) const { return bytes >= kLeastStreamed && votes_ > kMostVotes / 2; }

  void write(std::byte* slot, const std::byte* payload, size_t bytes);

 private:
  /// Below this size, the wait for memory outweighs the gain from streaming.
  static constexpr size_t kLeastStreamed = 4096;
  static constexpr int kMostVotes = 3;
  static constexpr uint32_t kWritesPerTrial = 256;

  void writeOnTrial(std::byte* slot, const std::byte* payload, size_t bytes);

  int votes_ = 0;  ///< Votes for streaming. One trial that was interrupted cannot overturn a full count.
  uint32_t writes_ = 0;
};

}  // namespace braid::cpu
