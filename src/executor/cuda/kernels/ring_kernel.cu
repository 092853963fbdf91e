// The Ring kernel runs a lone ring call. A block runs one channel, and takes the call's steps in batches of 32.
//
// Each worker warp owns the same run of tiles in every slot. It carries that run through the batch by itself and meets
// no barrier between steps, so a hop is a load, a sum and a store. Warp 0 is the control warp, and its thread i looks
// after step i of the batch: it computes the step, opens it once its links allow, and posts its header and credit when
// all workers have passed it. The two sides talk through counters in shared memory:
//
//   steps of a batch   0 ......... freed ......... passed by all ......... opened ......... 31
//                      credits are | headers are posted | workers are here | waiting for a credit, or under
//                      returned    | and being checked  |                  | Simple for a header
//
// Since one control warp polls 32 slots of two links at once, it has a poll loop of its own in place of
// LinkEnd::await().
#include "algorithm/ring.hpp"
#include "executor/cuda/device/link_end.cuh"
#include "executor/cuda/device/reduce.cuh"
#include "executor/cuda/device/slot_run.cuh"
#include "executor/cuda/device/user_run.cuh"

namespace braid::gpu {
namespace ring {

/// The least of counts that the warp's threads have each acquired. A warp's reduction orders no memory, so it takes a
/// barrier for every thread to see what the others' counts publish.
BRAID_DEVICE uint32_t leastAcquired(uint32_t count) {
  __syncwarp();
  return leastInWarp(count);
}

/// A step's combine, with addresses in place of ports and offsets. What it does not use is null.
struct StepAddresses {
  Slot in;
  Slot out;
  const std::byte* input;
  std::byte* output;
  int bytes;
  bool finishes;
};

struct BlockMemory {
  std::array<StepAddresses, kWarp> steps;
  uint32_t opened;                          ///< How many of the steps may run.
  std::array<uint32_t, kRingWarps> passed;  ///< How many of them each worker has run.
  AbortCheck abortCheck;
  ChannelTopology topo;  ///< The control warp would spill if it kept this in registers between batches.
};

/// Any reduction of two packs. It is out of line, since most calls are float sums.
template <int kPackBytes>
__device__ __noinline__ Pack reducePair(Pack left, Pack right, bool finishes, Reduction how) {
  return reduceAny<kPackBytes>(2, finishes, how, [&](int) { return std::array{left, right}; });
}

/// For how many threads at the front of the warp `holds` is true.
BRAID_DEVICE uint32_t leadingThreads(bool holds) {
  return __clz(static_cast<int>(__brev(~__ballot_sync(kFullMask, holds))));
}

template <Protocol kProtocol>
class ControlWarp {
 public:
  BRAID_DEVICE ControlWarp(const RingArguments& call, Turn turn, BlockMemory& memory)
      : call_(call), task_(call.task), turn_(turn), memory_(memory), device_(*call.rank.device) {}

  BRAID_DEVICE void run() {
    ChannelState& channel = device_.channels[turn_.channel];
    auto& homes = channel.links[firstPortOf(Route::ring)];
    Link out;
    Link in;

    const CallStart start = beginCall(call_.rank, turn_.channel, memory_.abortCheck, [&] {
      out = homes[indexOf(Direction::out)];
      in = homes[indexOf(Direction::in)];
      memory_.topo = channel.topo;
    });
    digest_ = start.before.then(task_.hash);
    refuseZeroCopy(call_.zeroCopy, device_, turn_.channel, digest_.calls, task_.shape.rank, task_.shape.ranks);

    for (uint64_t first = 0; first < call_.steps; first += kWarp) {
      const ChannelTopology topo = memory_.topo;
      const Combine move =
          Ring::step(task_.shape, topo, {static_cast<int>(turn_.channel), 0, first + threadInWarp()}).combine;
      out_ = takeSlot(out, move.to.count > 0, true, move.bytes);
      in_ = takeSlot(in, move.from.count > 0, false, 0);
      prepare(move);
      const bool stopped = blockBarrier().waitForAny(memory_.abortCheck.hasStopped());
      if (first == 0) {
        logCall(call_.rank, turn_.channel, digest_, task_.signature, stopped, turn_.channel == 0);
        storeDigest(device_, turn_.channel, digest_);
      }
      if (stopped) return;
      const bool endsCall = first + kWarp >= call_.steps;
      if (!serve(static_cast<uint32_t>(min(call_.steps - first, uint64_t{kWarp})), endsCall)) {
        if (!endsCall) (void)blockBarrier().waitForAny(true);  // The workers wait there for the next batch.
        return;
      }
      out.creditSeen = out_.link.creditSeen;
    }
    if (threadInWarp() != 0) return;
    homes[indexOf(Direction::out)].sequence = out.sequence;
    homes[indexOf(Direction::out)].creditSeen = out.creditSeen;
    homes[indexOf(Direction::in)].sequence = in.sequence;
  }

