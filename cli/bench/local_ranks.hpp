// Runs the benchmark on processes that it starts itself, or as one rank of a launcher's job.
#pragma once

#include "bench/options.hpp"

namespace braid::bench {

struct LocalOptions {
  int ranks = 0;  ///< 0 if not given.
  std::string device;
  std::string rival;
  bool startup = false;
};

void addLocalOptions(CLI::App& app, LocalOptions& local);

/// Returns the exit status.
int runOnLocalRanks(const LocalOptions& local, const Options& options);

}  // namespace braid::bench
