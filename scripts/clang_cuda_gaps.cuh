// For clang-tidy only: CUDA intrinsics that nvcc declares and clang does not.
#pragma once

template <class T>
__attribute__((device)) void __stcs(T* address, T value);
template <class T>
__attribute__((device)) void __stcg(T* address, T value);
