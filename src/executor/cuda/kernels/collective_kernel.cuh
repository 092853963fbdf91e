// Runs any collectives, a block to a channel. Each lane of the algorithm has a team of warps, in three roles that
// overlap: an opener computes the next step and waits for its links, data warps move the current one, and a poster
// fences and signals the one before.
#pragma once

#include "algorithm/algorithms.hpp"
#include "executor/cuda/device/control.cuh"
#include "executor/cuda/device/scratch.cuh"
#include "executor/cuda/device/zero_copy_mode.cuh"

namespace braid::gpu {

struct Handover {
  Stage stage;
  std::array<std::array<Signal, kWarp>, 2> signals;
  bool isEnd;  ///< There is no step; the roles stop.
};

struct BlockMemory {
  ChannelState channel;
  AbortCheck abortCheck;
  /// The opener fills one while the others work from the other.
  std::array<std::array<Handover, 2>, kMaxLanes> handovers;
};

template <Protocol kProtocol>
class Team {
 public:
  BRAID_DEVICE Team(BlockMemory& memory, const Task& task, int lane, int warps)
      : memory_(memory),
        task_(task),
        lane_(lane),
        opened_{1 + 2 * lane, warps * kWarp},
        moved_{2 + 2 * lane, warps * kWarp} {}

  BRAID_DEVICE void open(const Caller& caller, ZeroCopyMode zeroCopy, const StepRange& range) const {
    AbortCheck& abortCheck = memory_.abortCheck;
    if (zeroCopy == ZeroCopyMode::refuses)
      refuseZeroCopy(*abortCheck.rank.device, caller, task_.shape.rank, task_.shape.ranks);
    const uint64_t steps = std::min(stepCount(task_.shape), range.end) - range.first;
    for (uint64_t index = 0;; ++index) {
      Handover& handover = handoverAt(index);
      if (index == steps || __any_sync(kFullMask, abortCheck.hasStopped())) return close(handover);
      const int channel = static_cast<int>(blockIdx.x) - task_.firstChannel;
      const Step step = stepAt(task_.shape, memory_.channel.topo, {channel, lane_, range.first + index});

      Duties duties(step, memory_.channel);
      duties.stage<kProtocol>(step, task_, buffersFor(step.combine.scratchCopy), handover.stage);
      handover.signals[0][threadInWarp()] = duties.early.signal(caller, kProtocol);
      handover.signals[1][threadInWarp()] = duties.late.signal(caller, kProtocol);
      const auto awaitLinks = [&] {
        duties.early.await<kProtocol>(abortCheck, caller);
        duties.late.await<kProtocol>(abortCheck, caller);
      };
      // Flagged lines are read as they come, and their headers checked meanwhile.
      const bool waitsFirst = kProtocol == Protocol::simple || Duties::sends();
      if (waitsFirst) awaitLinks();
      duties.advance();
      duties.countBytes(*abortCheck.rank.device);
      const bool stopped = __any_sync(kFullMask, abortCheck.hasStopped());
      handover.isEnd = stopped;
      opened_.wait();
      if (!waitsFirst) awaitLinks();
      __syncwarp();
      moved_.arrive();
      if (stopped) return;
    }
  }

  BRAID_DEVICE void move(WorkerWarps workers, const Reduction& whole) const {
    const Mover<kProtocol, kProtocol == Protocol::ll ? 2 : 8> mover(workers, task_.reduction, memory_.abortCheck);
    for (unsigned index = 0;; ++index) {
      const Handover& handover = handoverAt(index);
      opened_.wait();
      const bool isEnd = handover.isEnd;
      if (const StagedCombine& move = handover.stage.combine; !isEnd && move.scratchCopy != ScratchCopy::none) {
        copyScratch(move.scratchCopy, whole, move.input, move.output, move.bytes, workers.warp * kWarp + threadInWarp(),
                    workers.warps * kWarp);
      } else if (!isEnd) {
        mover.spread(handover.stage.spread);
        mover.combine(handover.stage.combine);
        mover.collect(handover.stage.collect);
      }
      __syncwarp();
      moved_.arrive();
      if (isEnd) return;
    }
  }

