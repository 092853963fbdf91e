// The Sum kernel runs the commonest direct call, an all-reduce of float sums on up to 8 ranks, and the Norm kernel adds
// the residual and an RMSNorm to it. Such a call is bound by one warp's serial instructions, at about 1.6 ns
// each. So where the Direct kernel gives each peer its own warps, which meet in shared memory, here a
// thread keeps one pack of every rank in registers. Both run the same resolved round (SlotRound) over the same slots.
//
// A block runs one channel. Warp 0 is the control warp, with a thread for each link (ControlThread). Worker w has tile
// w of each of a round's pieces:
//
//              piece of rank 0       piece of rank 1
//   TwoShot    | w 0 | w 1 | w 2 |   | w 0 | w 1 | w 2 |    sends each to its owner, sums the own, and gathers the sums
//   OneShot    | w 0 | w 1 | w 2 |                          sends the one piece to all, and sums it
//
// All warps meet at two barriers in a round:
//
//   1. The slots are free. The control warp votes true if the rank has stopped.
//   2. The slots have been read, and their headers checked. Any warp that has stopped votes true.
//
// In the Norm kernel a round is whole rows (plan/norm_plan.hpp), which the workers normalise after the second barrier.
// The NormRows kernel only normalises, after another kernel's all-reduce.
#include "executor/cuda/device/link_end.cuh"
#include "executor/cuda/device/norm_rows.cuh"
#include "executor/cuda/device/reduce.cuh"
#include "executor/cuda/device/slot_run.cuh"

