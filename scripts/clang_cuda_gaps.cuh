// For clang-tidy only: CUDA intrinsics that nvcc declares and clang does not.
#pragma once

template <class T>
__attribute__((device)) void __stcs(T* address, T value);
template <class T>
__attribute__((device)) void __stcg(T* address, T value);

// What clang turns <<< >>> into for a toolkit that is newer than it knows.
extern "C" cudaError_t cudaConfigureCall(dim3 grid, dim3 block, size_t sharedBytes = 0, cudaStream_t stream = nullptr);
