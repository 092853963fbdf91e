#include "executor/cpu/copies.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace braid::cpu {

#ifdef __x86_64__
namespace {

/// How far ahead the copies prefetch. The processor's own prefetching stops at each page, and asks too late for lines
/// in another core's cache.
constexpr size_t kLookAhead = 2048;

const __m128i* vectorAt(const std::byte* place) { return reinterpret_cast<const __m128i*>(place); }
__m128i* vectorAt(std::byte* place) { return reinterpret_cast<__m128i*>(place); }

/// Each line moves in the widest vectors that the caller's target has.
[[gnu::always_inline]] inline void copyLines(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    if (done + kLookAhead < bytes) {
      __builtin_prefetch(from + done + kLookAhead);
      __builtin_prefetch(to + done + kLookAhead, 1);
    }
    std::memcpy(to + done, from + done, kCacheLine);
  }
  std::memcpy(to + done, from + done, bytes - done);
}

/// The baseline's 16-byte moves measured faster than AVX2's between EPYC cores that share no cache.
[[gnu::target("prfchw")]] void copyInQuarters(std::byte* to, const std::byte* from, size_t bytes) {
  copyLines(to, from, bytes);
}

[[gnu::target("prfchw,avx512f")]] void copyInWholeLines(std::byte* to, const std::byte* from, size_t bytes) {
  copyLines(to, from, bytes);
}

}  // namespace

void copyShared(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes <= kLookAhead) {
    std::memcpy(to, from, bytes);
  } else {
    (__builtin_cpu_supports("avx512f") ? copyInWholeLines : copyInQuarters)(to, from, bytes);
  }
}

void copyStreaming(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = std::min(bytes, (kCacheLine - reinterpret_cast<uintptr_t>(to) % kCacheLine) % kCacheLine);
  std::memcpy(to, from, done);
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    if (done + kLookAhead < bytes) _mm_prefetch(from + done + kLookAhead, _MM_HINT_T1);
    for (size_t i = done; i < done + kCacheLine; i += sizeof(__m128i)) {
      _mm_stream_si128(vectorAt(to + i), _mm_loadu_si128(vectorAt(from + i)));
    }
  }
  _mm_sfence();
  std::memcpy(to + done, from + done, bytes - done);
}
#else
void copyShared(std::byte* to, const std::byte* from, size_t bytes) { std::memcpy(to, from, bytes); }
void copyStreaming(std::byte* to, const std::byte* from, size_t bytes) { std::memcpy(to, from, bytes); }
#endif

}  // namespace braid::cpu
