// The Collective kernel runs any collectives of one protocol, by computing their algorithms' steps
// (algorithm/step.hpp). A thread block runs one channel of one rank, and goes through the launch's tasks
// in order. When one host thread drives several ranks on a GPU they share the launch, and blockIdx.y says which of
// these members the block serves. lane_warps.cuh has the roles of the block's warps.
#include "executor/cuda/device/lane_warps.cuh"

namespace braid::gpu {
namespace collective {

BRAID_DEVICE const CollectiveArguments::Entry& entryAt(const CollectiveArguments& arguments, int index) {
  return arguments.tasks[blockIdx.y * arguments.tasksEach + index];
}

BRAID_DEVICE bool usesChannel(const Task& task, uint32_t channel) {
  return channel - task.firstChannel < task.shape.channels;
}

/// How many of the launch's tasks use the channel. A whole warp calls it.
BRAID_DEVICE uint32_t tasksOn(const CollectiveArguments& arguments, uint32_t channel) {
  static_assert(kMaxCollectiveTasks <= kWarp);
  const int index = threadInWarp();
  const bool uses = index < arguments.tasksEach && usesChannel(entryAt(arguments, index).task, channel);
  return __popc(__ballot_sync(kFullMask, uses));
}

/// A whole warp calls it.
BRAID_DEVICE Applicant applicantOf(const CollectiveArguments& arguments) {
  const Task& first = entryAt(arguments, 0).task;
  Applicant applicant{first.shape.rank, first.shape.ranks, arguments.zeroCopy};
  if (arguments.tasksEach > 1)
    applicant.firstCall = {first.firstChannel, (tasksOn(arguments, first.firstChannel) - 1) * kWholeArrival};
  return applicant;
}

/// The launch's tasks from `first` up to `end`, on one channel.
struct Assignment {
  uint32_t channel;
  int first;
  int end;
  bool isRunner;
  uint64_t runnersChannels;  ///< All that a runner of several tasks goes through.
};

template <Protocol kProtocol, bool kIsAdmitted>
BRAID_DEVICE void runTasks(const CollectiveArguments& arguments, const Assignment& assignment) {
  const uint32_t& channel = assignment.channel;
  auto& memory = sharedMemory<BlockMemory>();
  const RankState& rank = arguments.members[blockIdx.y];
  const int warp = warpIndex();

  const CallStart start = beginCall(rank, channel, memory.abortCheck, [&] {
    copyChannel(memory.channel, rank.device->channels[channel], arguments.ports);
  });
  // Without MPS a call is one launch for each step, and between them the stream waits for the peers. The status page
  // names the call during such a wait, for stall reports, and this launch shows that the wait is over.
  if (arguments.steps.first > 0 && threadIdx.x == 0 && channel == 0) storeRelaxed(rank.status->parkedCall, uint64_t{0});
  if (kIsAdmitted && arguments.tasksEach > 1 && !assignment.isRunner) noteCommitted(*rank.device, start.before);
  bool hadStopped = __syncthreads_or(start.hasFailed) != 0;

  CallDigest digest = start.before;
  for (int i = 0; i < assignment.end; ++i) {
    const auto& [task, whole] = entryAt(arguments, i);
    digest = digest.then(task.hash);
    if (i < assignment.first || !usesChannel(task, channel)) continue;
    static_assert(kMaxLanes == 2);
    const int warps = kBlockThreads / kWarp / laneCount(task.shape.algorithm);
    const int lane = warp >= warps ? 1 : 0;
    const int role = warp - lane * warps;
    const LaneWarps<kProtocol> laneWarps(memory, task, lane, warps);

    if (role < warps - 2) {
      logCall(rank, channel, digest, task.signature, hadStopped, warp == 0 && channel == task.firstChannel);
      laneWarps.work({role, warps - 2}, whole);
    } else if (role == warps - 2) {
      refuseZeroCopy(arguments.zeroCopy, *rank.device, channel, digest.calls, task.shape.rank, task.shape.ranks);
      laneWarps.wait(static_cast<int>(channel), digest, arguments.steps);
    } else {
      laneWarps.post();
    }
    hadStopped = __syncthreads_or(memory.abortCheck.hasStopped()) != 0;
  }

  copyChannel(rank.device->channels[channel], memory.channel, arguments.ports);
  // Any one warp could store the digest. This one is no worker, and so has had least to do.
  if (warp == kWorkerWarps && assignment.end == arguments.tasksEach && arguments.steps.endsCall())
    storeDigest(*rank.device, channel, digest);
}

/// Gives a runner its first assignment, or its next, and returns false if there is none. It ends each task on all its
/// channels before it begins the next, since a peer may have the next in a later launch. All its threads call it.
inline __device__ __noinline__ bool assignRunner(const CollectiveArguments& arguments, Assignment& shared) {
  const RankState& rank = arguments.members[blockIdx.y];
  Assignment next = shared;
  int channel = next.isRunner ? channelAfter(rank, static_cast<int>(next.channel)) : static_cast<int>(blockIdx.x);
  if (!next.isRunner && arguments.tasksEach > 1) {
    if (warpIndex() == 0) next.runnersChannels = awaitRunnersChannels(rank);
    channel = takeChannelsAgain(rank, next.runnersChannels);
  } else if (channel == kNoChannel) {
    if (++next.first == arguments.tasksEach) return false;
    channel = takeChannelsAgain(rank, next.runnersChannels);
  }
  __syncthreads();
  if (threadIdx.x == 0)
    shared = {static_cast<uint32_t>(channel), next.first, next.first + 1, true, next.runnersChannels};
  __syncthreads();
  return true;
}

/// One copy of runTasks() serves a block that has committed and a runner. Each copy takes long to compile, and one that
/// is out of line runs a tenth slower. The assignment lies in shared memory, since the workers have no register to
/// spare.
template <Protocol kProtocol>
BRAID_DEVICE void runAdmitted(const CollectiveArguments& arguments, bool isRunner) {
  auto& assignment = sharedMemory<Assignment>();
  if (threadIdx.x == 0) assignment = {blockIdx.x, 0, arguments.tasksEach};
  __syncthreads();
  if (isRare(isRunner)) assignRunner(arguments, assignment);
  do {
    runTasks<kProtocol, true>(arguments, assignment);
  } while (isRare(assignment.isRunner) && assignRunner(arguments, assignment));
}

/// runChannels() says why there are two forms. Each is a tenth of the library's compile time, so only Simple has both.
/// Under LL and LL128 this kernel is left with calls of many hops, beside which the admitted form's cost is small.
template <Protocol kProtocol, bool kIsAdmitted>
BRAID_DEVICE void run(const CollectiveArguments& arguments) {
  const RankState& rank = arguments.members[blockIdx.y];
  const uint32_t tasks = arguments.admission.ranks > 0 && warpIndex() == 0 ? tasksOn(arguments, blockIdx.x) : 0;
  arrive(arguments.admission, entryAt(arguments, 0).task.shape.rank, tasks * arrivalOf(arguments.zeroCopy));
  if (!ranZeroCopy(rank, arguments.zeroCopy)) {
    if constexpr (kIsAdmitted) {
      const Outcome outcome = admit(arguments.admission, rank, applicantOf(arguments));
      if (outcome == Outcome::commits || outcome == Outcome::isRunner)
        runAdmitted<kProtocol>(arguments, outcome == Outcome::isRunner);
      returnTicket(arguments.admission);
    } else {
      runTasks<kProtocol, false>(arguments, {blockIdx.x, 0, arguments.tasksEach});
    }
  }
  countCompletionAfter(blockBarrier(), rank, arguments.completions[blockIdx.y]);
}

}  // namespace collective

BRAID_KERNEL(Collective_LL, kBlockThreads) { collective::run<Protocol::ll, true>(arguments); }
BRAID_KERNEL(Collective_LL128, kBlockThreads) { collective::run<Protocol::ll128, true>(arguments); }
BRAID_KERNEL(Collective_Simple, kBlockThreads) { collective::run<Protocol::simple, false>(arguments); }
BRAID_KERNEL(CollectiveAdmitted_Simple, kBlockThreads) { collective::run<Protocol::simple, true>(arguments); }

}  // namespace braid::gpu
