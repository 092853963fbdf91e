// What a control warp does for a step: it turns the step's ports into addresses for the data warps, waits for the
// links, and signals on them afterwards. The lower half of the warp sends and the upper half receives, a thread to a
// port.
#pragma once

#include "executor/cuda/mover.cuh"

namespace braid::gpu {

struct Stage {
  EndList<kMaxDirectGpuRanks> spread;
  StagedCombine combine;
  EndList<kMaxDirectGpuRanks> collect;
};

/// A store that tells a peer of a filled or a freed slot.
struct Signal {
  uint64_t* word;  ///< Null if there is nothing to tell.
  uint64_t value;

  /// A header of Simple needs fenceSimpleData() first. A credit needs no fence: it follows a barrier, which the data
  /// warps reach only after storing what they loaded from the slot.
  BRAID_DEVICE void post() const {
    if (word != nullptr) storeRelaxed(*word, value);
  }
};

/// After a barrier, one thread's fence orders the stores of all the data warps.
BRAID_DEVICE void fenceSimpleData() {
  cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
}

/// The call that a wait belongs to.
struct Caller {
  uint64_t number;
  uint64_t digest;
};

/// One end of a link, for one slot.
struct Port {
  Link link;  ///< A copy, at that slot.
  bool sends;

  [[nodiscard]] BRAID_DEVICE bool exists() const { return link.peer >= 0; }

  enum class State : uint8_t { ready, waiting, faulted };

  /// Looks once for room or for the header. With `thorough`, a departed peer is a fault.
  template <bool kAcquire>
  BRAID_DEVICE State look(const RankState& rank, const Caller& caller, bool thorough) {
    if (sends && link.hasRoom()) return State::ready;
    const bool left = thorough && rank.status->hasDeparted(link.peer);
    const uint64_t& word = sends ? *link.credit : *link.header();
    const uint64_t seen = kAcquire ? loadAcquire(word) : loadRelaxed(word);
    const uint64_t expected = headerWord(link.sequence, caller.digest);
    if (sends) link.creditSeen = seen;
    if (sends ? link.hasRoom() : seen == expected) return State::ready;
    const bool differs = !sends && hasArrived(seen, link.sequence);
    if (!differs && !left) return State::waiting;
    raiseFault(rank, {caller.number, expected, seen, link.peer, differs ? FaultKind::mismatch : FaultKind::peerLeft});
    return State::faulted;
  }

  /// Flagged lines order themselves, so only Simple needs to acquire.
  template <Protocol kProtocol>
  BRAID_DEVICE void await(Sentinel& sentinel, const Caller& caller) {
    if (!exists()) return;
    Pacer pacer;
    for (bool thorough = false;; thorough = pacer.isDue()) {
      const State state = look<kProtocol == Protocol::simple>(sentinel.rank, caller, thorough);
      if (state == State::ready) break;
      if (state == State::faulted || (thorough && mustStop(sentinel.rank))) sentinel.stop();
      if (sentinel.hasStopped()) return;
    }
    if (sends) link.cleanIfDue();
  }

  /// Moves the link that this is a copy of on to its next slot.
  BRAID_DEVICE void advance(Link* home) const {
    if (!exists()) return;
    home->sequence = link.sequence + 1;
    home->creditSeen = link.creditSeen;
  }

  /// Reading the credit while a call waits anyway spares the next call from doing so.
  [[nodiscard]] BRAID_DEVICE uint64_t peekCredit() const { return sends && exists() ? loadRelaxed(*link.credit) : 0; }

  [[nodiscard]] BRAID_DEVICE Signal signal(const Caller& caller) const {
    if (!exists()) return {};
    return sends ? Signal{link.header(), headerWord(link.sequence, caller.digest)}
                 : Signal{link.credit, link.sequence + 1};
  }
};

/// A control thread's two ports in a step: one of the spread and one of the combine's destinations if it sends, one of
/// the combine's sources and one of the collect if it receives.
class Duties {
 public:
  static BRAID_DEVICE bool sends() { return laneIndex() < kMaxDirectGpuRanks; }

