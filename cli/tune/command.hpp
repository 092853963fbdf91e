// `braid tune`: measures the algorithms or reads saved measurements, fits the cost model's constants to them, and
// prints the result. A "pair" is an algorithm with a protocol.
#pragma once

#include "bench/local_ranks.hpp"

namespace braid::tune {

struct Options {
  bench::LocalOptions local;
  // Fewer batches than a benchmark takes, since each size runs on a dozen communicators.
  bench::Options sweep{.batches = 3};
  std::vector<std::string> files;  ///< The saved runs that --from names.
};

/// Returns the exit status.
int measureAndFit(const Options& options);
void fitToFiles(const std::vector<std::string>& paths);

}  // namespace braid::tune
