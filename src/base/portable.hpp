// Macros and small functions for code that compiles for both host and device.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define BRAID_PORTABLE __host__ __device__ __forceinline__
#define BRAID_DEVICE __device__ __forceinline__
#else
#define BRAID_PORTABLE inline __attribute__((always_inline))
#endif

/// Lets a host-and-device template call a functor that exists only on the host, or only on the device.
#ifdef __NVCC__
#define BRAID_ANY_VISITOR _Pragma("nv_exec_check_disable")
#else
#define BRAID_ANY_VISITOR
#endif

namespace braid {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;

template <class T>
BRAID_PORTABLE constexpr T ceilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
BRAID_PORTABLE constexpr T roundUp(T value, T multiple) {
  return ceilDiv(value, multiple) * multiple;
}

template <class Enum>
BRAID_PORTABLE constexpr size_t indexOf(Enum value) {
  return static_cast<size_t>(value);
}

/// SplitMix64's mixing function: a bijection in which every input bit affects every output bit.
BRAID_PORTABLE constexpr uint64_t scramble(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

}  // namespace braid
