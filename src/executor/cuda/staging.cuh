// The loads and stores of the staged algorithms, between a user's buffer and a channel's scratch.
#pragma once

#include "algorithm/staging.hpp"
#include "executor/cuda/sentinel.cuh"

namespace braid::gpu {

/// `thread` counts among the `threads` that share the move. Out of line, since few calls are staged.
inline __device__ __noinline__ void runStaging(Staging staging, Reduction how, const std::byte* from, std::byte* to,
                                               int bytes, int thread, int threads) {
  withElement(how.dataType(), [&]<class Element>(Element) {
    const int count = bytes / static_cast<int>(sizeof(typename Element::Stored));
    for (int i = thread; i < count; i += threads) {
      staging == Staging::load ? stageIn<Element>(how, from, to, i) : stageOut<Element>(how, from, to, i);
    }
  });
}

}  // namespace braid::gpu
