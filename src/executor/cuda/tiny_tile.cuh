// One tile under LL between at most 8 ranks, with a pack for each in the thread's registers.
#pragma once

#include "executor/cuda/control.cuh"

namespace braid::gpu {

using TinyEnds = std::array<End, kMaxTinyRanks>;
using TinyPacks = std::array<Pack, kMaxTinyRanks>;

/// A port with no slot gives `own`. Returns false if the rank has stopped.
BRAID_DEVICE bool receivePacks(const TinyEnds& ends, int tile, bool hasLine, Pack own, Sentinel& sentinel,
                               TinyPacks& packs) {
  using Format = Wire<Protocol::ll>;
  const bool arrived = Format::await(sentinel, [&] {
    bool full = true;
#pragma unroll
    for (int i = 0; i < kMaxTinyRanks; ++i) {
      if (hasLine && ends[i].slot != nullptr) packs[i] = Format::load(ends[i].slot, tile);
    }
#pragma unroll
    for (int i = 0; i < kMaxTinyRanks; ++i)
      full &= !hasLine || ends[i].slot == nullptr || Format::isFull(packs[i], ends[i].sequence);
    return full;
  });
#pragma unroll
  for (int i = 0; i < kMaxTinyRanks; ++i) packs[i] = select(ends[i].slot == nullptr, own, Format::packIn(packs[i]));
  return arrived;
}

BRAID_DEVICE Pack reducePacks(const TinyPacks& packs, int count, const Reduction& how) {
  return withElement(how.dataType(), [&]<class Element>(Element) {
    using Packs = PackMath<Element, Wire<Protocol::ll>::kPackBytes>;
    const auto headroom = Arithmetic<Element>::headroom(how);
    typename Packs::Values total{};
    Packs::foldInto(total, true, packs, count, headroom, how);
    return Packs::finish(total, true, headroom, how);
  });
}

}  // namespace braid::gpu