namespace braid::gpu {
namespace sum {

struct BlockMemory {
  std::array<std::array<std::array<Slot, kMaxDirectGpuRanks>, 2>, 2> slots;  ///< By shot, direction and peer.
  AbortCheck abortCheck;
};

BRAID_DEVICE uint64_t roundIndex(uint32_t round) { return uint64_t{round} * gridDim.x + blockIdx.x; }

/// The Sum kernel takes only calls of one round.
BRAID_DEVICE uint32_t roundsOf(const SumArguments& /*call*/) { return 1; }
BRAID_DEVICE uint32_t roundsOf(const NormArguments& call) { return call.rounds; }

template <Protocol kProtocol, int kShots, class Arguments>
BRAID_DEVICE void control(const Arguments& call, BlockMemory& memory) {
  DeviceState& device = *call.rank.device;
  AbortCheck& abortCheck = memory.abortCheck;
  const uint32_t channel = blockIdx.x;
  const bool sends = ControlThread::sends();
  const int peer = ControlThread::port();
  std::array<Link*, kShots> homes;
  std::array<LinkEnd, kShots> ends;
  const auto forEachShot = [&](auto visit) {
#pragma unroll
    for (int shot = 0; shot < kShots; ++shot) visit(shot, ends[shot]);
  };
  forEachShot([&](int shot, LinkEnd&) { homes[shot] = ControlThread::linkIn(call, channel, shot); });
  const CallStart start = beginCall(call.rank, channel, abortCheck, [&] {
    forEachShot([&](int shot, LinkEnd& end) { end = LinkEnd::of(homes[shot], sends); });
  });

  for (uint32_t round = 0; round < roundsOf(call); ++round) {
    bool isReady = !start.hasFailed;
    forEachShot([&](int shot, const LinkEnd& end) {
      memory.slots[shot][sends ? 0 : 1][peer] = {end.link.area(kProtocol), end.link.sequence};
      isReady &= !end.needsRoom();
    });
    bool stops = false;
    if (isRare(!__all_sync(kFullMask, isReady))) {
      // The log must name the call before it waits, so that a stall can be explained.
      const CallDigest digest = start.before.then(call.hash);
      logCall(call.rank, channel, digest, call.signature, start.hasFailed, channel == 0 && round == 0);
      if (!start.hasFailed) refuseZeroCopy(call.zeroCopy, device, channel, digest.calls, call.round.own, call.ranks);
      __syncwarp();
      if (sends && !start.hasFailed) forEachShot([&](int, LinkEnd& end) { end.await<kProtocol>(abortCheck, digest); });
      __syncwarp();
      stops = abortCheck.hasStopped();
    }
    if (blockBarrier().waitForAny(stops)) return;

    const CallDigest digest = start.before.then(call.hash);
    forEachShot([&](int shot, LinkEnd& end) {
      // As in the Direct kernel, a header goes ahead of its payload once nothing can keep the workers from sending.
      if (sends && (shot == 0 || !abortCheck.hasStopped())) end.signal(digest, kProtocol).post();
      // A sender reads its credit now, which spares the next round from waiting for it. The bookkeeping hides that
      // load.
      const uint64_t seen = end.exists() ? loadRelaxed(sends ? *end.link.credit : *end.link.header()) : 0;
      if (shot == 0 && round == 0) {
        refuseZeroCopy(call.zeroCopy, device, channel, digest.calls, call.round.own, call.ranks);
        logCall(call.rank, channel, digest, call.signature, false, channel == 0);
        storeDigest(device, channel, digest);
      }
      end.bytes = call.round.bytesTo(peer, shot, call.round.bytesLeftAt(roundIndex(round)));
      end.countBytes(device);
      if (sends) end.link.noteCredit(seen);
      end.advance();
      if (!sends && seen != headerWord(end.link.sequence, digest.digest)) end.await<kProtocol>(abortCheck, digest);
      __syncwarp();
      // Once every peer's header has come, all their blocks are running, and the next kernel cannot crowd them out.
      if (shot == 0 && round + 1 == roundsOf(call)) pdlLaunchNext();
    });
    if (isRare(blockBarrier().waitForAny(abortCheck.hasStopped()))) return reportLostPeer(abortCheck, digest.calls);
    forEachShot([&](int, LinkEnd& end) {
      if (!sends) end.signal(digest, kProtocol).post();
      ++end.link.sequence;
    });
  }
}

/// A worker warp's part in one round, on at most `kRanks` ranks.
template <Protocol kProtocol, int kRanks, int kShots>
class Worker {
 public:
  using Format = SlotFormat<kProtocol>;
  static constexpr int kPieces = kShots == 1 ? 1 : kRanks;
  using Packs = PackPlaces<Format::kPackBytes, kPieces>;

  BRAID_DEVICE Worker(const SumArguments& call, BlockMemory& memory, int tile, uint32_t round)
      : call_(call),
        round_(call.round),
        memory_(memory),
        tile_(tile),
        at_(round_.offsetOf(roundIndex(round))),
        left_(min(round_.bytesLeftAt(roundIndex(round)), static_cast<int>(round_.roundBytes))) {}

  [[nodiscard]] BRAID_DEVICE uint64_t start() const { return at_; }
  [[nodiscard]] BRAID_DEVICE int bytes() const { return left_; }

  [[nodiscard]] BRAID_DEVICE Packs places() const {
    Packs packs;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) packs.offsets[piece] = placeIn(piece);
    return packs;
  }

