// Arithmetic on the elements of a pack.
#pragma once

#include "executor/cuda/wire.cuh"

namespace braid::gpu {

template <class Element, int kPackBytes>
struct PackMath {
  using Math = Arithmetic<Element>;
  using Stored = typename Element::Stored;
  using Wide = typename Element::Wide;
  static constexpr int kCount = kPackBytes / sizeof(Stored);
  using Values = std::array<Wide, kCount>;

  /// `i` must be known at compile time, here and below, or the pack leaves its registers.
  static BRAID_DEVICE Stored at(Pack pack, int i) {
    const std::array words{pack.x, pack.y, pack.z, pack.w};
    if constexpr (sizeof(Stored) == 8) {
      return (uint64_t{words[2 * i + 1]} << 32) | words[2 * i];
    } else {
      const int bit = i * 8 * sizeof(Stored);
      return static_cast<Stored>(words[bit / 32] >> (bit % 32));
    }
  }

  template <class Make>
  static BRAID_DEVICE Pack build(Make element) {
    std::array<uint32_t, 4> words{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Stored bits = element(i);
      const int bit = i * 8 * sizeof(Stored);
      words[bit / 32] |= static_cast<uint32_t>(bits) << (bit % 32);
      if constexpr (sizeof(Stored) == 8) words[bit / 32 + 1] = static_cast<uint32_t>(bits >> 32);
    }
    return {words[0], words[1], words[2], words[3]};
  }

  /// Out of line: few calls scale their input, and every place that reads one would hold a copy.
  static __device__ __noinline__ Pack scaled(Pack pack, Wide factor) {
    return build([&](int i) { return Math::scaled(at(pack, i), factor); });
  }

  /// The pairwise tree over the first `count` packs.
  template <Fold kFold, size_t kWidth>
  static BRAID_DEVICE Values fold(const std::array<Pack, kWidth>& packs, int count, Wide headroom, const Reduction& how) {
    Values result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      std::array<Wide, kWidth> terms;
#pragma unroll
      for (int source = 0; source < int{kWidth}; ++source) {
        terms[source] = Element::widen(at(packs[source], i));
        if constexpr (kFold == Fold::sum && Math::kIsFloat) terms[source] *= headroom;
      }
#pragma unroll
      for (int distance = 1; distance < int{kWidth}; distance *= 2) {
#pragma unroll
        for (int left = 0; left + distance < int{kWidth}; left += 2 * distance) {
          if (left + distance < count) terms[left] = Math::template fold<kFold>(terms[left], terms[left + distance], how);
        }
      }
      result[i] = terms[0];
    }
    return result;
  }

  static BRAID_DEVICE Pack narrow(const Values& values) {
    return build([&](int i) { return Element::narrow(values[i]); });
  }

  static __device__ __noinline__ Pack averaged(Values sums, Wide headroom, Reduction how) {
    return build([&](int i) { return Element::narrow(Math::divided(sums[i], headroom, how)); });
  }
};

}  // namespace braid::gpu
