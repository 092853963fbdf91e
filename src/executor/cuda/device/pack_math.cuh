// Arithmetic on the elements of a pack, for one element type. Kernels reach it through reduce.cuh.
#pragma once

#include "executor/cuda/device/slot_format.cuh"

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

  /// The three bitwise operators share one copy of the code, as Fold::bitXor, and masks tell them apart.
  template <Fold kFold>
  static BRAID_DEVICE Wide fold(Wide left, Wide right, const Reduction& how) {
    if constexpr (kFold == Fold::bitXor) {
      const auto maskUnless = [&](Fold other) { return static_cast<Wide>(how.fold == other ? 0 : ~Wide{0}); };
      return static_cast<Wide>((left & right & maskUnless(Fold::bitXor)) | ((left ^ right) & maskUnless(Fold::bitAnd)));
    } else {
      return Math::template fold<kFold>(left, right, how);
    }
  }

  /// The pairwise tree over element `i` of the first `count` packs.
  template <Fold kFold, size_t kWidth>
  static BRAID_DEVICE Wide foldAt(int i, const std::array<Pack, kWidth>& packs, int count, Wide headroom,
                                  const Reduction& how) {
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
        if (left + distance < count) terms[left] = fold<kFold>(terms[left], terms[left + distance], how);
      }
    }
    return terms[0];
  }

  template <size_t kWidth>
  static BRAID_DEVICE Values sum(const std::array<Pack, kWidth>& packs, int count, Wide headroom,
                                 const Reduction& how) {
    Values result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) result[i] = foldAt<Fold::sum>(i, packs, count, headroom, how);
    return result;
  }

  /// Starts or continues `total` with the tree over these packs, for any operator. Narrow elements go a word at a
  /// time, rotating the packs and the totals, which takes a quarter of the code and of the registers.
  template <size_t kWidth>
  static BRAID_DEVICE void foldInto(Values& total, bool starts, std::array<Pack, kWidth> packs, int count,
                                    Wide headroom, const Reduction& how) {
    constexpr int kAtOnce = sizeof(Stored) < 4 ? 4 / sizeof(Stored) : kCount;
    const auto foldFront = [&]<Fold kFold>(std::array<Wide, kAtOnce>& front) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Wide part = foldAt<kFold>(i, packs, count, headroom, how);
        front[i] = starts ? part : fold<kFold>(total[i], part, how);
      }
    };
#pragma unroll 1
    for (int done = 0; done < kCount; done += kAtOnce) {
      std::array<Wide, kAtOnce> front;
      if (how.fold == Fold::sum) {
        foldFront.template operator()<Fold::sum>(front);
      } else if (how.fold == Fold::product) {
        foldFront.template operator()<Fold::product>(front);
      } else if (Math::kIsFloat || how.fold == Fold::extremum) {
        foldFront.template operator()<Fold::extremum>(front);
      } else if constexpr (!Math::kIsFloat) {
        foldFront.template operator()<Fold::bitXor>(front);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        total[i] = i + kAtOnce < kCount ? total[i + kAtOnce] : front[i + kAtOnce - kCount];
#pragma unroll
      for (Pack& pack : packs) pack = {pack.y, pack.z, pack.w, 0};
    }
  }

  /// Rounds the wide values to a pack. If they are final, it first divides an average.
  static BRAID_DEVICE Pack finish(const Values& values, bool isFinal, Wide headroom, const Reduction& how) {
    if (isFinal && how.divisor > 1) return averaged(values, headroom, how);
    return build([&](int i) { return Element::narrow(values[i]); });
  }

  /// It is out of line, since a division is long.
  static __device__ __noinline__ Pack averaged(Values sums, Wide headroom, Reduction how) {
    return build([&](int i) { return Element::narrow(Math::divided(sums[i], headroom, how)); });
  }
};

}  // namespace braid::gpu
