// Whether ranks may share a GPU, and how many do.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "plan/machine.hpp"

namespace braid {

/// What one rank knows of its own GPU and its process's. A GPU is named by a hash of their UUID, which is never 0.
struct GpuUse {
  uint64_t own = 0;
  /// The GPUs that its process sees and has found in none of its communicators so far; 0 fills the rest.
  std::array<uint64_t, 16> unclaimed{};
  /// The most ranks on its GPU in any of the process's earlier communicators. A smaller communicator's kernels must
  /// leave room for them too.
  int32_t sharersBefore = 0;
  bool isTimeSliced = false;  ///< Whether its kernels never run beside another process's, as without MPS.
  uint64_t process = 0;
};

/// How one rank shares its GPU within a communicator.
struct Sharing {
  int threads = 1;  ///< The ranks of its process on that GPU.
  /// The ranks on that GPU, if there are several, each is a process of its own, and they are time-sliced.
  std::vector<int> timeSlicedRanks;
  bool anyTimeSliced = false;  ///< Whether that holds on any of the communicator's GPUs.
};

Sharing sharingOf(std::span<const GpuUse> ranks, int rank);

Launching launchingOf(std::span<const GpuUse> ranks);

/// The most ranks on any one GPU, in this communicator or an earlier one.
int mostSharers(std::span<const GpuUse> ranks);

/// Throws if ranks share a GPU and `allowed` is false, or is unset while a GPU that they see serves nobody in the job.
void checkSharing(std::span<const GpuUse> ranks, std::optional<bool> allowed);

}  // namespace braid
