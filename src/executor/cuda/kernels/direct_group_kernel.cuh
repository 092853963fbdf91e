// Runs a group's direct calls side by side, each on its own channels as the kernel for a lone one would.
#pragma once

#include "executor/cuda/kernels/direct_kernel.cuh"

namespace braid::gpu {

/// The history once the group's calls from `first` to before `end` have run too.
BRAID_DEVICE CallDigest digestAfter(CallDigest history, const DirectGroupArguments& group, int first, int end) {
#pragma unroll 1
  for (int call = first; call < end; ++call) history = history.then(group.hashes[call]);
  return history;
}

/// As WholeGrid, for one of the group's calls.
struct PartOfGrid {
  const DirectGroupArguments& group;
  DirectGroupArguments::Part part;

  [[nodiscard]] BRAID_DEVICE uint32_t block() const { return part.block; }
  [[nodiscard]] BRAID_DEVICE uint32_t blocks() const { return part.blocks; }
  [[nodiscard]] BRAID_DEVICE int warps() const { return part.warps; }
  [[nodiscard]] BRAID_DEVICE Caller callerAfter(const CallDigest& before, const DirectArguments& /*call*/) const {
    return digestAfter(before, group, 0, part.call + 1);
  }
  [[nodiscard]] BRAID_DEVICE CallDigest afterLaunch(const Caller& caller) const {
    return digestAfter(caller, group, part.call + 1, group.count);
  }
};

template <Protocol kProtocol>
__global__ void __launch_bounds__((kDirectWarps + 1) * kWarp, 1)
    runDirectGroup(const __grid_constant__ DirectGroupArguments group) {
  const PartOfGrid grid{group, group.parts[blockIdx.x]};
  const DirectArguments& call = group.calls[grid.part.call];
  if (warpIndex() >= grid.warps()) return;
  if (grid.blocks() > 0) {
    runDirectRounds<kProtocol, kRunTiles>(call, grid);
  } else {
    pdlWaitForPrevious();
    const CallDigest before = call.rank.device->digests[blockIdx.x];
    __syncwarp();
    storeDigest(*call.rank.device, digestAfter(before, group, 0, group.count));
  }
  countCompletionAfter(barrierOf(grid), call.rank, call.completion);
}

template <Protocol kProtocol>
const void* directGroupKernel() {
  return reinterpret_cast<const void*>(runDirectGroup<kProtocol>);
}

}  // namespace braid::gpu
