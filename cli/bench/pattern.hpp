// Inputs whose sums are exact in any order and type, and the check of outputs against them.
#pragma once

#include "bench/sweep.hpp"

namespace braid::bench {

class Pattern {
 public:
  Pattern(ncclDataType_t type, int rank, int ranks, Workspace& workspace);

  /// Fills the input and spoils the output. `salt` tells the calls of a group apart.
  void prepare(const Work& work, size_t salt) const;
  /// The number of wrong elements.
  [[nodiscard]] uint64_t check(const Work& work, size_t salt) const;

 private:
  using Period = std::vector<std::byte>;

  void fill(std::byte* to, size_t count, const Period& period, size_t phase) const;
  [[nodiscard]] uint64_t compare(const std::byte* actual, size_t count, const Period& period, size_t phase) const;

  size_t size_;
  int rank_;
  int ranks_;
  Workspace& workspace_;
  // Each holds two periods, so that one can be read from any phase.
  std::vector<Period> inputs_;
  Period sum_;
  Period spoiled_;
};

}  // namespace braid::bench
