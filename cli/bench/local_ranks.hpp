// Runs the benchmark on processes that it starts itself, or as one rank of a launcher's job.
#pragma once

#include "bench/sweep.hpp"

namespace braid::bench {

struct LocalOptions {
  int ranks = 0;  ///< 0 if not given.
  std::string device;
  std::string rival;
  bool startup = false;
};

/// The ranks and the device.
void addRankOptions(CLI::App& app, LocalOptions& local);
/// Those, and the rest of the benchmark's.
void addLocalOptions(CLI::App& app, LocalOptions& local);

using RankBody = std::function<void(Team&, Workspace&)>;
/// Runs `body` as each rank, and prints what it throws. Returns the exit status.
int runOnRanks(const LocalOptions& local, const RankBody& body);

/// Returns the exit status.
int runOnLocalRanks(const LocalOptions& local, const Options& options);

}  // namespace braid::bench
