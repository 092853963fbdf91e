// Lone calls so small that a GPU has leaner kernels for them. The slots they fill are the same as in any other kernel.
#pragma once

#include "plan/task.hpp"

namespace braid {

/// A direct call that is over in one round of flagged lines.
inline bool isShort(const Shape& shape, Protocol protocol) {
  return shape.rounds == 1 && protocol != Protocol::simple &&
         (shape.algorithm == Algorithm::oneShot || shape.algorithm == Algorithm::twoShot);
}

constexpr int kMaxTinyRanks = 8;
constexpr uint32_t kMaxTinyChunk = 4096;

/// A short one-shot call under LL in which a thread has one pack for each peer.
inline bool isTiny(const Shape& shape, Protocol protocol) {
  return shape.rounds == 1 && protocol == Protocol::ll && shape.algorithm == Algorithm::oneShot &&
         shape.chunk <= kMaxTinyChunk && shape.ranks <= kMaxTinyRanks;
}

/// A group that is nothing but a few small all-reduces can be gathered: its bundle is a one-shot call under LL in
/// chunks that are as small, and a kernel reaches the calls' own buffers with no staging.
constexpr size_t kMaxGatheredCalls = 128;
constexpr int kMaxGatheredRounds = 2;
constexpr uint32_t kGatheredAlignment = 256;

}  // namespace braid
