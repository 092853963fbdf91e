// Runs a lone ring call. Each data warp carries its own run through the steps and meets no barrier between them, so a
// hop is a load, a sum and a store. The control warp has a thread for each of the next 32 steps, which opens the step
// when its links allow, and signals on them when all data warps have passed it.
#pragma once

#include "algorithm/ring.hpp"
#include "executor/cuda/device/link_end.cuh"
#include "executor/cuda/device/slot_run.cuh"
#include "executor/cuda/device/user_run.cuh"
#include "executor/cuda/device/zero_copy_mode.cuh"

namespace braid::gpu {

/// A step, resolved to addresses. What it does not use is null.
struct Turn {
  Slot in;
  Slot out;
  const std::byte* input;
  std::byte* output;
  int bytes;
  bool finishes;
};

struct RingMemory {
  std::array<Turn, kWarp> turns;
  uint32_t opened;                          ///< How many of them may run.
  std::array<uint32_t, kRingWarps> passed;  ///< How many each data warp has run.
  AbortCheck abortCheck;
};

/// Any reduction of two packs. Out of line, since most calls are float sums.
template <int kPackBytes>
__device__ __noinline__ Pack reducePair(Pack left, Pack right, bool finishes, Reduction how) {
  return withElement(how.dataType(), [&]<class Element>(Element) {
    using Packs = PackMath<Element, kPackBytes>;
    const auto headroom = Arithmetic<Element>::headroom(how);
    typename Packs::Values total{};
    Packs::foldInto(total, true, std::array{left, right}, 2, headroom, how);
    return Packs::finish(total, finishes, headroom, how);
  });
}

/// How many threads at the front of the warp say yes.
BRAID_DEVICE uint32_t leadingThreads(bool says) {
  return __clz(static_cast<int>(__brev(~__ballot_sync(kFullMask, says))));
}

template <Protocol kProtocol>
class RingControl {
 public:
  BRAID_DEVICE RingControl(const RingArguments& call, RingMemory& memory)
      : call_(call), task_(call.task), memory_(memory), device_(*call.rank.device) {}

  BRAID_DEVICE void run() {
    ChannelState& channel = device_.channels[blockIdx.x];
    auto& [outHome, inHome] = channel.links[firstPortOf(Route::ring)];
    pdlWaitForPrevious();
    const ChannelTopology topo = channel.topo;
    Link out = outHome;
    Link in = inHome;
    const uint32_t failed = device_.failed;
    caller_ = device_.digests[blockIdx.x].then(task_.hash);
    memory_.abortCheck = {call_.rank, failed};
    if (call_.zeroCopy == ZeroCopyMode::refuses) refuseZeroCopy(device_, caller_, task_.shape.rank, task_.shape.ranks);

    for (uint64_t first = 0; first < call_.steps; first += kWarp) {
      const Combine move =
          Ring::step(task_.shape, topo, {static_cast<int>(blockIdx.x), 0, first + threadInWarp()}).combine;
      out_ = take(out, move.to.count > 0, true, move.bytes);
      in_ = take(in, move.from.count > 0, false, 0);
      stage(move);
      const bool stopped = blockBarrier().waitForAny(failed != 0);
      if (first == 0) {
        if (threadInWarp() == 0 && blockIdx.x == 0) logCall(call_.rank, caller_.calls, task_.signature, stopped);
        storeDigest(device_, caller_);
      }
      if (stopped ||
          !serve(static_cast<uint32_t>(min(call_.steps - first, uint64_t{kWarp})), first + kWarp >= call_.steps)) {
        if (!stopped && first + kWarp < call_.steps) (void)blockBarrier().waitForAny(true);
        return;
      }
      out.creditSeen = out_.link.creditSeen;
    }
    if (threadInWarp() != 0) return;
    outHome.sequence = out.sequence;
    outHome.creditSeen = out.creditSeen;
    inHome.sequence = in.sequence;
  }

 private:
  static constexpr bool kIsFlagged = SlotFormat<kProtocol>::kFlagged;

  /// Deals the link's next slots to the threads that use it.
  static BRAID_DEVICE LinkEnd take(Link& link, bool isUsed, bool sends, uint32_t bytes) {
    const unsigned users = __ballot_sync(kFullMask, isUsed);
    LinkEnd port{link, sends, bytes};
    port.link.sequence += __popc(users & ((1U << threadInWarp()) - 1));
    if (!isUsed) port.link.peer = -1;
    link.sequence += __popc(users);
    return port;
  }

