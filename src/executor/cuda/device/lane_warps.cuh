// How a block runs any algorithm's steps on one channel, as the Collective kernel does.
//
// An algorithm has one lane, or two that advance independently, as a tree's ways up and down do. Each lane gets an
// equal share of the block's 18 warps, in three roles that work on consecutive steps at once:
//
//   wait warp      computes step n + 1, writes its addresses to shared memory, and waits for its links
//   worker warps   move the data of step n (mover.cuh)
//   post warp      fences, and posts the headers and credits of step n - 1
//
// Two barriers pass a step along. `ready` lets the workers start, once the wait warp has prepared the step and the post
// warp has taken the last one's signals. `moved` lets the post warp go on, once the workers have finished and the wait
// warp has checked the step's headers.
//
// A step has three moves, so each thread of the wait and post warps serves up to two links, called early and late: a
// sender's for the spread and then the combine, and a receiver's for the combine and then the collect.
#pragma once

#include "algorithm/algorithms.hpp"
#include "executor/cuda/device/scratch.cuh"
#include "executor/cuda/device/step_links.cuh"

namespace braid::gpu::collective {

/// What the wait warp prepares for the other two roles.
struct PreparedStep {
  StepAddresses addresses;
  std::array<std::array<Signal, kWarp>, 2> signals;  ///< Of each control thread's early and late link.
  bool isEnd;                                        ///< There is no step, and the roles stop.
};

struct BlockMemory {
  ChannelState channel;
  AbortCheck abortCheck;
  /// Two for each lane: the wait warp fills one while the others work from the other.
  std::array<std::array<PreparedStep, 2>, kMaxLanes> steps;
};

/// Any algorithm's steps, with their payloads in the links' slots. nvls_hosts_kernel.cu has the one alternative.
struct SlotOperands {
  static BRAID_DEVICE uint64_t steps(const Shape& shape) { return stepCount(shape); }
  static BRAID_DEVICE Step step(const Shape& shape, const ChannelTopology& topo, const Position& at) {
    return stepAt(shape, topo, at);
  }
  static BRAID_DEVICE bool hasScratch(const Shape& shape) { return usesScratch(shape.algorithm); }
  /// What must lie between the workers' accesses and a header or credit, beside the protocol's own ordering.
  static BRAID_DEVICE void fence() {}
  static BRAID_DEVICE void redirect(const Step& /*step*/, const ChannelTopology& /*topo*/,
                                    StepAddresses& /*addresses*/) {}
  template <Protocol kProtocol>
  static BRAID_DEVICE void combine(const Mover<kProtocol>& mover, const StepAddresses& addresses,
                                   WorkerWarps /*workers*/) {
    mover.combine(addresses.combine);
  }
};

/// The warps that run one lane of one task, with a function for each role.
template <Protocol kProtocol, class Form = SlotOperands>
class LaneWarps {
 public:
  BRAID_DEVICE LaneWarps(BlockMemory& memory, const Task& task, int lane, int warps, Form form = {})
      : form_(form),
        memory_(memory),
        task_(task),
        lane_(lane),
        ready_{1 + 2 * lane, warps * kWarp},
        moved_{2 + 2 * lane, warps * kWarp} {}

  BRAID_DEVICE void wait(int channel, const CallDigest& call, const StepRange& range) const {
    AbortCheck& abortCheck = memory_.abortCheck;
    Form form = form_;
    const AnyTables tables{task_.shape.ranks > kFixedTableRanks};

    const uint64_t steps = std::min(Form::steps(task_.shape), range.end) - range.first;
    for (uint64_t index = 0;; ++index) {
      PreparedStep& prepared = preparedAt(index);
      if (index == steps || __any_sync(kFullMask, abortCheck.hasStopped())) return end(prepared);

      const Step step =
          Form::step(task_.shape, memory_.channel.topo, {channel - task_.firstChannel, lane_, range.first + index});

      StepLinks links(step, memory_.channel);
      links.resolve<kProtocol>(step, task_, buffersFor(step.combine.scratchCopy), prepared.addresses);
      form.redirect(step, memory_.channel.topo, prepared.addresses);
      prepared.signals[0][threadInWarp()] = links.early.signal(call, kProtocol);
      prepared.signals[1][threadInWarp()] = links.late.signal(call, kProtocol);
      const auto awaitLinks = [&] {
        links.early.await<kProtocol>(abortCheck, call, tables);
        links.late.await<kProtocol>(abortCheck, call, tables);
      };
      // Under LL and LL128 the workers poll the payload's own flags, and the headers are checked meanwhile.
      const bool waitsFirst = kProtocol == Protocol::simple || ControlThread::sends();
      if (waitsFirst) awaitLinks();
      Form::fence();
      links.early.advance();
      links.late.advance();
      links.early.countBytes(*abortCheck.rank.device, tables);
      links.late.countBytes(*abortCheck.rank.device, tables);
      const bool stopped = __any_sync(kFullMask, abortCheck.hasStopped());
      prepared.isEnd = stopped;
      ready_.wait();
      if (!waitsFirst) awaitLinks();
      __syncwarp();
      moved_.arrive();
      if (stopped) return;
    }
  }

