// How a worker warp stores its run of tiles in a slot, and how it polls for runs from one slot or several. Every kernel
// that uses slots goes through these. `bytes` counts the payload from the run's first tile on.
#pragma once

#include "executor/cuda/device/abort_check.cuh"
#include "executor/cuda/device/slot_format.cuh"

namespace braid::gpu {

template <Protocol kProtocol, size_t kTiles>
BRAID_DEVICE void sendRun(Slot slot, int firstTile, int bytes, const Run<kTiles>& packs) {
  using Format = SlotFormat<kProtocol>;
  const Slot run = Format::from(slot, firstTile);
  if constexpr (kProtocol == Protocol::ll128) __syncwarp();
#pragma unroll
  for (int tile = 0; tile < int{kTiles}; ++tile) {
    if (Format::hasVector(tile, bytes)) Format::store(run, tile, packs[tile]);
  }
}

/// The flag poll. It loads the run from `slotOf(i)` for each source that `isWanted(i)`, again and again until all flags
/// are there. Under Simple the control warp has seen the headers, and one pass is enough. Returns false if the rank has
/// stopped. For `sender`, see FlagWait.
template <Protocol kProtocol, size_t kSources, size_t kTiles, class SlotOf, class IsWanted>
BRAID_DEVICE bool receiveRuns(SlotOf slotOf, IsWanted isWanted, int firstTile, int bytes, AbortCheck& abortCheck,
                              Operands<kSources, kTiles>& packs, int sender = FlagWait::kAnySender) {
  using Format = SlotFormat<kProtocol>;
  const auto forEachVector = [&](auto visit) {
#pragma unroll
    for (int source = 0; source < int{kSources}; ++source) {
#pragma unroll
      for (int tile = 0; tile < int{kTiles}; ++tile) visit(packs[tile][source], source, tile);
    }
  };
  const auto haveArrived = [&] {
    forEachVector([&](uint4& vector, int source, int tile) {
      if (isWanted(source) && Format::hasVector(tile, bytes))
        vector = Format::load(Format::from(slotOf(source), firstTile), tile);
    });
    // This keeps the compiler from moving a check between the loads, which must all be in flight together.
    if constexpr (Format::kFlagged && kTiles > 1) __syncwarp();
    uint32_t wrong = 0;
    forEachVector(
        [&](const uint4& vector, int source, int) { wrong |= Format::wrongFlagBits(vector, slotOf(source).sequence); });
    return wrong == 0 || !Format::checksFlag();
  };

  // Vectors that are not loaded pass for arrived. A check with branches would make each load wait for the one before.
  forEachVector([&](uint4& vector, int source, int) { vector = Format::flagsOnly(slotOf(source).sequence); });
  if constexpr (kProtocol == Protocol::ll128) __syncwarp();
  const auto missingSender = [&] {
    if (sender != FlagWait::kSourcesAreRanks) return sender;
    int missing = FlagWait::kAnySender;
    forEachVector([&](const uint4& vector, int source, int) {
      if (Format::checksFlag() && Format::wrongFlagBits(vector, slotOf(source).sequence) != 0) missing = source;
    });
    return missing;
  };
  const auto poll = [&] {
    for (FlagWait wait(abortCheck); !__all_sync(kFullMask, haveArrived());) {
      if (__any_sync(kFullMask, wait.givesUp(missingSender))) return false;
    }
    return true;
  };
  const bool arrived = Format::kFlagged ? poll() : haveArrived();
  forEachVector([](uint4& vector, int, int) { vector = Format::packIn(vector); });
  return arrived;
}

/// As receiveRuns(), from one slot.
template <Protocol kProtocol, size_t kTiles>
BRAID_DEVICE bool receiveRun(Slot slot, int firstTile, int bytes, AbortCheck& abortCheck, Run<kTiles>& packs,
                             int sender = FlagWait::kAnySender) {
  Operands<1, kTiles> received;
  const bool arrived = receiveRuns<kProtocol>([&](int) { return slot; }, [](int) { return true; }, firstTile, bytes,
                                              abortCheck, received, sender);
#pragma unroll
  for (size_t tile = 0; tile < kTiles; ++tile) packs[tile] = received[tile][0];
  return arrived;
}

}  // namespace braid::gpu