  BRAID_DEVICE void stage(const Combine& move) {
    const auto slotOf = [](const LinkEnd& port) {
      return Slot{port.exists() ? port.link.area(kProtocol) : nullptr, port.link.sequence};
    };
    memory_.turns[threadInWarp()] = {slotOf(in_),
                                     slotOf(out_),
                                     move.input != kNowhere ? task_.input + move.input : nullptr,
                                     move.output != kNowhere ? task_.output + move.output : nullptr,
                                     static_cast<int>(move.bytes),
                                     move.finishes};
    if (threadInWarp() < kRingWarps) memory_.passed[threadInWarp()] = 0;
    hasRoom_ = !out_.exists() || (out_.link.hasRoom() && !out_.link.isDueForCleaning());
    hasHeader_ = !in_.exists();
    memory_.opened = leadingThreads(mayRun());
  }

  [[nodiscard]] BRAID_DEVICE bool mayRun() const { return hasRoom_ && (kIsFlagged || hasHeader_); }

  /// Polls until all `steps` have run and been signalled. Returns false if the rank stops first.
  BRAID_DEVICE bool serve(uint32_t steps, bool endsCall) {
    const auto step = static_cast<uint32_t>(threadInWarp());
    const uint64_t expected = headerWord(in_.link.sequence, caller_.digest);
    const Signal filled = out_.signal(caller_, kProtocol);
    uint32_t announced = 0;
    uint32_t freed = 0;

    for (ControlPollInterval interval; freed < steps;) {
      const bool isNear = step < freed + in_.link.slots;
      const uint64_t credit = loadRelaxed(*out_.link.credit);
      uint64_t header = 0;
      if (!hasHeader_ && isNear)
        header = kIsFlagged ? loadRelaxed(*in_.link.header()) : loadAcquire(*in_.link.header());

      const uint32_t passed = leastPassed();
      if (step >= announced && step < passed) filled.postHeader(kProtocol);
      announced = passed;

      hasHeader_ |= header == expected;
      out_.link.noteCredit(credit);
      if (!hasRoom_ && out_.link.hasRoom()) {
        if (!isLikely(!out_.link.isDueForCleaning())) {
          out_.link.cleanIfDue();
          fenceBlock();
        }
        hasRoom_ = true;
      }
      __syncwarp();
      const uint32_t opened = leadingThreads(mayRun());
      if constexpr (!kIsFlagged) fenceBlock();
      if (step == 0) storeInBlock(memory_.opened, opened);
      if (endsCall && __all_sync(kFullMask, hasRoom_ && hasHeader_)) pdlLaunchNext();
      const uint32_t checked = min(passed, leadingThreads(hasHeader_));
      // Credits are counts, so the last one stands for those before it.
      if (checked > freed && step + 1 == checked)
        storeRelaxed(*in_.link.credit, in_.link.sequence + (in_.exists() ? 1 : 0));
      if (std::exchange(freed, checked) != checked) interval = {};

      const bool thorough = __any_sync(kFullMask, interval.isDue());
      if (hasRoom_ ? out_.blockedSince != 0 : step == passed)
        timeCreditWait(device_, out_.link, thorough, out_.blockedSince);
      if (!isLikely(!thorough) && !keepsWaiting(step == freed && step < steps, step == passed)) return false;
    }
    out_.countBytes(device_);
    return true;
  }

  BRAID_DEVICE bool keepsWaiting(bool awaitsHeader, bool awaitsRoom) {
    const auto hasFaulted = [&](LinkEnd port) { return port.look<false>(call_.rank, caller_, true) == Look::faulted; };
    const bool stops = (awaitsHeader && !hasHeader_ && hasFaulted(in_)) ||
                       (awaitsRoom && !hasRoom_ && hasFaulted(out_)) || (threadInWarp() == 0 && mustStop(call_.rank));
    if (stops) memory_.abortCheck.stop();
    return !__any_sync(kFullMask, stops);
  }

  [[nodiscard]] BRAID_DEVICE uint32_t leastPassed() const {
    const int warps = static_cast<int>(blockDim.x / kWarp) - 1;
    return leastInWarp(acquireInBlock(memory_.passed[min(threadInWarp(), warps - 1)]));
  }

  const RingArguments& call_;
  const Task& task_;
  RingMemory& memory_;
  DeviceState& device_;
  Caller caller_;
  LinkEnd out_{};  ///< At the slot of the thread's step.
  LinkEnd in_{};
  bool hasRoom_ = false;
  bool hasHeader_ = false;
};

template <Protocol kProtocol>
class RingRun {
 public:
  BRAID_DEVICE RingRun(const RingArguments& call, RingMemory& memory, int warp)
      : call_(call), memory_(memory), warp_(warp), firstTile_(warp * call.runTiles) {}

