// What braid run, torchrun, mpirun and srun tell a process about its job.
#pragma once

#include <braid.h>

#include "bootstrap/unique_id.hpp"

namespace braid {

/// Throws if the launcher's variables are malformed. A process that has none is rank 0 of 1.
braidLaunch_t findLaunch();

/// The id of the launch's next meeting, which every rank works out for itself.
UniqueId nextLaunchRoot();

}  // namespace braid
