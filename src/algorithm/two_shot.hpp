// Two-shot: a round has a chunk for each rank, its owner. In the first shot the ranks that have data send each chunk to
// its owner, which reduces it; in the second the owner hands it to everyone. Two hops at any rank count, and no more
// bytes on a rank's links than a ring would put there.
#pragma once

#include "algorithm/direct.hpp"

namespace braid {

struct TwoShot : Direct<TwoShot> {
  static constexpr Algorithm kId = Algorithm::twoShot;
  static constexpr const char* kName = "TwoShot";
  static constexpr Route kRoute = Route::mesh;

  static constexpr bool serves(Collective kind) {
    return kind == Collective::allReduce || kind == Collective::broadcast || kind == Collective::reduce;
  }
  static constexpr int parts(Collective /*kind*/, const CommSize& commSize) { return commSize.ranks; }
  static constexpr Hops hops(Collective /*kind*/, const CommSize& /*commSize*/) { return {2, 2}; }
  static BRAID_PORTABLE Delays delays(Collective /*kind*/) { return {1, 2}; }

  static BRAID_PORTABLE Step round(const Shape& shape, int channel, uint64_t round) {
    const uint64_t at = roundOffset(shape, channel, round, shape.ranks);
    const uint64_t owned = at + uint64_t{shape.chunk} * shape.rank;
    const bool isRoot = shape.rank == shape.root;
    const Ports mesh = allRanks(Route::mesh, shape);
    const Ports fan = allRanks(Route::fan, shape);

    Step step{.spread = {.ports = mesh, .bytes = shape.chunk, .offset = at, .stride = shape.chunk, .end = shape.bytes},
              .combine = {.from = mesh,
                          .to = fan,
                          .bytes = chunkBytes(shape, owned),
                          .input = owned,
                          .output = owned,
                          .finishes = reduces(shape.collective)},
              .collect = {.ports = fan, .bytes = shape.chunk, .offset = at, .stride = shape.chunk, .end = shape.bytes}};
    if (shape.collective == Collective::broadcast) {
      step.combine.from = isRoot ? Ports{} : onePort(Route::mesh, shape.root);
      if (!isRoot) {
        step.spread = {};
        step.combine.input = kNowhere;
      }
    } else if (shape.collective == Collective::reduce && !isRoot) {
      // A fan reaches every peer, so the others take its slots and read nothing.
      step.combine.output = kNowhere;
      step.collect.bytes = 0;
    }
    return step;
  }
};

}  // namespace braid
