// The commonest reductions, in one pass from the sources to the result. They give the same bits as the general loops.
#pragma once

#include <span>

#include "base/reduction.hpp"

namespace braid::cpu {

/// Needs AVX2. Returns false, having done nothing, unless this is a sum or average of up to 16 sources of float32,
/// float16 or bfloat16.
bool sumFloats(const Reduction& how, bool finishes, std::span<const std::byte* const> sources, std::byte* result,
               size_t bytes);

}  // namespace braid::cpu