 private:
  static constexpr bool kIsFlagged = SlotFormat<kProtocol>::kFlagged;

  /// Deals the link's next slots to the threads whose steps use it, and moves it past them.
  static BRAID_DEVICE LinkEnd takeSlot(Link& link, bool isUsed, bool sends, uint32_t bytes) {
    const unsigned users = __ballot_sync(kFullMask, isUsed);
    LinkEnd end{.link = link, .sends = sends, .bytes = bytes};
    end.link.sequence += __popc(users & threadsBefore());
    if (!isUsed) end.link.peer = -1;
    link.sequence += __popc(users);
    return end;
  }

  BRAID_DEVICE void prepare(const Combine& move) {
    memory_.steps[threadInWarp()] = {in_.slot(kProtocol),
                                     out_.slot(kProtocol),
                                     move.input != kNowhere ? task_.input + move.input : nullptr,
                                     move.output != kNowhere ? task_.output + move.output : nullptr,
                                     static_cast<int>(move.bytes),
                                     move.finishes};
    if (threadInWarp() < kRingWarps) memory_.passed[threadInWarp()] = 0;
    hasRoom_ = !out_.needsRoom();
    hasHeader_ = !in_.exists();
    memory_.opened = leadingThreads(mayRun());
  }

  [[nodiscard]] BRAID_DEVICE bool mayRun() const { return hasRoom_ && (kIsFlagged || hasHeader_); }

  /// Polls until all the batch's `steps` have run and been signalled. Returns false if the rank stops first.
  BRAID_DEVICE bool serve(uint32_t steps, bool endsCall) {
    const auto step = static_cast<uint32_t>(threadInWarp());
    const uint64_t expected = headerWord(in_.link.sequence, digest_.digest);
    const Signal filled = out_.signal(digest_, kProtocol);
    uint32_t posted = 0;
    uint32_t freed = 0;

    for (ControlPollInterval interval; freed < steps;) {
      // A step uses at most one slot, so only the next `slots` steps are worth polling for their headers.
      const bool isNear = step < freed + in_.link.slots;
      // In host memory each read crosses PCIe. So with room for all steps the credit is read only until the first has
      // run, which spares the next call from waiting for it. All threads must decide alike, or noteCredit() would take
      // the credit for one from the future.
      uint64_t credit = out_.link.creditSeen;
      if (!call_.crossesPcie || posted == 0 || __any_sync(kFullMask, !hasRoom_))
        credit = loadRelaxed(*out_.link.credit);
      uint64_t header = 0;
      if (!hasHeader_ && isNear)
        header = kIsFlagged ? loadRelaxed(*in_.link.header()) : loadAcquire(*in_.link.header());
      if constexpr (kDelaysLinks) {
        credit = delayedCredit(device_, out_.link, credit);
        header = delayedHeader(device_, in_.link, header);
      }

      const uint32_t passed = passedByAll();
      if (step >= posted && step < passed) filled.postHeader(kProtocol);
      posted = passed;

      hasHeader_ |= header == expected;
      out_.link.noteCredit(credit);
      if (!hasRoom_ && out_.link.hasRoom()) {
        if (isRare(out_.link.isDueForCleaning())) {
          out_.link.cleanIfDue();
          fenceBlock();
        }
        hasRoom_ = true;
      }
      __syncwarp();
      const uint32_t opened = leadingThreads(mayRun());
      if constexpr (!kIsFlagged) fenceBlock();
      if (step == 0) storeInBlock(memory_.opened, opened);
      if (endsCall && __all_sync(kFullMask, hasRoom_ && hasHeader_)) turn_.launchNext();
      const uint32_t checked = min(passed, leadingThreads(hasHeader_));
      if constexpr (kDelaysLinks) {
        if (step >= freed && step < checked && in_.exists()) stamp(in_.link.credit, in_.link.sequence + 1);
        __syncwarp();
      }
      // Credits are counts, so the last one stands for those before it.
      if (checked > freed && step + 1 == checked)
        storeRelaxed(*in_.link.credit, in_.link.sequence + (in_.exists() ? 1 : 0));
      if (std::exchange(freed, checked) != checked) interval = {};

      const bool checksHost = __any_sync(kFullMask, interval.isDue());
      // The thread of the step that the workers wait at times its wait for a credit, and stops the clock when it comes.
      if (hasRoom_ ? out_.blockedSince != 0 : step == passed) out_.timeCreditWait(device_, checksHost);
      if (isRare(checksHost) && !keepsWaiting(step == freed && step < steps, step == passed)) return false;
    }
    out_.countBytes(device_);
    return true;
  }

