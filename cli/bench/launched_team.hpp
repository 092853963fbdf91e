// A Team for the ranks of a job that mpirun, srun, torchrun or `braid run` started.
#pragma once

#include <braid.h>

#include "bench/sweep.hpp"

namespace braid::bench {

/// A process that no launcher started is rank 0 of 1.
braidLaunch_t findLaunch();
/// The team synchronises through a CPU communicator of its own.
std::unique_ptr<Team> joinLaunch(const braidLaunch_t& launch);

}  // namespace braid::bench
