// A warp's run of consecutive tiles in a slot.
#pragma once

#include "executor/cuda/device/slot_format.cuh"

namespace braid::gpu {

/// A link's next slot.
struct alignas(16) Slot {
  std::byte* area;  ///< Null if the link is not used.
  uint64_t sequence;
};

/// How many of `bytes` lie in the part that starts at `first` and holds at most `most`.
BRAID_DEVICE int bytesWithin(int bytes, int first, int most) { return min(max(bytes - first, 0), most); }

template <Protocol kProtocol, size_t kTiles>
BRAID_DEVICE void sendRun(Slot slot, int firstTile, int bytes, const std::array<Pack, kTiles>& packs) {
  using Format = SlotFormat<kProtocol>;
  const End end{slot.area + static_cast<unsigned>(firstTile * Format::kTileBytes), slot.sequence};
  if constexpr (kProtocol == Protocol::ll128) __syncwarp();
#pragma unroll
  for (int tile = 0; tile < int{kTiles}; ++tile) {
    if (Format::hasLine(tile, bytes)) Format::store(end, tile, packs[tile]);
  }
}

/// Returns false if the rank has stopped.
template <Protocol kProtocol, size_t kTiles>
BRAID_DEVICE bool receiveRun(Slot slot, int firstTile, int bytes, AbortCheck& abortCheck,
                             std::array<Pack, kTiles>& packs, int sender = LineWait::kAnySender) {
  using Format = SlotFormat<kProtocol>;
  std::byte* lines = slot.area + static_cast<unsigned>(firstTile * Format::kTileBytes);
  // Lines that are not loaded pass for full. A check with branches would make each load wait for the one before.
#pragma unroll
  for (Pack& line : packs) line = Format::fullLine(slot.sequence);
  if constexpr (kProtocol == Protocol::ll128) __syncwarp();
  const bool arrived = Format::await(abortCheck, sender, [&] {
#pragma unroll
    for (int tile = 0; tile < int{kTiles}; ++tile) {
      if (Format::hasLine(tile, bytes)) packs[tile] = Format::load(lines, tile);
    }
    if constexpr (Format::kFlagged && kTiles > 1) __syncwarp();
    uint32_t wrong = 0;
#pragma unroll
    for (const Pack& line : packs) wrong |= Format::wrongFlagBits(line, slot.sequence);
    return wrong == 0 || !Format::checksFlag();
  });
#pragma unroll
  for (Pack& line : packs) line = Format::packIn(line);
  return arrived;
}

}  // namespace braid::gpu
