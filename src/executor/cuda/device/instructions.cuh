// The instructions that CUDA C++ and libcu++ have no name for.
#pragma once

#include <cuda_runtime.h>

#include "base/portable.hpp"

namespace braid::gpu {

/// Keeps the other case's code out of the way.
BRAID_DEVICE bool isLikely(bool condition) { return __builtin_expect(static_cast<long>(condition), 1) != 0; }

/// Two 8-byte words in one access; each is atomic, relaxed, at system scope.
BRAID_DEVICE void storePair(void* to, uint64_t low, uint64_t high) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(low), "l"(high));
}

/// Likewise.
BRAID_DEVICE uint4 loadPair(const void* from) {
  uint64_t low;
  uint64_t high;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(from));
  return {uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)};
}

/// Relaxed, at system scope. libcu++ would rewrite the whole word, and so race with a host that writes its neighbour.
BRAID_DEVICE void storeByte(uint8_t& to, uint32_t value) {
  asm volatile("st.relaxed.sys.u8 [%0], %1;" ::"l"(&to), "r"(value) : "memory");
}

/// Relaxed, at device scope. The warp goes on at once, where libcu++'s fetch_add would wait for an answer.
BRAID_DEVICE void addInPassing(uint64_t& counter, uint64_t amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(&counter), "l"(amount));
}

/// For a word in shared memory. libcu++ would reach it by a slower, generic address.
BRAID_DEVICE uint32_t acquireInBlock(const uint32_t& word) {
  uint32_t value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
               : "=r"(value)
               : "r"(uint32_t(__cvta_generic_to_shared(&word)))
               : "memory");
  return value;
}

/// Likewise; relaxed.
BRAID_DEVICE void storeInBlock(uint32_t& word, uint32_t value) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(uint32_t(__cvta_generic_to_shared(&word))), "r"(value)
               : "memory");
}

BRAID_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// A barrier for some of a block's warps. Barrier 0 is that of __syncthreads.
struct Barrier {
  int id;
  int threads;

  BRAID_DEVICE void wait() const { asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
  /// Also says whether any thread's `flag` is set.
  [[nodiscard]] BRAID_DEVICE bool waitForAny(bool flag) const {
    uint32_t any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; barrier.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(id), "r"(threads), "r"(uint32_t{flag})
                 : "memory");
    return any != 0;
  }
  BRAID_DEVICE void arrive() const { asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
};

/// Unlike __syncthreads, it may be reached from different places in the code.
BRAID_DEVICE Barrier blockBarrier() { return {0, static_cast<int>(blockDim.x)}; }

/// The whole warp must call it.
BRAID_DEVICE uint32_t leastInWarp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0U, value);
#else
  for (int distance = warpSize / 2; distance > 0; distance /= 2)
    value = min(value, __shfl_xor_sync(~0U, value, distance));
  return value;
#endif
}

}  // namespace braid::gpu
