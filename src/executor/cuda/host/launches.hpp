// Turns tasks into kernel launches. The plan has chosen the kernels (plan/kernel_choice.hpp); these functions fill in
// their arguments and grids. The CUDA context must be current.
#pragma once

#include <utility>

#include "executor/cuda/host/graph_share.hpp"

namespace braid::gpu {

/// A rank in a launch. Its StreamOrder has been entered on the launch's stream.
struct Participant {
  Resources* resources;
  CompletionCounters completion;
  GraphShare* graph = nullptr;  ///< Null unless the stream is being captured.
  const Schedule* schedule = nullptr;
  cudaEvent_t* launchEvent = nullptr;  ///< If set, the next launch takes the event from there, and records it.

  [[nodiscard]] StreamBarrier::Waiter waiterOn(cudaStream_t stream) const {
    return {resources->runtime(), stream, graph != nullptr && graph->holdsOnlyKernels()};
  }
};

/// Launches a kernel whose blocks add to each rank's completion counters, and tells those who wait for the counters.
inline void launchFor(std::span<const Participant> ranks, KernelId kernel, Grid grid, const void* arguments,
                      cudaStream_t stream) {
  // The proxy is told first, since under CUDA_LAUNCH_BLOCKING the launch returns only once the proxy has done its part.
  for (const Participant& rank : ranks) {
    if (!rank.completion.onHost) continue;
    rank.graph != nullptr ? rank.graph->expect(grid.blocks) : rank.resources->tellProxy(grid.blocks);
  }
  const Participant& first = ranks.front();
  // After a kernel that does not let the next one start early, PDL was measured to cost a small call 0.5 microseconds.
  if (first.graph != nullptr && first.graph->takeOtherWork()) grid.usesPdl = false;
  grid.writesRemotely = first.resources->connections().machine.isWired();
  first.resources->runtime().launch(
      kernel, grid, arguments, stream,
      first.launchEvent != nullptr ? std::exchange(*first.launchEvent, nullptr) : nullptr);
  for (const Participant& rank : ranks) {
    if (rank.completion.onDevice) rank.resources->order().expect(grid.blocks);
  }
}

/// Each launch of a process's ranks on one GPU needs a hardware queue of its own, as all must run at once. Throws if a
/// launch for `ranks` may get none.
void requireQueues(std::span<const Participant> ranks,
                   std::string_view otherRemedy = "issue the calls of all of them in one group");

/// A collective outside any group. It takes one launch, unless it offers its buffers for zero copy or is time-sliced.
void launchCollective(const Participant& rank, const Task& task, cudaStream_t stream);
/// The collectives in the schedules of some ranks of one communicator.
void launchCollectives(std::span<const Participant> ranks, cudaStream_t stream);
/// The sends, receives and local copies in the schedules of ranks of any communicators, in one kernel.
void launchTransfers(std::span<const Participant> ranks, cudaStream_t stream);
/// Throws if they are too many for that. Below kFewTransfers on all the ranks together, they never are.
void checkTransfers(std::span<const Participant> ranks);
constexpr size_t kFewTransfers =
    sizeof(DeviceTables::workList) / (sizeof(TransferQueue) + sizeof(Transfer) + sizeof(Completion));
/// Throws if the calls of a OneSidedRun cannot be launched. The rank must have a registry.
void checkOneSided(const Resources& rank, std::span<const OneSidedCall> calls, const GraphShare* graph);
void launchOneSided(const Participant& rank, std::span<const OneSidedCall> calls, cudaStream_t stream);

// The parts of launchCollectives() that lie in other files.
/// The sends, receives and copies of the lowered collective that has this index in the schedules.
void launchLowered(std::span<const Participant> ranks, size_t index, cudaStream_t stream);
void launchDirect(const Participant& rank, const Task& task, ZeroCopyMode zeroCopy, cudaStream_t stream);
void launchDirectGroup(const Participant& rank, std::span<const Task> tasks, cudaStream_t stream);
void launchNvls(const Participant& rank, const Task& task, cudaStream_t stream);
void launchRing(const Participant& rank, const Task& task, ZeroCopyMode zeroCopy, cudaStream_t stream);
void launchFused(const Participant& rank, const Task& task, cudaStream_t stream);
void launchNorm(const Participant& rank, const Task& task, cudaStream_t stream);
/// The RMSNorm after an all-reduce that another kernel than Norm has run.
void launchNormRows(const Participant& rank, const Task& task, cudaStream_t stream);

/// The two launches around the staged all-reduce that has this index in the schedules.
class StagedLaunch {
 public:
  /// Launches the copies into the staging buffers.
  StagedLaunch(std::span<const Participant> ranks, size_t index, cudaStream_t stream);
  void unstage() const;

 private:
  std::span<const Participant> ranks_;
  cudaStream_t stream_;
  Grid grid_;
  StagingArguments arguments_;
};

CollectiveArguments::Entry entryOf(const Task& task);
/// Enqueues the writing of a list to the rank's DeviceTables::workList, and returns that address.
const std::byte* uploadWorkList(const Resources& rank, std::span<const std::byte> list, cudaStream_t stream);

/// Local copies get a block for each so many bytes.
constexpr uint64_t kCopyBytesPerBlock = 32 * kKiB;
/// How many bytes a copy counts for there. However small it is, it takes a warp.
constexpr uint64_t copyWeightOf(uint64_t bytes) { return std::max(bytes, kCopyBytesPerBlock / kWorkerWarps); }

}  // namespace braid::gpu
