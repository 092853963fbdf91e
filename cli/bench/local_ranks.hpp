// Runs the benchmark on processes that it starts itself.
#pragma once

#include "bench/options.hpp"

namespace braid::bench {

struct LocalOptions {
  int ranks = 4;
  std::string device;
  std::string rival;
};

/// Returns the exit status.
int runOnLocalRanks(const LocalOptions& local, const Options& options);

}  // namespace braid::bench