  /// `whole` differs from the task's reduction only for an algorithm with a scratch. Its moves there combine partial
  /// results, and its copies into and out of the scratch need the call's own type and operator.
  BRAID_DEVICE void work(WorkerWarps workers, const Reduction& whole) const {
    for (unsigned index = 0;; ++index) {
      // This hides from the compiler that the warp's index never changes. It would otherwise work out each move's first
      // tile before the loop, and spill them all.
      workers.warp = uniform(workers.warp);
      const Mover<kProtocol> mover(workers, task_.reduction, memory_.abortCheck);
      const PreparedStep& prepared = preparedAt(index);
      ready_.wait();
      const bool isEnd = prepared.isEnd;
      if (const CombineAddresses& move = prepared.addresses.combine;
          std::is_same_v<Form, SlotOperands> && !isEnd && move.scratchCopy != ScratchCopy::none) {
        copyScratch(move.scratchCopy, whole, Column::of(task_.shape, move.bytes), move.input, move.output, move.bytes,
                    workers.warp * kWarp + threadInWarp(), workers.warps * kWarp);
      } else if (!isEnd && kProtocol == Protocol::simple) {
        // A multiprocessor's loads and stores have separate limits. A spread is bound by its stores and a sum by its
        // loads, so every other four warps (one on each scheduler) take the spread last. Where a link has only two
        // slots
        // (`lag` is 1), that order measured slower.
        const int first = task_.shape.lag > 1 ? workers.warp / 4 % 2 : 0;
#pragma unroll 1
        for (int turn = first; turn < first + 3; ++turn) {
          if (turn % 3 == 0) mover.spread(prepared.addresses.spread);
          if (turn == 1) form_.combine(mover, prepared.addresses, workers);
          if (turn == 2) mover.collect(prepared.addresses.collect);
        }
      } else if (!isEnd) {
        mover.spread(prepared.addresses.spread);
        form_.combine(mover, prepared.addresses, workers);
        mover.collect(prepared.addresses.collect);
      }
      __syncwarp();
      moved_.arrive();
      if (isEnd) return;
    }
  }

  BRAID_DEVICE void post() const {
    ready_.arrive();
    for (unsigned index = 0;; ++index) {
      const PreparedStep& prepared = preparedAt(index);
      moved_.wait();
      if (prepared.isEnd) return;
      const Signal early = prepared.signals[0][threadInWarp()];
      const Signal late = prepared.signals[1][threadInWarp()];
      const bool stopped = memory_.abortCheck.hasStopped();
      ready_.arrive();
      Form::fence();
      // Credits go first, so that they do not wait for the headers' fence.
      if (!ControlThread::sends() && !stopped) {
        early.post();
        late.post();
      }
      __syncwarp();
      if (ControlThread::sends() && !stopped) {
        const std::array needsFence{early.prepareHeader(kProtocol), late.prepareHeader(kProtocol)};
        if (needsFence[0] || needsFence[1]) fenceData();
        early.post();
        late.post();
      }
      __syncwarp();
    }
  }

 private:
  [[nodiscard]] BRAID_DEVICE Buffers buffersFor(ScratchCopy copy) const {
    const Buffers user{const_cast<std::byte*>(task_.input), task_.output};
    if (!Form::hasScratch(task_.shape)) return user;
    std::byte* scratch = memory_.channel.scratch;
    return {isLoad(copy) ? user.input : scratch, isStore(copy) ? user.output : scratch};
  }

  BRAID_DEVICE void end(PreparedStep& prepared) const {
    prepared.isEnd = true;
    ready_.wait();
    moved_.arrive();
  }

  [[nodiscard]] BRAID_DEVICE PreparedStep& preparedAt(uint64_t index) const { return memory_.steps[lane_][index % 2]; }

  Form form_;
  BlockMemory& memory_;
  const Task& task_;
  int lane_;
  Barrier ready_;
  Barrier moved_;
};

/// All threads of the block call it. It leaves out the links after the first `ports`.
BRAID_DEVICE void copyChannel(ChannelState& to, const ChannelState& from, int ports) {
  const unsigned vectors = (sizeof(ChannelState) - (kChannelPorts - ports) * sizeof from.links[0]) / sizeof(uint4);
  for (unsigned i = threadIdx.x; i < vectors; i += kBlockThreads) {
    reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
  }
}

}  // namespace braid::gpu::collective
