// Runs any collectives, a block to a channel. Each lane of the algorithm has a team of warps, in three roles that
// overlap: an opener computes the next step and waits for its links, data warps move the current one, and a poster
// fences and signals the one before.
#pragma once

#include "algorithm/algorithms.hpp"
#include "executor/cuda/control.cuh"

namespace braid::gpu {

struct Handover {
  Stage stage;
  std::array<std::array<Signal, kWarp>, 2> signals;
  bool isEnd;  ///< There is no step; the roles stop.
};

struct BlockMemory {
  ChannelState channel;
  Sentinel sentinel;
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

  BRAID_DEVICE void open(const Caller& caller) const {
    Sentinel& sentinel = memory_.sentinel;
    const uint64_t steps = stepCount(task_.shape);
    for (uint64_t index = 0;; ++index) {
      Handover& handover = handoverAt(index);
      if (index == steps || __any_sync(kAllLanes, sentinel.hasStopped())) {
        handover.isEnd = true;
        opened_.wait();
        moved_.arrive();
        return;
      }
      const int channel = static_cast<int>(blockIdx.x) - task_.firstChannel;
      const Step step = stepAt(task_.shape, memory_.channel.seat, {channel, lane_, index});
      Duties duties(step, memory_.channel);
      duties.stage<kProtocol>(step, task_, handover.stage);
      handover.signals[0][laneIndex()] = duties.early.signal(caller);
      handover.signals[1][laneIndex()] = duties.late.signal(caller);
      const auto awaitLinks = [&] {
        duties.early.await<kProtocol>(sentinel, caller);
        duties.late.await<kProtocol>(sentinel, caller);
      };
      // Flagged lines are read as they come, and their headers checked meanwhile.
      const bool waitsFirst = kProtocol == Protocol::simple || Duties::sends();
      if (waitsFirst) awaitLinks();
      duties.advance();
      const bool stopped = __any_sync(kAllLanes, sentinel.hasStopped());
      handover.isEnd = stopped;
      opened_.wait();
      if (!waitsFirst) awaitLinks();
      __syncwarp();
      moved_.arrive();
      if (stopped) return;
    }
  }

  BRAID_DEVICE void move(Crew crew) const {
    const Mover<kProtocol, kProtocol == Protocol::ll ? 2 : 8> mover(crew, task_.reduction, memory_.sentinel);
    for (unsigned index = 0;; ++index) {
      const Handover& handover = handoverAt(index);
      opened_.wait();
      const bool isEnd = handover.isEnd;
      if (!isEnd) {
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
      const Signal early = handover.signals[0][laneIndex()];
      const Signal late = handover.signals[1][laneIndex()];
      const bool stopped = memory_.sentinel.hasStopped();
      opened_.arrive();
      if (!Duties::sends() && !stopped) {
        early.post();
        late.post();
      }
      __syncwarp();
      if (Duties::sends() && !stopped && (early.word != nullptr || late.word != nullptr)) {
        if constexpr (kProtocol == Protocol::simple) fenceSimpleData();
        early.post();
        late.post();
      }
      __syncwarp();
    }
  }

 private:
  [[nodiscard]] BRAID_DEVICE Handover& handoverAt(uint64_t index) const { return memory_.handovers[lane_][index % 2]; }

  BlockMemory& memory_;
  const Task& task_;
  int lane_;
  Barrier opened_;
  Barrier moved_;
};

/// All threads of the block call it.
BRAID_DEVICE void copyChannel(ChannelState& to, const ChannelState& from) {
  static_assert(sizeof(ChannelState) / sizeof(uint4) <= kBlockThreads);
  if (threadIdx.x < sizeof(ChannelState) / sizeof(uint4)) {
    reinterpret_cast<uint4*>(&to)[threadIdx.x] = reinterpret_cast<const uint4*>(&from)[threadIdx.x];
  }
}

template <Protocol kProtocol>
__global__ void __launch_bounds__(kBlockThreads, 1)
    runCollectives(const __grid_constant__ CollectiveArguments arguments) {
  __shared__ alignas(16) std::byte raw[sizeof(BlockMemory)];  // Shared memory can have no constructor.
  auto& memory = *reinterpret_cast<BlockMemory*>(raw);
  const RankState rank = arguments.members[blockIdx.y];
  const int warp = warpIndex();

  awaitPreviousKernel();
  const uint64_t earlierCalls = rank.device->calls[blockIdx.x];
  copyChannel(memory.channel, rank.device->channels[blockIdx.x]);
  if (threadIdx.x == kBlockThreads - 1) memory.sentinel = {rank, rank.device->failed};
  __syncthreads();

  for (int i = 0; i < arguments.tasksEach; ++i) {
    const Task& task = arguments.tasks[blockIdx.y * arguments.tasksEach + i];
    if (blockIdx.x < task.firstChannel || blockIdx.x >= task.firstChannel + task.shape.channels) continue;
    static_assert(kMaxLanes == 2);
    const int warps = kBlockThreads / kWarp / laneCount(task.shape.algorithm);
    const int lane = warp >= warps ? 1 : 0;
    const int role = warp - lane * warps;
    const Team<kProtocol> team(memory, task, lane, warps);
    const uint64_t number = earlierCalls + i + 1;
    if (role < warps - 2) {
      if (threadIdx.x == 0 && blockIdx.x == task.firstChannel) rank.status->logCall(number, task.signature);
      team.move({role, warps - 2});
    } else if (role == warps - 2) {
      team.open({number, callDigest(task.hash, number)});
    } else {
      team.post();
    }
    __syncthreads();
  }

  copyChannel(rank.device->channels[blockIdx.x], memory.channel);
  if (warp == kDataWarps) countCalls(*rank.device, earlierCalls + arguments.tasksEach);
  if (!arguments.retires[blockIdx.y]) return;
  __syncthreads();
  if (threadIdx.x == 0) retire(rank.device->retiredBlocks);
}

template <Protocol kProtocol>
const void* collectiveKernel() {
  return reinterpret_cast<const void*>(runCollectives<kProtocol>);
}

}  // namespace braid::gpu
