// Sums and averages of float32, float16 and bfloat16 in AVX2, in one pass from the sources to the result. These are the
// commonest reductions. They give the same bits as the general loops of vector_code.cpp.
#pragma once

#include <span>

#include "base/reduction.hpp"

namespace braid::cpu {

/// The processor must have AVX2. Returns false, having done nothing, for any other reduction or for more than 16
/// sources.
bool sumFloats(const Reduction& how, bool finishes, std::span<const std::byte* const> sources, std::byte* result,
               size_t bytes);

}  // namespace braid::cpu
