// One-shot: every byte crosses one link, straight from the rank that has it to each rank that needs it, which reduces
// for itself. It has the least latency. An all-reduce moves each input to every peer, so it suits small messages;
// the collectives with a block for each rank move no more than they must.
#pragma once

#include "algorithm/direct.hpp"

namespace braid {

struct OneShot : Direct<OneShot> {
  static constexpr Algorithm kId = Algorithm::oneShot;
  static constexpr const char* kName = "OneShot";
  static constexpr Route kRoute = Route::mesh;

  static constexpr bool serves(Collective kind) { return !isTransfer(kind); }
  static constexpr int parts(Collective /*kind*/, const CommSize& /*commSize*/) { return 1; }
  static constexpr Hops hops(Collective /*kind*/, const CommSize& /*commSize*/) { return {1, 1}; }
  static BRAID_PORTABLE Delays delays(Collective kind) { return {reduces(kind) ? 1 : 0, 1}; }

  static BRAID_PORTABLE Step round(const Shape& shape, int channel, uint64_t round) {
    const uint64_t at = roundOffset(shape, channel, round, 1);
    const uint64_t inOwnBlock = shape.rank * shape.bytes + at;
    const uint32_t bytes = chunkBytes(shape, at);
    const Ports mesh = allRanks(Route::mesh, shape);
    const Ports fan = allRanks(Route::fan, shape);
    const Pieces blockEach{.ports = mesh, .bytes = bytes, .offset = at, .stride = shape.bytes};
    const Pieces withRoot{.ports = onePort(Route::mesh, shape.root), .bytes = bytes, .offset = at};
    const bool isRoot = shape.rank == shape.root;

    switch (shape.collective) {
      case Collective::allReduce:
        return {.spread = {.ports = fan, .bytes = bytes, .offset = at},
                .combine = {.from = fan, .bytes = bytes, .input = at, .output = at, .finishes = true}};
      case Collective::reduce:
        if (!isRoot) return {.spread = withRoot};
        return {.combine = {.from = mesh, .bytes = bytes, .input = at, .output = at, .finishes = true}};
      case Collective::reduceScatter:
        return {.spread = blockEach,
                .combine = {.from = mesh, .bytes = bytes, .input = inOwnBlock, .output = at, .finishes = true}};
      case Collective::broadcast:
        if (isRoot) return {.combine = {.to = fan, .bytes = bytes, .input = at, .output = at}};
        return {.collect = {.ports = onePort(Route::fan, shape.root), .bytes = bytes, .offset = at}};
      case Collective::allGather:
        return {.combine = {.to = fan, .bytes = bytes, .input = at, .output = inOwnBlock},
                .collect = {.ports = fan, .bytes = bytes, .offset = at, .stride = shape.bytes}};
      case Collective::gather:
        if (!isRoot) return {.spread = withRoot};
        return {.combine = {.bytes = bytes, .input = at, .output = inOwnBlock}, .collect = blockEach};
      case Collective::scatter:
        if (!isRoot) return {.collect = withRoot};
        return {.spread = blockEach, .combine = {.bytes = bytes, .input = inOwnBlock, .output = at}};
      default:
        return {.spread = blockEach,
                .combine = {.bytes = bytes, .input = inOwnBlock, .output = inOwnBlock},
                .collect = blockEach};
    }
  }
};

}  // namespace braid
