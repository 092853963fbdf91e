// The CPU's inner loops: plain loops, compiled once for each instruction set and chosen at run time.
#pragma once

#include <span>
#include <string_view>

#include "base/reduction.hpp"

namespace braid::cpu {

struct VectorCode {
  std::string_view name;
  /// Combines two or more sources as one pairwise tree. The result may be one of the sources.
  void (*reduce)(const Reduction& how, bool finishes, std::span<const std::byte* const> sources, std::byte* result,
                 size_t bytes);
  /// Multiplies by the reduction's factor.
  void (*scale)(const Reduction& how, const std::byte* source, std::byte* result, size_t bytes);
};

/// All that this processor can run, best first. They give the same bits.
std::span<const VectorCode> vectorCodes();

}  // namespace braid::cpu
