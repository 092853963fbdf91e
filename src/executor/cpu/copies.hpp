// Copies between a CPU rank's buffers and its slots.
//
// They are never inlined, as they could be when a layer is compiled as one file: SlotWriter times them against each
// other, and must time the very code that it then runs.
#pragma once

#include <cstddef>

namespace braid::cpu {

constexpr size_t kCacheLine = 64;

/// Copies with prefetching, for a source or a destination that another core has used last.
[[gnu::noinline]] void copyShared(std::byte* to, const std::byte* from, size_t bytes);

/// Copies with streaming (non-temporal) stores, for a destination that this core will not read soon. It ends with a
/// store fence, so later stores do not overtake it.
[[gnu::noinline]] void copyStreaming(std::byte* to, const std::byte* from, size_t bytes);

/// Asks for a cache line in the state that a store needs.
inline void prefetchToWrite(const std::byte* line) {
#ifdef __x86_64__
  // The built-in gives this instruction only in functions that are compiled for it. Older processors ignore it.
  asm volatile("prefetchw %0" : : "m"(*line));
#else
  __builtin_prefetch(line, 1);
#endif
}

}  // namespace braid::cpu