  /// The abort check. Two threads look for faults: that of the oldest step not yet freed, if it lacks its header, and
  /// that of the step which the workers have reached, if it lacks room.
  BRAID_DEVICE bool keepsWaiting(bool awaitsHeader, bool awaitsRoom) {
    const auto hasFaulted = [&](LinkEnd end) { return end.poll<false>(call_.rank, digest_, true) == Poll::faulted; };
    const bool stops = (awaitsHeader && !hasHeader_ && hasFaulted(in_)) ||
                       (awaitsRoom && !hasRoom_ && hasFaulted(out_)) || (threadInWarp() == 0 && mustStop(call_.rank));
    if (stops) memory_.abortCheck.stop();
    return !__any_sync(kFullMask, stops);
  }

  [[nodiscard]] BRAID_DEVICE uint32_t passedByAll() const {
    const int workers = static_cast<int>(blockDim.x / kWarp) - 1;
    return leastAcquired(acquireInBlock(memory_.passed[min(threadInWarp(), workers - 1)]));
  }

  const RingArguments& call_;
  const Task& task_;
  Turn turn_;
  BlockMemory& memory_;
  DeviceState& device_;
  CallDigest digest_;
  // These four are for the thread's own step.
  LinkEnd out_;
  LinkEnd in_;
  bool hasRoom_ = false;
  bool hasHeader_ = false;
};

template <Protocol kProtocol>
class WorkerWarp {
 public:
  BRAID_DEVICE WorkerWarp(const RingArguments& call, BlockMemory& memory, int warp)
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
        // The payload must precede the header under Simple, and also if a proxy may carry the slot, as that
        // goes by the header alone. `completion.onHost` is set exactly when the rank has a proxy.
        if (!Format::kFlagged || call_.completion.onHost) fenceBlock();
        if (threadInWarp() == 0) storeInBlock(memory_.passed[warp_], step + 1);
      }
    }
  }

 private:
  using Format = SlotFormat<kProtocol>;
  static constexpr unsigned kSleepNanoseconds = 50;

  /// Returns false if the rank has stopped. The input is read before the step is opened, which hides that load.
  BRAID_DEVICE bool move(uint32_t index) {
    const StepAddresses step = memory_.steps[index];
    const auto start = static_cast<unsigned>(firstTile_ * Format::kTilePayload);
    const int bytes = bytesWithin(step.bytes, start, call_.runTiles * Format::kTilePayload);
    const bool mayOverread = step.bytes - static_cast<int>(start) - bytes >= kVectorBytes;
    Run<kRunTiles> packs{};
    if (step.input != nullptr) packs = readRun<kProtocol, kRunTiles>(step.input + start, bytes, 0, mayOverread);
    if (!awaitOpened(index)) return false;
    if (bytes == 0) return true;

    Run<kRunTiles> received{};
    if (step.in.area != nullptr && !receiveRun<kProtocol>(step.in, firstTile_, bytes, memory_.abortCheck, received))
      return false;
    if (step.input == nullptr) {
      packs = received;
    } else {
      scaleInput(packs, call_.task.reduction);
      if (step.in.area != nullptr) reduce(received, packs, bytes, step.finishes);
    }
    if (step.out.area != nullptr) sendRun<kProtocol>(step.out, firstTile_, bytes, packs);
    if (step.output != nullptr) writeRun<kProtocol>(step.output + start, bytes, 0, packs);
    return true;
  }

  BRAID_DEVICE bool awaitOpened(uint32_t step) {
    if (opened_ > step) return true;
    while ((opened_ = acquireInBlock(memory_.opened)) <= step && !memory_.abortCheck.hasStopped()) {
      __nanosleep(kSleepNanoseconds);  // This leaves the warp scheduler to the control warp.
    }
    opened_ = leastAcquired(opened_);
    return opened_ > step;
  }

  BRAID_DEVICE void reduce(const Run<kRunTiles>& received, Run<kRunTiles>& own, int bytes, bool finishes) const {
    const Reduction& how = call_.task.reduction;
    if (isLikely(isFloatSum(how))) {
      Operands<2, kRunTiles> pairs;
#pragma unroll
      for (int tile = 0; tile < kRunTiles; ++tile) pairs[tile] = {received[tile], own[tile]};
      // A ring scales a float average's inputs, so its sums are never divided.
      own = sumFloats<kProtocol>(pairs, 2, how, {}, bytes);
      return;
    }
#pragma unroll
    for (int tile = 0; tile < kRunTiles; ++tile) {
      if (tile * Format::kTilePayload >= bytes) break;
      own[tile] = reducePair<Format::kPackBytes>(received[tile], own[tile], finishes, how);
    }
  }

  const RingArguments& call_;
  BlockMemory& memory_;
  int warp_;
  int firstTile_;
  uint32_t opened_ = 0;  ///< The last reading of BlockMemory::opened.
};

