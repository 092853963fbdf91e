// Double binary tree: chunks are reduced on the way up a tree and copied on the way down, in logarithmically many hops.
// The two ways are separate lanes, so chunks keep rising while earlier ones come down. Even and odd channels use two
// trees in which no rank, or no host if there are several, is an inner node twice, which evens out the load.
// wiring.cpp builds the trees.
#pragma once

#include <bit>

#include "algorithm/step.hpp"

namespace braid {

struct Tree : Traits {
  static constexpr Algorithm kId = Algorithm::tree;
  static constexpr const char* kName = "Tree";
  static constexpr Route kRoute = Route::tree;
  static constexpr TrafficPattern kPattern = TrafficPattern::tree;
  static constexpr int kLanes = 2;
  static constexpr int kUpLane = 0;

  static constexpr bool serves(Collective kind) { return kind == Collective::allReduce; }
  static constexpr int parts(Collective /*kind*/, const CommSize& /*commSize*/) { return 1; }
  static constexpr Hops hops(Collective /*kind*/, const CommSize& commSize) {
    return {2 * commSize.treeDepth, 2 * static_cast<int>(std::bit_width(static_cast<unsigned>(commSize.hosts - 1)))};
  }

  static BRAID_PORTABLE uint64_t steps(const Shape& shape) { return shape.rounds; }

  static BRAID_PORTABLE Step step(const Shape& shape, const ChannelTopology& topo, const Position& at) {
    const uint64_t offset = roundOffset(shape, at.channel, at.index, 1);
    const uint32_t bytes = chunkBytes(shape, offset);
    const Ports parent = onePort(Route::tree, 0);
    const Ports children{Route::tree, 1, topo.children};

    if (!topo.hasParent) {
      if (at.lane != kUpLane) return {};
      return {
          .combine = {
              .from = children, .to = children, .bytes = bytes, .input = offset, .output = offset, .finishes = true}};
    }
    if (at.lane == kUpLane) return {.combine = {.from = children, .to = parent, .bytes = bytes, .input = offset}};
    return {.combine = {.from = parent, .to = children, .bytes = bytes, .output = offset}};
  }
};

}  // namespace braid
