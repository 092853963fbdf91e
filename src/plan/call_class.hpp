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

}  // namespace braid
