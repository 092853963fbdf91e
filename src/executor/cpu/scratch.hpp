// The loads and stores of the staged algorithms, on a CPU.
#pragma once

#include "algorithm/step.hpp"
#include "base/reduction.hpp"

namespace braid::cpu {

/// `bytes` counts the user's bytes.
void stage(ScratchCopy scratchCopy, const Reduction& how, const std::byte* from, std::byte* to, size_t bytes);

}  // namespace braid::cpu
