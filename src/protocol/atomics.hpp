// Atomic access to words that other ranks, or a rank's host and GPU, share. On a GPU the scope is the whole system.
#pragma once

#include "base/portable.hpp"

#ifdef __CUDA_ARCH__
#include <cuda/atomic>
#else
#include <atomic>
#endif

namespace braid {
namespace atomics {
#ifdef __CUDA_ARCH__
template <class T>
using Ref = cuda::atomic_ref<T, cuda::thread_scope_system>;
using Order = cuda::std::memory_order;
#else
template <class T>
using Ref = std::atomic_ref<T>;
using Order = std::memory_order;
#endif
}  // namespace atomics

template <class T>
BRAID_PORTABLE T loadRelaxed(const T& word) {
  return atomics::Ref<T>(const_cast<T&>(word)).load(atomics::Order::relaxed);
}

template <class T>
BRAID_PORTABLE T loadAcquire(const T& word) {
  return atomics::Ref<T>(const_cast<T&>(word)).load(atomics::Order::acquire);
}

template <class T>
BRAID_PORTABLE void storeRelaxed(T& word, T value) {
  atomics::Ref<T>(word).store(value, atomics::Order::relaxed);
}

template <class T>
BRAID_PORTABLE void storeRelease(T& word, T value) {
  atomics::Ref<T>(word).store(value, atomics::Order::release);
}

}  // namespace braid