  /// Leaves the sums of all pieces in `packs`. `whileWaiting` runs before the last wait for the peers. Returns false if
  /// the rank has stopped before the round. `arrived` is cleared if it stops later.
  template <class WhileWaiting>
  BRAID_DEVICE bool exchange(bool isFirst, Run<kPieces>& packs, bool& arrived, WhileWaiting whileWaiting) const {
    const std::byte* input = call_.input + at_;
    const int own = kShots == 1 ? 0 : static_cast<int>(round_.own);
    const Packs all = places();
    if (isFirst) pdlWaitAfterComputing(input, max(all.offsets.back(), 0));
    packs = all.template load<true>(input);
    const Pack mine =
        kShots == 1 ? packs[0] : PackPlaces<Format::kPackBytes, 1>{placeIn(own)}.template load<true>(input)[0];
    if (blockBarrier().waitForAny(false)) return false;

    forEachRank([&](int peer) { send(0, peer, kShots == 1 ? 0 : peer, packs[kShots == 1 ? 0 : peer]); });
    if constexpr (kShots == 1) whileWaiting();
    Operands<kRanks, 1> terms;
    arrived = receive(0, [&](int) { return own; }, terms);
#pragma unroll
    for (uint32_t rank = 0; rank < kRanks; ++rank)
      terms[0][rank] =
          select(isPeer(rank), terms[0][rank], select(rank == round_.own, mine, negativeZeros(call_.reduction)));
    const Pack total = sumFloats<kProtocol>(terms, kRanks, call_.reduction)[0];
    packs[0] = total;
    if constexpr (kShots == 2) {
      if (arrived) forEachRank([&](int peer) { send(1, peer, own, total); });
      whileWaiting();
      arrived = arrived && receive(1, [](int peer) { return peer; }, terms);
#pragma unroll
      for (uint32_t rank = 0; rank < kRanks; ++rank) packs[rank] = select(rank == round_.own, total, terms[0][rank]);
    }
    return true;
  }

 private:
  [[nodiscard]] BRAID_DEVICE bool isPeer(uint32_t rank) const { return (round_.shots[0].links >> rank & 1) != 0; }
  [[nodiscard]] BRAID_DEVICE int bytesOf(int piece) const { return round_.chunkBytesOf(piece, left_); }

  /// The offset of the thread's pack of a piece in the round, or -1 if it has none.
  [[nodiscard]] BRAID_DEVICE int placeIn(int piece) const {
    const int inPiece = tile_ * Format::kTilePayload + Format::packIndex() * Format::kPackBytes;
    return !Format::holdsFlag() && inPiece < bytesOf(piece) ? piece * static_cast<int>(round_.ownerStride) + inPiece
                                                            : -1;
  }

  template <class Visit>
  BRAID_DEVICE void forEachRank(Visit visit) const {
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) visit(rank);
  }

  BRAID_DEVICE void send(int shot, int peer, int piece, Pack pack) const {
    const int bytes = isPeer(peer) ? bytesOf(piece) - tile_ * Format::kTilePayload : 0;
    sendRun<kProtocol>(memory_.slots[shot][0][peer], tile_, bytes, Run<1>{pack});
  }

  /// `pieceOf(peer)` is the piece that the peer sends.
  template <class PieceOf>
  BRAID_DEVICE bool receive(int shot, PieceOf pieceOf, Operands<kRanks, 1>& packs) const {
    const auto slotOf = [&](int peer) { return memory_.slots[shot][1][peer]; };
    const auto isWanted = [&](int peer) { return isPeer(peer) && Format::hasVector(tile_, bytesOf(pieceOf(peer))); };
    return receiveRuns<kProtocol>(slotOf, isWanted, tile_, Format::kTilePayload, memory_.abortCheck, packs,
                                  FlagWait::kSourcesAreRanks);
  }

  const SumArguments& call_;
  const SlotRound& round_;
  BlockMemory& memory_;
  int tile_;
  uint64_t at_;  ///< The round's offset in the buffers.
  int left_;     ///< Its size. It is negative past the call's end.
};

