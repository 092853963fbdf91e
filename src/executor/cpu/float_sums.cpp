#include "executor/cpu/float_sums.hpp"

#ifdef __x86_64__
#include <immintrin.h>

#include <algorithm>
#include <cstring>
#include <utility>

#define BRAID_AVX2 [[gnu::target("avx2,f16c"), gnu::always_inline]] inline

namespace braid::cpu {
namespace {

constexpr size_t kMostSources = 16;
constexpr size_t kVectorBytes = sizeof(__m256);

/// The elements of one vector of 16-bit floats, widened.
struct Halves {
  __m256 first;
  __m256 second;
};

BRAID_AVX2 Halves operator+(const Halves& left, const Halves& right) {
  return {left.first + right.first, left.second + right.second};
}
BRAID_AVX2 Halves operator*(const Halves& left, float right) { return {left.first * right, left.second * right}; }
BRAID_AVX2 Halves operator/(const Halves& left, float right) { return {left.first / right, left.second / right}; }

BRAID_AVX2 __m256 replaceNans(__m256 values, uint32_t bits) {
  const __m256 replacement = _mm256_castsi256_ps(_mm256_set1_epi32(static_cast<int>(bits)));
  return _mm256_blendv_ps(values, replacement, _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

/// Gives every NaN the same bits. NaNs are rare, and one comparison finds those of both halves.
BRAID_AVX2 Halves replaceNans(const Halves& values, uint32_t bits) {
  if (_mm256_movemask_ps(_mm256_cmp_ps(values.first, values.second, _CMP_UNORD_Q)) == 0) [[likely]]
    return values;
  return {replaceNans(values.first, bits), replaceNans(values.second, bits)};
}

/// Loads and stores a vector of elements.
template <class Element>
struct Vector;

template <>
struct Vector<Float32> {
  BRAID_AVX2 static __m256 load(const std::byte* from) { return _mm256_loadu_ps(reinterpret_cast<const float*>(from)); }
  BRAID_AVX2 static void store(std::byte* to, __m256 values) {
    _mm256_storeu_ps(reinterpret_cast<float*>(to), replaceNans(values, kOneNan<uint32_t>));
  }
};

template <>
struct Vector<Float16> {
  BRAID_AVX2 static Halves load(const std::byte* from) {
    const auto* halves = reinterpret_cast<const __m128i*>(from);
    return {_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
  }
  BRAID_AVX2 static void store(std::byte* to, const Halves& values) {
    const Halves clean = replaceNans(values, kOneNan<uint32_t>);
    auto* halves = reinterpret_cast<__m128i*>(to);
    _mm_storeu_si128(halves, _mm256_cvtps_ph(clean.first, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(clean.second, _MM_FROUND_TO_NEAREST_INT));
  }
};

/// Even and odd elements are widened where they lie, which needs no shuffle.
template <>
struct Vector<BFloat16> {
  static constexpr uint32_t kUpper = 0xffff0000;
  static constexpr int kOddElements = 0xaa;

  BRAID_AVX2 static Halves load(const std::byte* from) {
    const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    return {_mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16)),
            _mm256_castsi256_ps(pairs & _mm256_set1_epi32(static_cast<int>(kUpper)))};
  }
  BRAID_AVX2 static void store(std::byte* to, const Halves& values) {
    const Halves clean = replaceNans(values, kOneNan<uint32_t> & kUpper);
    const __m256i even = _mm256_castps_si256(clean.first);
    const __m256i odd = _mm256_castps_si256(clean.second);
    const __m256i kept = _mm256_blend_epi16(_mm256_srli_epi32(even, 16), odd, kOddElements);
    const __m256i dropped = _mm256_blend_epi16(even, _mm256_slli_epi32(odd, 16), kOddElements);
    // Rounds to nearest even: the top bit of this mean is the carry out of dropped + 0x7fff + the last kept bit.
    const __m256i mean = _mm256_avg_epu16(dropped | (kept & _mm256_set1_epi16(1)), _mm256_set1_epi16(0x7ffe));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_add_epi16(kept, _mm256_srli_epi16(mean, 15)));
  }
};

/// What an average multiplies its terms by, and divides their sum by.
struct Scales {
  float term = 1;
  float sum = 1;
};

/// Sums one vector of each source as a pairwise tree, ((0+1)+(2+3))+..., which is the order that the API promises.
template <class Element, bool kScaled, size_t kCount>
BRAID_AVX2 auto treeAt(const std::byte* const* sources, size_t offset, float scale) {
  if constexpr (kCount > 1) {
    constexpr size_t kLeft = std::bit_floor(kCount - 1);
    return treeAt<Element, kScaled, kLeft>(sources, offset, scale) +
           treeAt<Element, kScaled, kCount - kLeft>(sources + kLeft, offset, scale);
  } else if constexpr (kScaled) {
    return Vector<Element>::load(*sources + offset) * scale;
  } else {
    return Vector<Element>::load(*sources + offset);
  }
}

/// `bytes` must be a whole number of vectors.
template <class Element, bool kScaled, size_t kCount>
[[gnu::target("avx2,f16c")]] void sumVectors(const std::byte* const* sources, std::byte* result, size_t bytes,
                                             Scales scales) {
  std::array<const std::byte*, kCount> own;  // The stores cannot alias this copy.
  for (size_t i = 0; i < kCount; ++i) own[i] = sources[i];
  for (size_t offset = 0; offset < bytes; offset += kVectorBytes) {
    const auto sum = treeAt<Element, kScaled, kCount>(own.data(), offset, scales.term);
    if constexpr (kScaled) {
      Vector<Element>::store(result + offset, sum / scales.sum);
    } else {
      Vector<Element>::store(result + offset, sum);
    }
  }
}

template <class Element>
BRAID_AVX2 float widenedAt(const std::byte* from) {
  typename Element::Stored bits;
  std::memcpy(&bits, from, sizeof bits);
  if constexpr (std::is_same_v<Element, Float16>) return _cvtsh_ss(bits);
  return Element::widen(bits);
}

template <class Element>
BRAID_AVX2 void storeElement(std::byte* to, float value) {
  typename Element::Stored bits;
  if constexpr (std::is_same_v<Element, Float16>) {
    bits = value != value ? kOneNan<uint16_t> : _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
  } else {
    bits = Element::narrow(value);
  }
  std::memcpy(to, &bits, sizeof bits);
}

/// The same tree as treeAt(), for the single elements after the last whole vector.
template <class Element, size_t kCount>
BRAID_AVX2 float treeOfElements(const std::byte* const* sources, size_t offset, float scale) {
  if constexpr (kCount > 1) {
    constexpr size_t kLeft = std::bit_floor(kCount - 1);
    return treeOfElements<Element, kLeft>(sources, offset, scale) +
           treeOfElements<Element, kCount - kLeft>(sources + kLeft, offset, scale);
  } else {
    return widenedAt<Element>(*sources + offset) * scale;
  }
}

template <class Element, size_t kCount>
[[gnu::target("avx2,f16c")]] void sum(const Reduction& how, bool finishes, const std::byte* const* sources,
                                      std::byte* result, size_t bytes) {
  const size_t whole = bytes / kVectorBytes * kVectorBytes;
  Scales scales;
  if (how.divisor > 1) {
    scales.term = Arithmetic<Element>::headroom(how);
    if (finishes) scales.sum = static_cast<float>(how.divisor) * scales.term;
    sumVectors<Element, true, kCount>(sources, result, whole, scales);
  } else if (whole > 0) {
    sumVectors<Element, false, kCount>(sources, result, whole, scales);
  }
  constexpr size_t kSize = sizeof(typename Element::Stored);
  for (size_t offset = whole; offset + kSize <= bytes; offset += kSize) {
    const float value = treeOfElements<Element, kCount>(sources, offset, scales.term);
    storeElement<Element>(result + offset, how.divisor > 1 ? value / scales.sum : value);
  }
}

/// Indexed by the number of sources, less two.
template <class Element>
constexpr auto kSums = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{&sum<Element, kIndex + 2>...};
}(std::make_index_sequence<kMostSources - 1>());

}  // namespace

bool sumFloats(const Reduction& how, bool finishes, std::span<const std::byte* const> sources, std::byte* result,
               size_t bytes) {
  if (how.fold != Fold::sum || sources.size() > kMostSources) return false;
  const auto* sums = how.dataType() == ncclFloat32    ? &kSums<Float32>
                     : how.dataType() == ncclBfloat16 ? &kSums<BFloat16>
                     : how.dataType() == ncclFloat16  ? &kSums<Float16>
                                                      : nullptr;
  if (sums == nullptr) return false;
  (*sums)[sources.size() - 2](how, finishes, sources.data(), result, bytes);
  return true;
}

}  // namespace braid::cpu
#endif
