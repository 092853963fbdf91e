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

}  // namespace braid::cpu
