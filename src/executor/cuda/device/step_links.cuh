// How a control warp of the Collective kernel turns a Step, which names ports and offsets, into the addresses that the
// worker warps use.
#pragma once

#include "executor/cuda/device/link_end.cuh"
#include "executor/cuda/device/mover.cuh"

namespace braid::gpu {

struct StepAddresses {
  PieceList<kMaxDirectGpuRanks> spread;
  CombineAddresses combine;
  PieceList<kMaxDirectGpuRanks> collect;
  /// The NvlsHosts kernel's operands for the combine, in place of its slots. What a step does not use is null.
  struct {
    std::byte* sum;
    std::byte* copies;
    std::byte* fromRail;
    std::byte* toRail;
  } multicast;
};

/// What a step's offsets count from: the user's buffers, or the scratch.
struct Buffers {
  std::byte* input;
  std::byte* output;
};

/// A control thread's two links in a step:
///
///                      early                        late
///   sending thread     a port of the spread         a destination of the combine
///   receiving thread   a source of the combine      a port of the collect
struct StepLinks {
  LinkEnd early;
  LinkEnd late;

  BRAID_DEVICE StepLinks(const Step& step, ChannelState& channel)
      : early(LinkEnd::of(find(sends() ? step.spread.ports : step.combine.from, channel), sends(),
                          sends() ? bytesOf(step.spread) : 0)),
        late(LinkEnd::of(find(sends() ? step.combine.to : step.collect.ports, channel), sends(),
                         sends() ? step.combine.bytes : bytesOf(step.collect))) {}

  /// The whole warp must call it. Each thread adds its own slots to the lists, which are left without gaps. A fan that
  /// is stored once is listed for only one of its links.
  template <Protocol kProtocol>
  BRAID_DEVICE void resolve(const Step& step, const Task& task, Buffers buffers, StepAddresses& addresses) const {
    constexpr unsigned kSenders = (1U << kMaxDirectGpuRanks) - 1;
    const int port = ControlThread::port();
    const bool usesEarly = early.exists() && (!sends() || early.link.writes(kProtocol));
    const bool usesLate = late.exists() && (!sends() || late.link.writes(kProtocol));
    const unsigned earlyMask = __ballot_sync(kFullMask, usesEarly);
    const unsigned lateMask = __ballot_sync(kFullMask, usesLate);
    const unsigned before = threadsBefore() & (sends() ? kSenders : ~kSenders);
    CombineAddresses& combine = addresses.combine;
    if (usesEarly) {
      (sends() ? addresses.spread.pieces[__popc(earlyMask & before)] : combine.from.pieces[port]) =
          SlotPiece{early.slot(kProtocol), sends() ? buffers.input + step.spread.offsetOf(port) : nullptr, early.bytes};
    }
    if (usesLate) {
      (sends() ? combine.to : addresses.collect).pieces[__popc(lateMask & before)] = {
          late.slot(kProtocol), sends() ? nullptr : buffers.output + step.collect.offsetOf(port), late.bytes};
    }
    if (threadInWarp() != 0) return;
    addresses.spread.count = __popc(earlyMask & kSenders);
    addresses.spread.longest = step.spread.bytes;
    addresses.collect.count = __popc(lateMask & ~kSenders);
    addresses.collect.longest = step.collect.bytes;
    combine.to.count = __popc(lateMask & kSenders);
    resolveBuffers(step.combine, task, buffers, combine);
  }

 private:
  static BRAID_DEVICE bool sends() { return ControlThread::sends(); }

  static BRAID_DEVICE uint32_t bytesOf(const Pieces& pieces) {
    return ControlThread::port() < pieces.ports.count ? pieces.bytesOf(ControlThread::port()) : 0;
  }

  static BRAID_DEVICE Link* find(Ports ports, ChannelState& channel) {
    if (ControlThread::port() >= ports.count) return nullptr;
    return ControlThread::linkIn(channel, portIndex(ports.route, ports.first));
  }

  static BRAID_DEVICE void resolveBuffers(const Combine& move, const Task& task, Buffers buffers,
                                          CombineAddresses& to) {
    to.from.count = move.sources(task.shape.rank);
    to.input = move.input != kNowhere ? buffers.input + move.input : nullptr;
    to.output = move.output != kNowhere ? buffers.output + move.output : nullptr;
    to.bytes = static_cast<int>(move.bytes);
    to.inputPlace = move.inputPlace(task.shape.rank);
    to.finishes = move.finishes;
    to.scratchCopy = move.scratchCopy;
    // In place, a rank's own block would be copied onto itself.
    if (to.from.count == 1 && to.input == to.output && task.reduction.factor == Factor::none) {
      to.output = nullptr;
      if (to.to.count == 0) to.bytes = 0;
    }
  }
};

}  // namespace braid::gpu
