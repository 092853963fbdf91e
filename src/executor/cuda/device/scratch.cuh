// The loads and stores of the staged algorithms, between a user's buffer and a channel's scratch.
#pragma once

#include "algorithm/scratch.hpp"
#include "executor/cuda/device/abort_check.cuh"

namespace braid::gpu {

/// `thread` counts among the `threads` that share the move. Out of line, since few calls are staged.
inline __device__ __noinline__ void copyScratch(ScratchCopy scratchCopy, Reduction how, const std::byte* from,
                                                std::byte* to, int bytes, int thread, int threads) {
  withElement(how.dataType(), [&]<class Element>(Element) {
    const int count = bytes / static_cast<int>(sizeof(typename Element::Stored));
    for (int i = thread; i < count; i += threads) {
      scratchCopy == ScratchCopy::load ? loadScratch<Element>(how, from, to, i)
                                       : storeScratch<Element>(how, from, to, i);
    }
  });
}

}  // namespace braid::gpu
