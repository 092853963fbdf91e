// Zero copy: where every rank can reach all ranks' buffers, no byte needs a link. Each rank runs its passages, which
// read inputs and write outputs, whoever's they are. A block that has no owner is cut into a slice for each rank, as in
// two-shot. Only the rank that reads a byte writes where it lies, so calls work in place, all-to-all aside.
#pragma once

#include "algorithm/step.hpp"

namespace braid {

/// Reduces the same bytes of some ranks' inputs as one pairwise tree, and writes the result to some ranks' outputs.
struct Passage {
  struct Side {
    int firstRank;
    int ranks;
    uint64_t offset;
  };

  Side from;
  Side to;
  uint64_t bytes;
};

struct ZeroCopy {
  /// A whole number of the GPU's tiles.
  static constexpr uint64_t kSliceAlignment = 512;

  /// Where there are several, each is a plain copy from one rank to one.
  static BRAID_PORTABLE int passages(const Shape& shape) {
    return shape.collective == Collective::allToAll ? shape.ranks : 1;
  }

  static BRAID_PORTABLE Passage passage(const Shape& shape, int index) {
    const auto all = [&](uint64_t offset) { return Passage::Side{0, shape.ranks, offset}; };
    const auto one = [](int rank, uint64_t offset) { return Passage::Side{rank, 1, offset}; };
    const uint64_t ownBlock = shape.rank * shape.bytes;
    const uint64_t share = roundUp(ceilDiv<uint64_t>(shape.bytes, shape.ranks), kSliceAlignment);
    const uint64_t slice = shape.rank * share;
    const uint64_t sliceBytes = slice >= shape.bytes ? 0 : shape.bytes - slice < share ? shape.bytes - slice : share;

    switch (shape.collective) {
      case Collective::allReduce:
        return {all(slice), all(slice), sliceBytes};
      case Collective::reduce:
        return {all(slice), one(shape.root, slice), sliceBytes};
      case Collective::broadcast:
        return {one(shape.root, slice), all(slice), sliceBytes};
      case Collective::reduceScatter:
        return {all(ownBlock), one(shape.rank, 0), shape.bytes};
      case Collective::allGather:
        return {one(shape.rank, 0), all(ownBlock), shape.bytes};
      case Collective::gather:
        return {one(shape.rank, 0), one(shape.root, ownBlock), shape.bytes};
      case Collective::scatter:
        return {one(shape.root, ownBlock), one(shape.rank, 0), shape.bytes};
      default:
        // Each rank starts elsewhere, so that none is everyone's source at once.
        const int peer = (shape.rank + index) % shape.ranks;
        return {one(peer, ownBlock), one(shape.rank, peer * shape.bytes), shape.bytes};
    }
  }
};

}  // namespace braid
