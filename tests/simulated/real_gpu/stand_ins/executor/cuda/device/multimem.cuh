// Stands in for src/executor/cuda/device/multimem.cuh on a real GPU, with loops over the GPUs of the multicast object.
// Each access has the ordering and the scope of the instruction that it replaces.
#pragma once

#include <cuda/atomic>

#include "executor/cuda/device/instructions.cuh"
#include "simulated/real_gpu/multicast_table.hpp"

namespace braid::simulated {

__device__ MulticastTable multicastTable;  // NOLINT(misc-definitions-in-headers): one file includes this.

/// Calls `visit` with the address of each GPU's copy, from the last GPU to the first. So no test can count on the
/// pairwise tree.
template <class T, class Visit>
BRAID_DEVICE void forEachCopy(const T* address, Visit visit) {
  const auto* byte = reinterpret_cast<const std::byte*>(address);
  for (int index = __ldcv(&multicastTable.count); index-- > 0;) {
    const MulticastRange& range = multicastTable.ranges[index];
    if (byte < range.start || byte >= range.start + range.bytes) continue;
    for (int copy = range.copyCount; copy-- > 0;)
      visit(reinterpret_cast<T*>(range.copies[copy] + (byte - range.start)));
    return;
  }
  __trap();
}

}  // namespace braid::simulated

namespace braid::gpu {

template <class Element>
__device__ __noinline__ uint4 sumOfCopies(const uint4* from) {
  using Vector = std::array<typename Element::Stored, sizeof(uint4) / sizeof(typename Element::Stored)>;
  std::array<float, std::tuple_size_v<Vector>> sums{};
  bool isFirst = true;
  simulated::forEachCopy(from, [&](const uint4* copy) {
    const uint4 bits = __ldcv(copy);
    Vector terms;
    memcpy(&terms, &bits, sizeof bits);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = Element::widen(terms[i]) + (isFirst ? -0.0F : sums[i]);
    isFirst = false;
  });
  Vector rounded;
  for (size_t i = 0; i < sums.size(); ++i) rounded[i] = Element::narrow(sums[i]);
  uint4 bits;
  memcpy(&bits, &rounded, sizeof bits);
  return bits;
}

BRAID_DEVICE uint4 loadSumOfAll(const void* from, int type) {
  const auto* pack = static_cast<const uint4*>(from);
  if (type == ncclFloat32) return sumOfCopies<Float32>(pack);
  return type == ncclFloat16 ? sumOfCopies<Float16>(pack) : sumOfCopies<BFloat16>(pack);
}

inline __device__ __noinline__ void storeToAll(void* to, uint4 bits) {
  simulated::forEachCopy(static_cast<uint4*>(to), [&](uint4* copy) { __stwt(copy, bits); });
}

inline __device__ __noinline__ void storeToAll(uint64_t& word, uint64_t value) {
  simulated::forEachCopy(&word, [&](uint64_t* copy) {
    cuda::atomic_ref<uint64_t, cuda::thread_scope_system>(*copy).store(value, cuda::memory_order_relaxed);
  });
}

BRAID_DEVICE void releaseToAll(uint64_t& word, uint64_t value) {
  cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
  storeToAll(word, value);
}

/// The copies, too, are aliases of the addresses at which the GPUs read their own memory.
BRAID_DEVICE void fenceAliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

}  // namespace braid::gpu
