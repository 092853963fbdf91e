// Copies between a CPU rank's buffers and its slots.
#pragma once

#include <cstddef>

namespace braid::cpu {

/// For memory that another core has used last, at either end.
void copyShared(std::byte* to, const std::byte* from, size_t bytes);

/// Copies past the cache, for a destination that this core will not read soon. Later stores do not overtake it.
void copyStreaming(std::byte* to, const std::byte* from, size_t bytes);

}  // namespace braid::cpu
