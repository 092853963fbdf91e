// Random numbers that are the same in every run, and with every standard library.
#pragma once

#include <cstddef>
#include <cstdint>

namespace braid::topology {

class Random {
 public:
  /// From 0 to `sides` - 1.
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
