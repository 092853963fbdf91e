// Reduces operands that lie in shared memory, one after another at a fixed distance.
#pragma once

#include "executor/cuda/device/pack_math.cuh"

namespace braid::gpu {

template <int kPackBytes>
BRAID_DEVICE Pack loadStaged(const std::byte* from) {
  if constexpr (kPackBytes == sizeof(Pack)) return *reinterpret_cast<const Pack*>(from);
  const uint2 half = *reinterpret_cast<const uint2*>(from);
  return {half.x, half.y, 0, 0};
}

template <int kPackBytes>
BRAID_DEVICE void storeStaged(std::byte* to, Pack pack) {
  if constexpr (kPackBytes == sizeof(Pack)) {
    *reinterpret_cast<Pack*>(to) = pack;
  } else {
    *reinterpret_cast<uint2*>(to) = {pack.x, pack.y};
  }
}

template <int kPackBytes, int kWidth>
BRAID_DEVICE std::array<Pack, kWidth> loadOperands(const std::byte* first, uint32_t stride, int count,
                                                   uint32_t filler) {
  std::array<Pack, kWidth> packs;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    packs[i] = i < count ? loadStaged<kPackBytes>(first + i * stride) : Pack{filler, filler, filler, filler};
  }
  return packs;
}

/// Any reduction, of 8 bytes, which takes few registers. Out of line, since most calls are float sums.
inline __device__ __noinline__ uint2 reduceHalf(const std::byte* first, uint32_t stride, int count, Reduction how) {
  const Pack result = withElement(how.dataType(), [&]<class Element>(Element) {
    using Packs = PackMath<Element, sizeof(uint2)>;
    constexpr int kWidest = kMaxDirectGpuRanks / 2;
    const auto headroom = Arithmetic<Element>::headroom(how);
    typename Packs::Values total{};
#pragma unroll 1
    for (int done = 0; done < count; done += kWidest) {
      const auto packs = loadOperands<sizeof(uint2), kWidest>(first + done * stride, stride, count - done, 0);
      Packs::foldInto(total, done == 0, packs, count - done, headroom, how);
    }
    return Packs::finish(total, true, headroom, how);
  });
  return {result.x, result.y};
}

template <int kPackBytes>
BRAID_DEVICE Pack reduceStaged(const std::byte* first, uint32_t stride, int count, const Reduction& how) {
  const auto sum = [&](auto width) {
    // Adding -0 changes no number.
    const uint32_t zeros = how.type == ncclFloat32 ? 0x80000000 : 0x80008000;
    const auto packs = loadOperands<kPackBytes, width()>(first, stride, count, zeros);
    return withFloat(how, [&]<class Element>(Element) {
      using Packs = PackMath<Element, kPackBytes>;
      // An average over a power of two needs no division.
      const float share = how.divisor > 1 ? 1.0F / width() : 1;
      return Packs::finish(Packs::template fold<Fold::sum>(packs, width(), share, how), false, share, how);
    });
  };
  if (isLikely(isFloatSum(how) && (how.divisor == 1 || (count & (count - 1)) == 0))) {
    if (count == 2) return sum(std::integral_constant<int, 2>{});
    if (count > 2 && count <= 4) return sum(std::integral_constant<int, 4>{});
    if (count > 4 && count <= 8) return sum(std::integral_constant<int, 8>{});
  }
  if (count == 1) return loadStaged<kPackBytes>(first);
  const uint2 low = reduceHalf(first, stride, count, how);
  const uint2 high = kPackBytes > sizeof low ? reduceHalf(first + sizeof low, stride, count, how) : uint2{};
  return {low.x, low.y, high.x, high.y};
}

}  // namespace braid::gpu
