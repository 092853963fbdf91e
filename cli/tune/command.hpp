// `braid tune`: what it does with its options, and what it prints.
#pragma once

#include "bench/local_ranks.hpp"

namespace braid::tune {

struct Options {
  bench::LocalOptions local;
  // Fewer than a benchmark takes, as each size runs on a dozen communicators.
  bench::Options sweep{.batches = 3};
  std::vector<std::string> files;  ///< Of earlier runs.
};

/// Returns the exit status.
int measureAndFit(const Options& options);
void fitToFiles(const std::vector<std::string>& paths);

}  // namespace braid::tune