  BRAID_DEVICE void run() {
    pdlWaitForPrevious();
    bool stopped = false;
    for (uint64_t first = 0; first < call_.steps; first += kWarp) {
      if (blockBarrier().waitForAny(stopped)) return;
      const auto steps = static_cast<uint32_t>(min(call_.steps - first, uint64_t{kWarp}));
      opened_ = 0;
#pragma unroll 1
      for (uint32_t step = 0; step < steps; ++step) {
        stopped = !move(step);
        if (stopped) break;
        __syncwarp();
        // Flagged lines order themselves, except for a proxy, which goes by the header.
        if (!Format::kFlagged || call_.completion.onHost) fenceBlock();
        if (threadInWarp() == 0) storeInBlock(memory_.passed[warp_], step + 1);
      }
    }
  }

 private:
  using Format = SlotFormat<kProtocol>;
  using Run = std::array<Pack, kRunTiles>;
  static constexpr unsigned kNap = 50;

  BRAID_DEVICE bool move(uint32_t step) {
    const Turn turn = memory_.turns[step];
    const auto start = static_cast<unsigned>(firstTile_ * Format::kTilePayload);
    const int bytes = bytesWithin(turn.bytes, start, call_.runTiles * Format::kTilePayload);
    const Reduction& how = call_.task.reduction;
    const bool goesOn = turn.bytes - static_cast<int>(start) - bytes >= kLine;
    Run packs{};
    if (turn.input != nullptr) packs = readRun<kProtocol, kRunTiles>(turn.input + start, bytes, 0, goesOn);
    if (!awaitOpening(step)) return false;
    if (bytes == 0) return true;

    Run received{};
    if (turn.in.area != nullptr && !receiveRun<kProtocol>(turn.in, firstTile_, bytes, memory_.abortCheck, received))
      return false;
    if (turn.input == nullptr) {
      packs = received;
    } else {
      if (!isLikely(how.factor == Factor::none)) {
#pragma unroll
        for (Pack& pack : packs) pack = scaled(pack, how);
      }
      if (turn.in.area != nullptr) reduce(received, packs, bytes, turn.finishes);
    }
    if (turn.out.area != nullptr) sendRun<kProtocol>(turn.out, firstTile_, bytes, packs);
    if (turn.output != nullptr) writeRun<kProtocol>(turn.output + start, bytes, 0, packs);
    return true;
  }

  BRAID_DEVICE bool awaitOpening(uint32_t step) {
    if (opened_ > step) return true;
    while ((opened_ = acquireInBlock(memory_.opened)) <= step && !memory_.abortCheck.hasStopped()) {
      __nanosleep(kNap);  // Leaves the scheduler to the control warp.
    }
    opened_ = leastInWarp(opened_);
    return opened_ > step;
  }

  BRAID_DEVICE void reduce(const Run& received, Run& own, int bytes, bool finishes) const {
    const Reduction& how = call_.task.reduction;
    if (isLikely(isFloatSum(how))) {
      // A ring scales an average first, so its sums are never divided.
      return withFloat(how, [&]<class Element>(Element) {
        using Packs = PackMath<Element, Format::kPackBytes>;
#pragma unroll
        for (int tile = 0; tile < kRunTiles; ++tile) {
          if (tile > 0 && tile * Format::kTilePayload >= bytes) break;
          own[tile] = Packs::finish(Packs::template fold<Fold::sum>(std::array{received[tile], own[tile]}, 2, 1, how),
                                    false, 1, how);
        }
      });
    }
#pragma unroll
    for (int tile = 0; tile < kRunTiles; ++tile) {
      if (tile * Format::kTilePayload >= bytes) break;
      own[tile] = reducePair<Format::kPackBytes>(received[tile], own[tile], finishes, how);
    }
  }

  const RingArguments& call_;
  RingMemory& memory_;
  int warp_;
  int firstTile_;
  uint32_t opened_ = 0;
};

template <Protocol kProtocol>
__global__ void __launch_bounds__((kRingWarps + 1) * kWarp, 1) runRingCall(const __grid_constant__ RingArguments call) {
  __shared__ alignas(16) std::byte raw[sizeof(RingMemory)];  // Shared memory can have no constructor.
  auto& memory = *reinterpret_cast<RingMemory*>(raw);
  if (!ranZeroCopy(call.rank, call.zeroCopy)) {
    if (const int warp = warpIndex() - 1; warp < 0) {
      RingControl<kProtocol>(call, memory).run();
    } else {
      RingRun<kProtocol>(call, memory, warp).run();
    }
  }
  countCompletionAfter(blockBarrier(), call.rank, call.completion);
}

template <Protocol kProtocol>
const void* ringKernel() {
  return reinterpret_cast<const void*>(runRingCall<kProtocol>);
}

}  // namespace braid::gpu