template <Protocol kProtocol, int kRanks, int kShots, class Arguments>
BRAID_DEVICE void work(const Arguments& call, BlockMemory& memory, int warp) {
  using RoundWorker = Worker<kProtocol, kRanks, kShots>;
#pragma unroll 1
  for (uint32_t round = 0; round < roundsOf(call); ++round) {
    // uniform() hides from the compiler that the index never changes. It would otherwise hoist all that follows from it
    // out of the loop, and then spill it.
    const RoundWorker worker(call, memory, uniform(warp), round);
    Run<RoundWorker::kPieces> packs;
    bool arrived = true;
    if constexpr (std::is_same_v<Arguments, NormArguments>) {
      RowNormaliser rows(call.rows, worker.places(), worker.start(), worker.bytes());
      if (!worker.exchange(round == 0, packs, arrived, [&] { rows.loadOperands(); })) return;
      rows.addAndSquare(packs);
      if (blockBarrier().waitForAny(!arrived)) return;
      rows.finish(call.output, {warp, static_cast<int>(blockDim.x / kWarp) - 1});
    } else {
      if (!worker.exchange(round == 0, packs, arrived, [] {})) return;
      if (arrived) worker.places().store(call.output + worker.start(), packs);
      __syncwarp();
      if (blockBarrier().waitForAny(!arrived)) return;
    }
  }
}

template <Protocol kProtocol, int kShots, class Arguments>
BRAID_DEVICE void runShots(const Arguments& call) {
  auto& memory = sharedMemory<BlockMemory>();
  const int warp = warpIndex() - 1;
  if (warp < 0) return control<kProtocol, kShots>(call, memory);
  call.ranks <= 4 ? work<kProtocol, 4, kShots>(call, memory, warp)
                  : work<kProtocol, kMaxSumRanks, kShots>(call, memory, warp);
}

template <Protocol kProtocol, class Arguments>
BRAID_DEVICE void run(const Arguments& call) {
  arrive(call.admission, call.round.own, kWholeArrival);
  call.round.hasSecondShot ? runShots<kProtocol, 2>(call) : runShots<kProtocol, 1>(call);
  countCompletionAfter(turnBarrier(), call.rank, call.completion);
}

/// A block takes `call.bytesEach` at a time, and its threads take those vectors in turn.
BRAID_DEVICE void normaliseOutput(const NormRowsArguments& call) {
  for (uint64_t at = uint64_t{call.bytesEach} * blockIdx.x; at < call.bytes;
       at += uint64_t{call.bytesEach} * gridDim.x) {
    const auto bytes = static_cast<int>(bytesBefore(call.bytes, at, call.bytesEach));
    constexpr size_t kPacks = kNormRowsBytes / kNormVectorBytes / kNormRowsThreads;
    PackPlaces<kNormVectorBytes, kPacks> places;
#pragma unroll
    for (size_t i = 0; i < places.offsets.size(); ++i) {
      const auto offset = static_cast<int>((i * kNormRowsThreads + threadIdx.x) * kNormVectorBytes);
      places.offsets[i] = offset < bytes ? offset : -1;
    }
    RowNormaliser<kNormVectorBytes, kPacks, true> rows(call.rows, places, at, bytes);
    const auto sums = places.load<true>(call.output + at);
    rows.loadOperands();
    rows.addAndSquare(sums);
    __syncthreads();
    rows.finish(call.output, {warpIndex(), kNormRowsThreads / kWarp});
  }
}

constexpr int kThreads = (kSumWarps + 1) * kWarp;

}  // namespace sum

BRAID_KERNEL(Sum_LL, sum::kThreads) { sum::run<Protocol::ll>(arguments); }
BRAID_KERNEL(Sum_LL128, sum::kThreads) { sum::run<Protocol::ll128>(arguments); }
BRAID_KERNEL(Norm_LL, sum::kThreads) { sum::run<Protocol::ll>(arguments); }
BRAID_KERNEL(Norm_LL128, sum::kThreads) { sum::run<Protocol::ll128>(arguments); }

/// It is launched without programmatic dependent launch, so the all-reduce has ended and nothing changes `failed`.
BRAID_KERNEL(NormRows, kNormRowsThreads) {
  // The sums of a failed all-reduce must not reach the residual.
  if (arguments.rank.device->failed == 0) sum::normaliseOutput(arguments);
  countCompletionAfter(blockBarrier(), arguments.rank, arguments.completion);
}

}  // namespace braid::gpu
