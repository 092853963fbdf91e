// What a control warp does for a step: it turns the step's ports into addresses for the data warps, waits for the
// links, and signals on them afterwards. The lower half of the warp sends and the upper half receives, a thread to a
// port.
#pragma once

#include "executor/cuda/device/link_end.cuh"
#include "executor/cuda/device/mover.cuh"

namespace braid::gpu {

struct Stage {
  EndList<kMaxDirectGpuRanks> spread;
  StagedCombine combine;
  EndList<kMaxDirectGpuRanks> collect;
};

/// How many ends each move has that fill or empty a slot, the combine's sources aside.
struct EndCounts {
  int spread;
  int delivered;
  int collected;
};

/// What a step's offsets count from.
struct Buffers {
  std::byte* input;
  std::byte* output;
};

/// Stages all but the ends. One thread calls it.
BRAID_DEVICE void stageCounts(const Step& step, const Task& task, Buffers buffers, EndCounts counts, Stage& stage) {
  stage.spread.count = counts.spread;
  stage.spread.longest = step.spread.bytes;
  stage.collect.count = counts.collected;
  stage.collect.longest = step.collect.bytes;
  const Combine& move = step.combine;
  StagedCombine& staged = stage.combine;
  staged.from.count = move.sources(task.shape.rank);
  staged.to.count = counts.delivered;
  staged.input = move.input != kNowhere ? buffers.input + move.input : nullptr;
  staged.output = move.output != kNowhere ? buffers.output + move.output : nullptr;
  staged.bytes = static_cast<int>(move.bytes);
  staged.inputPlace = move.inputPlace(task.shape.rank);
  staged.finishes = move.finishes;
  staged.scratchCopy = move.scratchCopy;
  // A copy onto itself, as a rank's own block is when in place.
  if (staged.from.count == 1 && staged.input == staged.output && task.reduction.factor == Factor::none) {
    staged.output = nullptr;
    if (staged.to.count == 0) staged.bytes = 0;
  }
}

/// A control thread's two ports in a step: one of the spread and one of the combine's destinations if it sends, one of
/// the combine's sources and one of the collect if it receives.
class Duties {
 public:
  static BRAID_DEVICE bool sends() { return threadInWarp() < kMaxDirectGpuRanks; }

  BRAID_DEVICE Duties(const Step& step, ChannelState& channel)
      : earlyHome_(find(sends() ? step.spread.ports : step.combine.from, channel)),
        lateHome_(find(sends() ? step.combine.to : step.collect.ports, channel)),
        early{earlyHome_ != nullptr ? *earlyHome_ : Link{}, sends(), sends() ? bytesOf(step.spread) : 0},
        late{lateHome_ != nullptr ? *lateHome_ : Link{}, sends(),
             sends() ? step.combine.bytes : bytesOf(step.collect)} {}

  /// The whole warp must call it.
  template <Protocol kProtocol>
  BRAID_DEVICE void stage(const Step& step, const Task& task, Buffers buffers, Stage& stage) const {
    const bool usesEarly = early.exists() && (!sends() || early.link.writes(kProtocol));
    const bool usesLate = late.exists() && (!sends() || late.link.writes(kProtocol));
    const unsigned earlyMask = __ballot_sync(kFullMask, usesEarly);
    const unsigned lateMask = __ballot_sync(kFullMask, usesLate);
    const unsigned before = ((1U << threadInWarp()) - 1) & (sends() ? kSenders : ~kSenders);
    if (usesEarly) {
      End& end = sends() ? stage.spread.ends[__popc(earlyMask & before)] : stage.combine.from.ends[port()];
      end = {early.link.area(kProtocol), early.link.sequence,
             sends() ? buffers.input + step.spread.offsetOf(port()) : nullptr, early.bytes};
    }
    if (usesLate) {
      (sends() ? stage.combine.to : stage.collect).ends[__popc(lateMask & before)] = {
          late.link.area(kProtocol), late.link.sequence,
          sends() ? nullptr : buffers.output + step.collect.offsetOf(port()), late.bytes};
    }
    if (threadInWarp() != 0) return;
    stageCounts(step, task, buffers,
                {__popc(earlyMask & kSenders), __popc(lateMask & kSenders), __popc(lateMask & ~kSenders)}, stage);
  }

  /// Moves both links on to their next slots.
  BRAID_DEVICE void advance() const {
    early.advance(earlyHome_);
    late.advance(lateHome_);
  }

  BRAID_DEVICE void countBytes(DeviceState& device) const {
    early.countBytes(device);
    late.countBytes(device);
  }

 private:
  static constexpr unsigned kSenders = (1U << kMaxDirectGpuRanks) - 1;

  static BRAID_DEVICE int port() { return threadInWarp() % kMaxDirectGpuRanks; }

  static BRAID_DEVICE uint32_t bytesOf(const Pieces& pieces) {
    return port() < pieces.ports.count ? pieces.bytesOf(port()) : 0;
  }

  static BRAID_DEVICE Link* find(Ports ports, ChannelState& channel) {
    if (port() >= ports.count) return nullptr;
    return &channel.links[firstPortOf(ports.route) + ports.first + port()]
                         [indexOf(sends() ? Direction::out : Direction::in)];
  }

  Link* earlyHome_;
  Link* lateHome_;

 public:
  LinkEnd early;
  LinkEnd late;
};

}  // namespace braid::gpu
