#include "executor/cpu/scratch.hpp"

#include <cstring>

#include "algorithm/scratch.hpp"

namespace braid::cpu {

void stage(ScratchCopy scratchCopy, const Reduction& how, const std::byte* from, std::byte* to, size_t bytes) {
  if (wideningOf(how.dataType()) == 1 && how.factor == Factor::none && how.divisor == 1) {
    std::memcpy(to, from, bytes);
    return;
  }
  // The copy of `how` is one that the stores cannot alias.
  withElement(how.dataType(), [=, own = how]<class Element>(Element) {
    const size_t count = bytes / sizeof(typename Element::Stored);
    if (scratchCopy == ScratchCopy::load) {
      for (size_t i = 0; i < count; ++i) loadScratch<Element>(own, from, to, i);
    } else {
      for (size_t i = 0; i < count; ++i) storeScratch<Element>(own, from, to, i);
    }
  });
}

}  // namespace braid::cpu
