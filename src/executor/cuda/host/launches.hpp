// Packs tasks into kernel launches. The context must be current.
#pragma once

#include "executor/cuda/host/graph_share.hpp"

namespace braid::gpu {

/// A rank whose turn on the stream has come.
struct Participant {
  Resources* resources;
  CompletionCounters completion;
  GraphShare* graph = nullptr;  ///< Null unless the stream is being captured.
  const Schedule* schedule = nullptr;
};

/// Launches a kernel whose blocks count themselves out as each rank's `retirement` says.
inline void launchFor(std::span<const Participant> ranks, CUfunction kernel, const Grid& grid, const void* arguments,
                      cudaStream_t stream) {
  // Beforehand, since under CUDA_LAUNCH_BLOCKING the launch returns only once the proxy has done its part.
  for (const Participant& rank : ranks) {
    if (!rank.completion.onHost) continue;
    rank.graph != nullptr ? rank.graph->expect(grid.blocks) : rank.resources->tellProxy(grid.blocks);
  }
  ranks.front().resources->runtime().launch(kernel, grid, arguments, stream);
  for (const Participant& rank : ranks) {
    if (rank.completion.onDevice) rank.resources->order().expect(grid.blocks);
  }
}

/// One launch, unless it offers its buffers or processes take turns on the GPU.
void launchCollective(const Participant& rank, const Task& task, cudaStream_t stream);
/// Whether launchLoneCall() can run it.
bool hasLoneKernel(const Task& task);
void launchLoneCall(const Participant& rank, const Task& task, ZeroCopyMode zeroCopy, cudaStream_t stream);
/// How many of a group's tasks at the front launchDirectGroup() can run.
size_t directCallsSideBySide(std::span<const Task> tasks);
void launchDirectGroup(const Participant& rank, std::span<const Task> tasks, cudaStream_t stream);
/// The collectives of ranks of one communicator, in as few launches as fit.
void launchCollectives(std::span<const Participant> ranks, cudaStream_t stream);
/// The sends, receives and local copies of ranks of any communicators, in one kernel.
void launchTransfers(std::span<const Participant> ranks, cudaStream_t stream);
/// The copies that gather fused calls, if there are any.
void launchCopiesBefore(std::span<const Participant> ranks, cudaStream_t stream);

}  // namespace braid::gpu
