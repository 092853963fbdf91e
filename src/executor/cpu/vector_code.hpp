// The CPU's reductions: plain loops that the compiler vectorises, built once for each instruction set and chosen at run
// time.
#pragma once

#include <span>
#include <string_view>

#include "base/reduction.hpp"

namespace braid::cpu {

struct VectorCode {
  std::string_view name;
  /// Combines two or more sources as one pairwise tree. The result may be one of the sources. `finishes` says that this
  /// is the last combine of an element, in which an average is divided.
  void (*reduce)(const Reduction& how, bool finishes, std::span<const std::byte* const> sources, std::byte* result,
                 size_t bytes);
  /// Multiplies by the reduction's factor.
  void (*scale)(const Reduction& how, const std::byte* source, std::byte* result, size_t bytes);
};

/// The versions that this processor can run, best first. All give the same bits.
std::span<const VectorCode> vectorCodes();

}  // namespace braid::cpu
