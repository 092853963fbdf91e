// A xorshift generator with a fixed seed. The search must give the same answer in every run and with every standard
// library, which the distributions of <random> do not promise.
#pragma once

#include <cstddef>
#include <cstdint>

namespace braid::topology {

class Random {
 public:
  /// A number from 0 to `bound` - 1.
  size_t below(size_t bound) {
    state_ ^= state_ << 13;
    state_ ^= state_ >> 7;
    state_ ^= state_ << 17;
    return ((state_ >> 32) * bound) >> 32;
  }

 private:
  uint64_t state_ = 0x9e3779b97f4a7c15;
};

}  // namespace braid::topology