  BRAID_DEVICE void post() const {
    opened_.arrive();
    for (unsigned index = 0;; ++index) {
      const Handover& handover = handoverAt(index);
      moved_.wait();
      if (handover.isEnd) return;
      const Signal early = handover.signals[0][threadInWarp()];
      const Signal late = handover.signals[1][threadInWarp()];
      const bool stopped = memory_.abortCheck.hasStopped();
      opened_.arrive();
      if (!Duties::sends() && !stopped) {
        early.post();
        late.post();
      }
      __syncwarp();
      if (Duties::sends() && !stopped) {
        const std::array needsFence{early.prepareHeader(kProtocol), late.prepareHeader(kProtocol)};
        if (needsFence[0] || needsFence[1]) fenceData();
        early.post();
        late.post();
      }
      __syncwarp();
    }
  }

 private:
  [[nodiscard]] BRAID_DEVICE Buffers buffersFor(ScratchCopy scratchCopy) const {
    const Buffers user{const_cast<std::byte*>(task_.input), task_.output};
    if (!usesScratch(task_.shape.algorithm)) return user;
    std::byte* scratch = memory_.channel.scratch;
    return {scratchCopy == ScratchCopy::load ? user.input : scratch,
            scratchCopy == ScratchCopy::store ? user.output : scratch};
  }

  BRAID_DEVICE void close(Handover& handover) const {
    handover.isEnd = true;
    opened_.wait();
    moved_.arrive();
  }

  [[nodiscard]] BRAID_DEVICE Handover& handoverAt(uint64_t index) const { return memory_.handovers[lane_][index % 2]; }

  BlockMemory& memory_;
  const Task& task_;
  int lane_;
  Barrier opened_;
  Barrier moved_;
};

/// All threads of the block call it.
BRAID_DEVICE void copyChannel(ChannelState& to, const ChannelState& from, int ports) {
  const unsigned vectors = (sizeof(ChannelState) - (kChannelPorts - ports) * sizeof from.links[0]) / sizeof(uint4);
  for (unsigned i = threadIdx.x; i < vectors; i += kBlockThreads) {
    reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
  }
}

template <Protocol kProtocol>
__global__ void __launch_bounds__(kBlockThreads, 1)
    runCollectives(const __grid_constant__ CollectiveArguments arguments) {
  __shared__ alignas(16) std::byte raw[sizeof(BlockMemory)];  // Shared memory can have no constructor.
  auto& memory = *reinterpret_cast<BlockMemory*>(raw);
  const RankState rank = arguments.members[blockIdx.y];
  const int warp = warpIndex();

  pdlWaitForPrevious();
  CallDigest history = rank.device->digests[blockIdx.x];
  copyChannel(memory.channel, rank.device->channels[blockIdx.x], arguments.ports);
  if (threadIdx.x == kBlockThreads - 1) memory.abortCheck = {rank, rank.device->failed};
  if (arguments.steps.first > 0 && threadIdx.x == 0 && blockIdx.x == 0)
    storeRelaxed(rank.status->parkedCall, uint64_t{0});
  bool hadStopped = __syncthreads_or(threadIdx.x == kBlockThreads - 1 && memory.abortCheck.hasStopped()) != 0;

  const int tasks = ranZeroCopy(rank, arguments.zeroCopy) ? 0 : arguments.tasksEach;
  for (int i = 0; i < tasks; ++i) {
    const Job& job = arguments.jobs[blockIdx.y * arguments.tasksEach + i];
    const Task& task = job.task;
    history = history.then(task.hash);
    if (blockIdx.x < task.firstChannel || blockIdx.x >= task.firstChannel + task.shape.channels) continue;
    static_assert(kMaxLanes == 2);
    const int warps = kBlockThreads / kWarp / laneCount(task.shape.algorithm);
    const int lane = warp >= warps ? 1 : 0;
    const int role = warp - lane * warps;
    const Team<kProtocol> team(memory, task, lane, warps);

    if (role < warps - 2) {
      if (threadIdx.x == 0 && blockIdx.x == task.firstChannel) logCall(rank, history.calls, task.signature, hadStopped);
      team.move({role, warps - 2}, job.whole);
    } else if (role == warps - 2) {
      team.open(history, arguments.zeroCopy, arguments.steps);
    } else {
      team.post();
    }
    hadStopped = __syncthreads_or(memory.abortCheck.hasStopped()) != 0;
  }

  copyChannel(rank.device->channels[blockIdx.x], memory.channel, arguments.ports);
  if (warp == kDataWarps && arguments.steps.endsCall()) storeDigest(*rank.device, history);
  countCompletionAfter(blockBarrier(), rank, arguments.completions[blockIdx.y]);
}

template <Protocol kProtocol>
const void* collectiveKernel() {
  return reinterpret_cast<const void*>(runCollectives<kProtocol>);
}

}  // namespace braid::gpu