template <Protocol kProtocol>
BRAID_DEVICE void runChannel(const RingArguments& call, Turn turn) {
  auto& memory = sharedMemory<BlockMemory>();
  const int worker = warpIndex() - 1;
  worker < 0 ? ControlWarp<kProtocol>(call, turn, memory).run() : WorkerWarp<kProtocol>(call, memory, worker).run();
}

template <Protocol kProtocol, bool kIsAdmitted>
BRAID_DEVICE void run(const RingArguments& call) {
  arrive(call.admission, call.task.shape.rank, arrivalOf(call.zeroCopy));
  if (!ranZeroCopy(call.rank, call.zeroCopy)) {
    runChannels<kIsAdmitted>(call.admission, call.rank, {call.task.shape.rank, call.task.shape.ranks, call.zeroCopy},
                             [&](Turn turn) { runChannel<kProtocol>(call, turn); });
  }
  countCompletionAfter(blockBarrier(), call.rank, call.completion);
}

constexpr int kThreads = (kRingWarps + 1) * kWarp;

}  // namespace ring

BRAID_KERNEL(Ring_LL, ring::kThreads) { ring::run<Protocol::ll, false>(arguments); }
BRAID_KERNEL(Ring_LL128, ring::kThreads) { ring::run<Protocol::ll128, false>(arguments); }
BRAID_KERNEL(Ring_Simple, ring::kThreads) { ring::run<Protocol::simple, false>(arguments); }
BRAID_KERNEL(RingAdmitted_LL, ring::kThreads) { ring::run<Protocol::ll, true>(arguments); }
BRAID_KERNEL(RingAdmitted_LL128, ring::kThreads) { ring::run<Protocol::ll128, true>(arguments); }
BRAID_KERNEL(RingAdmitted_Simple, ring::kThreads) { ring::run<Protocol::simple, true>(arguments); }

}  // namespace braid::gpu
