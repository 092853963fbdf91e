// Calls for which a GPU has leaner kernels. The slots they fill are the same as in any other kernel.
#pragma once

#include <algorithm>

#include "plan/task.hpp"

namespace braid {

/// In the kernels for lone calls, a warp moves at most this many tiles of a slot.
constexpr int kRunTiles = 4;
constexpr int kDirectWarps = 31;
constexpr int kRingWarps = 16;

/// The most tiles that a flagged slot may have for those kernels. A direct call shares its warps out among the ranks.
constexpr int mostDirectTiles(int ranks) { return kRunTiles * std::max(kDirectWarps / ranks, 1); }
constexpr int kMostRingTiles = kRunTiles * kRingWarps;

inline bool isDirectAndFlagged(Algorithm algorithm, Protocol protocol) {
  return (algorithm == Algorithm::oneShot || algorithm == Algorithm::twoShot) && protocol != Protocol::simple;
}

/// Whether there is a kernel for such a call when it is alone.
inline bool hasOwnKernel(Algorithm algorithm, Protocol protocol) {
  return algorithm == Algorithm::ring || isDirectAndFlagged(algorithm, protocol);
}

/// A direct call that is over in one round of flagged lines.
inline bool isShort(const Shape& shape, Protocol protocol) {
  return shape.rounds == 1 && isDirectAndFlagged(shape.algorithm, protocol);
}

/// A short call under LL in which a warp has one tile.
inline bool isTiny(const Shape& shape, Protocol protocol) {
  constexpr uint32_t kTilePayload = 256;
  return isShort(shape, protocol) && protocol == Protocol::ll &&
         ceilDiv(shape.chunk, kTilePayload) * shape.ranks <= kDirectWarps;
}

/// A thread that drives several GPUs enqueues all of one's launches first, and would wait for ever at a full queue. So
/// only this many of a group's calls may take launches that others could have shared.
constexpr size_t kMostCallsApart = 64;

/// A group that is nothing but a few small all-reduces can be gathered: its bundle is a one-shot call under LL in
/// chunks that are as small, and a kernel reaches the calls' own buffers with no staging.
constexpr size_t kMaxFusedCalls = 128;
constexpr int kMaxFusedRanks = 8;
constexpr uint32_t kMaxFusedChunk = 4096;
constexpr int kMaxFusedRounds = 2;
constexpr uint32_t kFusedAlignment = 256;

}  // namespace braid
