// The copies between a user's buffer and a channel's scratch, for the algorithms that have one (algorithm/scratch.hpp).
#pragma once

#include "algorithm/scratch.hpp"
#include "executor/cuda/device/instructions.cuh"

namespace braid::gpu {

/// `thread` counts among the `threads` that share the move. It is out of line, since few calls use a scratch.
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