  BRAID_DEVICE Duties(const Step& step, ChannelState& channel)
      : earlyHome_(find(sends() ? step.spread.ports : step.combine.from, channel)),
        lateHome_(find(sends() ? step.combine.to : step.collect.ports, channel)),
        early{earlyHome_ != nullptr ? *earlyHome_ : Link{}, sends()},
        late{lateHome_ != nullptr ? *lateHome_ : Link{}, sends()} {}

  /// The whole warp must call it.
  template <Protocol kProtocol>
  BRAID_DEVICE void stage(const Step& step, const Task& task, Stage& stage) const {
    auto* input = const_cast<std::byte*>(task.input);
    const bool usesEarly = early.exists() && (!sends() || early.link.writes(kProtocol));
    const bool usesLate = late.exists() && (!sends() || late.link.writes(kProtocol));
    const unsigned earlyMask = __ballot_sync(kAllLanes, usesEarly);
    const unsigned lateMask = __ballot_sync(kAllLanes, usesLate);
    const unsigned before = ((1U << laneIndex()) - 1) & (sends() ? kSenders : ~kSenders);
    if (usesEarly) {
      End& end = sends() ? stage.spread.ends[__popc(earlyMask & before)] : stage.combine.from.ends[port()];
      end = {early.link.area(kProtocol), early.link.sequence, input + step.spread.offsetOf(port()),
             step.spread.bytesOf(port())};
    }
    if (usesLate) {
      (sends() ? stage.combine.to : stage.collect).ends[__popc(lateMask & before)] = {
          late.link.area(kProtocol), late.link.sequence, task.output + step.collect.offsetOf(port()),
          step.collect.bytesOf(port())};
    }
    if (laneIndex() != 0) return;
    stage.spread.count = __popc(earlyMask & kSenders);
    stage.spread.longest = step.spread.bytes;
    stage.collect.count = __popc(lateMask & ~kSenders);
    stage.collect.longest = step.collect.bytes;
    const Combine& move = step.combine;
    StagedCombine& staged = stage.combine;
    staged.from.count = move.sources(task.shape.rank);
    staged.to.count = __popc(lateMask & kSenders);
    staged.input = move.input != kNowhere ? input + move.input : nullptr;
    staged.output = move.output != kNowhere ? task.output + move.output : nullptr;
    staged.bytes = static_cast<int>(move.bytes);
    staged.inputPlace = move.inputPlace(task.shape.rank);
    staged.finishes = move.finishes;
    // A copy onto itself, as a rank's own block is when in place.
    if (staged.from.count == 1 && staged.input == staged.output && task.reduction.factor == Factor::none) {
      staged.output = nullptr;
      if (staged.to.count == 0) staged.bytes = 0;
    }
  }

  /// Moves both links on to their next slots.
  BRAID_DEVICE void advance() const {
    early.advance(earlyHome_);
    late.advance(lateHome_);
  }

 private:
  static constexpr unsigned kSenders = (1U << kMaxDirectGpuRanks) - 1;

  static BRAID_DEVICE int port() { return laneIndex() % kMaxDirectGpuRanks; }

  static BRAID_DEVICE Link* find(Ports ports, ChannelState& channel) {
    if (port() >= ports.count) return nullptr;
    return &channel.links[indexOf(sends() ? Direction::out : Direction::in)]
                         [firstPortOf(ports.route) + ports.first + port()];
  }

  Link* earlyHome_;
  Link* lateHome_;

 public:
  Port early;
  Port late;
};

/// One warp of each block calls it, once the block has read its own count.
BRAID_DEVICE void countCalls(DeviceState& device, uint64_t calls) {
  if (laneIndex() == 0) device.calls[blockIdx.x] = calls;
  if (blockIdx.x != 0) return;
  for (unsigned idle = gridDim.x + laneIndex(); idle < kMaxChannels; idle += kWarp) device.calls[idle] = calls;
}

/// A barrier for some of a block's warps. Barrier 0 is that of __syncthreads.
struct Barrier {
  int id;
  int threads;

  BRAID_DEVICE void wait() const { asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
  /// Also says whether any thread's `flag` is set.
  [[nodiscard]] BRAID_DEVICE bool waitForAny(bool flag) const {
    uint32_t any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; barrier.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(id), "r"(threads), "r"(uint32_t{flag})
                 : "memory");
    return any != 0;
  }
  BRAID_DEVICE void arrive() const { asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
};

}  // namespace braid::gpu
