// The Direct kernels run a direct algorithm, in which every rank talks to every other, under LL or LL128. Up to a few
// MiB a call's time goes to instructions more than to bytes, so they compute no steps: the host has resolved the
// algorithm's round (SlotRound, in algorithm/resolve.hpp). The terms, which the glossary in docs/architecture.md has
// too:
//
//   slot     an entry of the FIFO from one rank to another; its header carries a digest of the sender's calls, which
//            the receiver compares with its own to catch mismatched calls, and a credit hands it back (link_end.cuh)
//   piece    what one rank sends to one peer in a round; it fits one slot
//   shot     one exchange of pieces with all peers; OneShot has one in each round, and TwoShot two
//   tile     what a warp moves with one 16-byte access a thread; a thread's share of it is a pack (slot_format.cuh)
//   run      the consecutive tiles of a piece that one warp moves, at most kRunTiles
//
// A thread block runs one channel. Warp 0 is the control warp, with a thread for each link (ControlThread): it waits
// for credits, posts and checks headers, and returns credits. The worker warps form a row for the rank's own piece and
// one for each peer that it talks to, and a row has a warp for each run. With three ranks and two runs to a piece:
//
//                tiles 0-3   tiles 4-7
//   own piece    warp 1      warp 2       input --------------------------------> shared memory -+
//   next rank    warp 3      warp 4       input -> its slot;  its slot to us ---> shared memory -+-> reduce -> output
//   the other    warp 5      warp 6       input -> its slot;  its slot to us ---> shared memory -+
//
// All workers share the reduction, tile by tile. A second shot sends its result on in the same way. A round with no
// reduction writes what arrives straight to the output.
//
// All warps meet at these barriers in a round, the last two once for each shot:
//
//   1. The slots are free. The block goes on only if the control warp votes true.
//   2. The payload is sent. Only a communicator with network links has this one.
//   3. The peers' pieces have arrived. The block stops if any warp votes true.
//
// A rank stops when it is aborted, has failed or has lost a peer.
//
// Before a second shot the workers also meet without the control warp, once they have stored the reduction.
#include "executor/cuda/device/link_end.cuh"
#include "executor/cuda/device/reduce.cuh"
#include "executor/cuda/device/slot_run.cuh"
#include "executor/cuda/device/user_run.cuh"

namespace braid::gpu {
namespace direct {

struct BlockMemory {
  std::array<std::array<std::array<Slot, kMaxDirectGpuRanks>, 2>, 2> slots;  ///< By shot, direction and peer.
  AbortCheck abortCheck;
};

/// The blocks of a lone call, which has the launch to itself.
struct WholeGrid : Turn {
  static constexpr bool kIsPlain = false;

  [[nodiscard]] BRAID_DEVICE uint32_t block() const { return channel; }
  static BRAID_DEVICE uint32_t blocks() { return gridDim.x; }
  static BRAID_DEVICE int warps() { return static_cast<int>(blockDim.x / kWarp); }
  static BRAID_DEVICE CallDigest digestOfCall(const CallDigest& before, const DirectArguments& call) {
    return before.then(call.hash);
  }
  static BRAID_DEVICE CallDigest digestOfLaunch(const CallDigest& ofCall) { return ofCall; }
};

/// A lone call is plain if it has one shot and its ZeroCopyMode is none. Most small calls are, and they get a kernel
/// without the code for the other cases, which slows them even where it is skipped.
struct PlainGrid : WholeGrid {
  static constexpr bool kIsPlain = true;
};

/// The blocks of one of a group's calls. Every block counts all of the launch's calls in its digest.
struct PartOfGrid : Turn {
  static constexpr bool kIsPlain = false;

  const DirectGroupArguments& group;
  DirectGroupArguments::Part part = group.parts[channel];

  [[nodiscard]] BRAID_DEVICE uint32_t block() const { return part.block; }
  [[nodiscard]] BRAID_DEVICE uint32_t blocks() const { return part.blocks; }
  [[nodiscard]] BRAID_DEVICE int warps() const { return part.warps; }
  [[nodiscard]] BRAID_DEVICE CallDigest digestOfCall(const CallDigest& before, const DirectArguments& /*call*/) const {
    return withCalls(before, 0, part.call + 1);
  }
  [[nodiscard]] BRAID_DEVICE CallDigest digestOfLaunch(const CallDigest& ofCall) const {
    return withCalls(ofCall, part.call + 1, group.count);
  }

  [[nodiscard]] BRAID_DEVICE CallDigest withCalls(CallDigest digest, int first, int end) const {
#pragma unroll 1
    for (int call = first; call < end; ++call) digest = digest.then(group.hashes[call]);
    return digest;
  }
};

template <class Grid>
BRAID_DEVICE Barrier barrierOf(const Grid& grid) {
  return {0, grid.warps() * kWarp};
}

template <class Grid>
BRAID_DEVICE bool hasSecondShot(const SlotRound& round) {
  return !Grid::kIsPlain && round.hasSecondShot;
}

/// The index that SlotRound::offsetOf() takes.
template <class Grid>
BRAID_DEVICE uint64_t roundIndex(const Grid& grid, uint32_t round) {
  return uint64_t{round} * grid.blocks() + grid.block();
}

template <Protocol kProtocol, bool kHasRounds, class Grid>
class ControlWarp {
 public:
  BRAID_DEVICE ControlWarp(const DirectArguments& call, Grid grid, BlockMemory& memory)
      : call_(call), grid_(grid), memory_(memory) {}

  BRAID_DEVICE void run() {
    const std::array homes{ControlThread::linkIn(call_, grid_.channel, 0),
                           Grid::kIsPlain ? nullptr : ControlThread::linkIn(call_, grid_.channel, 1)};
    std::array<LinkEnd, 2> ends;
    const auto loadLinks = [&] { ends = {LinkEnd::of(homes[0], sends()), LinkEnd::of(homes[1], sends())}; };
    const auto [before, hasFailed] = beginCall(call_.rank, grid_.channel, memory_.abortCheck, loadLinks);
    digest_ = grid_.digestOfCall(before, call_);
    if constexpr (!Grid::kIsPlain)
      refuseZeroCopy(call_.zeroCopy, *call_.rank.device, grid_.channel, digest_.calls, call_.round.own, call_.ranks);

    for (uint32_t round = 0;;) {
      const bool hasRoom = awaitRoom(ends, round == 0, hasFailed);
      if (!barrierOf(grid_).waitForAny(hasRoom)) return;
      if (!shoot<0>(ends[0], round) || (hasSecondShot<Grid>(call_.round) && !shoot<1>(ends[1], round)))
        return reportLostPeer(memory_.abortCheck, digest_.calls);
      ends[0].advance();
      ends[1].advance();
      if (isLast(round++)) return;
      // Keeping the links in registers from round to round would spill them. These loads overlap the workers' own.
      loadLinks();
    }
  }

 private:
  static BRAID_DEVICE bool sends() { return ControlThread::sends(); }

  [[nodiscard]] BRAID_DEVICE bool isLast(uint32_t round) const { return !kHasRounds || round + 1 == call_.rounds; }

  /// Gives the workers the slots of both shots, and waits until all that are to be filled are free. Returns false if
  /// the rank has stopped.
  BRAID_DEVICE bool awaitRoom(std::array<LinkEnd, 2>& ends, bool isFirst, bool hasFailed) {
    bool isReady = !hasFailed;
#pragma unroll
    for (int shot = 0; shot < (Grid::kIsPlain ? 1 : 2); ++shot) {
      const Link& link = ends[shot].link;
      memory_.slots[shot][sends() ? 0 : 1][ControlThread::port()] = {link.area(kProtocol), link.sequence};
      isReady &= !ends[shot].needsRoom();
    }
    if (isLikely(__all_sync(kFullMask, isReady))) return true;

    // The log must name the call before it waits, so that a stall can be explained.
    if (isFirst) log(hasFailed);
    __syncwarp();
    if (sends() && !hasFailed) {
      for (LinkEnd& end : ends) end.await<kProtocol>(memory_.abortCheck, digest_);
    }
    __syncwarp();
    return !__any_sync(kFullMask, memory_.abortCheck.hasStopped());
  }

  BRAID_DEVICE void log(bool hasFailed) const {
    logCall(call_.rank, grid_.channel, digest_, call_.signature, hasFailed, grid_.block() == 0);
  }

  /// Posts the shot's headers, checks the peers', and returns credits once the workers have read the slots. Returns
  /// false if the rank has stopped.
  ///
  /// The slots are free, so nothing can keep the workers from sending, and a header may go ahead of its payload. A GPU
  /// polls the payload's own flags, and only a proxy takes the header to mean that the payload is there.
  template <int kShot>
  BRAID_DEVICE bool shoot(LinkEnd& end, uint32_t round) const {
    // Only a proxy needs the payload's size before the header, which is on the call's critical path.
    const auto setBytes = [&, &resolved = call_.round] {
      end.bytes = resolved.bytesTo(ControlThread::port(), kShot, resolved.bytesLeftAt(roundIndex(grid_, round)));
    };
    const Signal signal = end.signal(digest_, kProtocol);
    if (isLikely(!call_.hasNetworkLinks)) {
      if (sends()) signal.post();
    } else {
      setBytes();
      barrierOf(grid_).wait();
      if (sends()) end.signal(digest_, kProtocol).postHeader(kProtocol);
    }
    // A sender reads its credit now, which spares the next round from waiting for it. The bookkeeping hides that load.
    const uint64_t seen = end.exists() ? loadRelaxed(sends() ? *end.link.credit : *end.link.header()) : 0;
    if (kShot == 0 && round == 0) {
      log(false);
      storeDigest(*call_.rank.device, grid_.channel, grid_.digestOfLaunch(digest_));
    }
    setBytes();
    end.countBytes(*call_.rank.device);
    if (sends()) {
      end.link.noteCredit(seen);
    } else if (seen != headerWord(end.link.sequence, digest_.digest)) {
      end.await<kProtocol>(memory_.abortCheck, digest_);
    }
    __syncwarp();
    // Once every peer's header has come, all their blocks are running, and the next kernel cannot crowd them out.
    if (isLast(round) && (Grid::kIsPlain || kShot == call_.pdlShot)) grid_.launchNext();
    if (barrierOf(grid_).waitForAny(memory_.abortCheck.hasStopped())) return false;
    if (!sends()) signal.post();
    return true;
  }

  const DirectArguments& call_;
  Grid grid_;
  BlockMemory& memory_;
  CallDigest digest_;
};

// The reduction's operands lie in dynamic shared memory as plain payload, one rank's piece after another.
template <int kPackBytes>
BRAID_DEVICE Pack loadOperand(const std::byte* from) {
  if constexpr (kPackBytes == sizeof(Pack)) return *reinterpret_cast<const Pack*>(from);
  const uint2 half = *reinterpret_cast<const uint2*>(from);
  return {half.x, half.y, 0, 0};
}

template <int kPackBytes>
BRAID_DEVICE void storeOperand(std::byte* to, Pack pack) {
  if constexpr (kPackBytes == sizeof(Pack)) {
    *reinterpret_cast<Pack*>(to) = pack;
  } else {
    *reinterpret_cast<uint2*>(to) = {pack.x, pack.y};
  }
}

/// Every word of the packs after the first `count` is `filler`.
template <int kPackBytes, int kSources>
BRAID_DEVICE std::array<Pack, kSources> loadOperands(const std::byte* first, uint32_t stride, int count,
                                                     uint32_t filler) {
  std::array<Pack, kSources> packs;
#pragma unroll
  for (int i = 0; i < kSources; ++i) {
    packs[i] = i < count ? loadOperand<kPackBytes>(first + i * stride) : Pack{filler, filler, filler, filler};
  }
  return packs;
}

/// Any reduction of one pack from each operand, with the result in place of the first. It goes 8 bytes at a time, since
/// a block of 1,024 threads has too few registers for more, and it is out of line, since most calls are float sums.
template <int kPackBytes>
__device__ __noinline__ void reduceInPlace(std::byte* first, uint32_t stride, int count, Reduction how) {
  constexpr int kAtOnce = sizeof(uint2);
#pragma unroll 1
  for (int part = 0; part < kPackBytes / kAtOnce; ++part, first += kAtOnce) {
    storeOperand<kAtOnce>(first, reduceAny<kAtOnce>(count, true, how, [&](int done) {
                            return loadOperands<kAtOnce, kMostSourcesAtOnce>(first + done * stride, stride,
                                                                             count - done, 0);
                          }));
  }
}

template <Protocol kProtocol>
BRAID_DEVICE Pack reduceOperands(std::byte* first, uint32_t stride, int count, const Reduction& how) {
  constexpr int kPackBytes = SlotFormat<kProtocol>::kPackBytes;
  const auto sum = [&](auto width) {
    const uint32_t zeros = negativeZeros(how).x;
    // An average over a power of two needs no division: multiplying each term by 1 / width is exact, subnormals aside.
    const Averaging averaging{.headroom = how.divisor > 1 ? 1.0F / width() : 1};
    const Operands<width(), 1> packs{loadOperands<kPackBytes, width()>(first, stride, count, zeros)};
    return sumFloats<kProtocol>(packs, width(), how, averaging)[0];
  };
  if (isLikely(isFloatSum(how) && (how.divisor == 1 || (count & (count - 1)) == 0))) {
    if (count == 2) return sum(std::integral_constant<int, 2>{});
    if (count > 2 && count <= 4) return sum(std::integral_constant<int, 4>{});
    if (count > 4 && count <= 8) return sum(std::integral_constant<int, 8>{});
  }
  if (count > 1) reduceInPlace<kPackBytes>(first, stride, count, how);
  return loadOperand<kPackBytes>(first);
}

/// A worker warp's part in one round: one run of one rank's piece, and a share of the reduction.
template <Protocol kProtocol, int kTiles, class Grid>
class WorkerWarp {
 public:
  BRAID_DEVICE WorkerWarp(const DirectArguments& call, Grid grid, BlockMemory& memory, std::byte* operands, int warp,
                          uint32_t round)
      : call_(call),
        round_(call.round),
        grid_(grid),
        memory_(memory),
        operands_(operands),
        warp_(warp),
        at_(round_.offsetOf(roundIndex(grid, round))),
        left_(round_.bytesLeftAt(roundIndex(grid, round))) {
    const uint32_t row = warp * call.inverseRuns >> DirectArguments::kInverseBits;  // This is warp / call.runs.
    firstTile_ = static_cast<int>(warp - row * call.runs) * runTiles();
    peer_ = round_.own + row * call.peerStep;  // The step is 1, unless the rank has a single peer.
    if (peer_ >= call.ranks) peer_ -= call.ranks;
  }

  /// Returns false if the rank has stopped.
  BRAID_DEVICE bool run(bool isFirst) {
    const std::byte* input = runIn(call_.input, round_.input);
    const int sent = inRun(round_.bytesTo(peer_, 0, left_));
    if (isFirst) pdlWaitAfterComputing(input, sent);

    // An unaligned run is read in whole vectors, which is safe only if the buffer goes on for one more after it.
    const bool mayOverread = left_ - static_cast<int>(peer_ * round_.ownerStride) - runStart() - sent >= kVectorBytes;
    Run<kTiles> packs = readRun<kProtocol, kTiles>(input, sent, 0, mayOverread);

    const int received = inRun(round_.bytesFrom(peer_, 0, left_));
    if (!barrierOf(grid_).waitForAny(false)) return false;
    const bool arrived = shoot(0, sent, received, packs);
    if (round_.sources == 0) return deliver(arrived, received, packs);

    std::byte* operand = operands_ + peer_ * call_.operandStride;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (Format::hasPack(tile, received))
        storeOperand<kPackBytes>(Format::packAt(operand + runStart(), tile), packs[tile]);
    }
    if (barrierOf(grid_).waitForAny(!arrived)) return false;

    reduce();
    // This makes the compiler work out the run's addresses anew. It would otherwise spill them around the reduction.
    forgetDerived(firstTile_, peer_);
    return !hasSecondShot<Grid>(round_) || shootAgain();
  }

 private:
  using Format = SlotFormat<kProtocol>;
  static constexpr int kPackBytes = Format::kPackBytes;

  /// Sends `packs` to the peer, and replaces them with the peer's. The row of the rank's own piece keeps them.
  BRAID_DEVICE bool shoot(int shot, int sent, int received, Run<kTiles>& packs) const {
    const bool isOwn = peer_ == round_.own;
    const Slot out = memory_.slots[shot][0][peer_];
    const Slot in = memory_.slots[shot][1][peer_];
    sendRun<kProtocol>(out, firstTile_, isOwn ? 0 : sent, packs);
    if (isRare(call_.hasNetworkLinks)) barrierOf(grid_).wait();
    return isOwn || received == 0 ||
           receiveRun<kProtocol>(in, firstTile_, received, memory_.abortCheck, packs, static_cast<int>(peer_));
  }

  BRAID_DEVICE bool shootAgain() const {
    const int sent = inRun(round_.bytesTo(peer_, 1, left_));
    const int received = inRun(round_.bytesFrom(peer_, 1, left_));
    Barrier{1, (grid_.warps() - 1) * kWarp}.wait();  // All workers have stored their share of the reduction.
    Run<kTiles> packs{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (Format::hasPack(tile, sent))
        packs[tile] = loadOperand<kPackBytes>(Format::packAt(operands_ + runStart(), tile));
    }
    const bool arrived = shoot(1, sent, received, packs);
    return deliver(arrived, received, packs);
  }

  BRAID_DEVICE bool deliver(bool arrived, int bytes, const Run<kTiles>& packs) const {
    if (arrived && bytes > 0) writeRun<kProtocol>(runIn(call_.output, round_.output), bytes, 0, packs);
    return !barrierOf(grid_).waitForAny(!arrived);
  }

  /// The result goes to the output or, if there is a second shot, in place of the first operand.
  BRAID_DEVICE void reduce() const {
    const int bytes = round_.chunkBytesOf(round_.own, left_);
#pragma unroll 1
    for (int tile = warp_; tile * Format::kTilePayload < bytes; tile += grid_.warps() - 1) {
      std::byte* front = Format::packAt(operands_, tile);
      Run<1> result{};
      if (Format::hasPack(tile, bytes)) {
        result[0] = reduceOperands<kProtocol>(front + round_.firstSource * call_.operandStride, call_.operandStride,
                                              round_.sources, call_.reduction);
        if (hasSecondShot<Grid>(round_)) storeOperand<kPackBytes>(front, result[0]);
      }
      if (!hasSecondShot<Grid>(round_))
        writeRun<kProtocol>(call_.output + round_.output.offset + at_, bytes, tile, result);
      if constexpr (kTiles == 1) break;
    }
  }

  [[nodiscard]] BRAID_DEVICE int runTiles() const { return kTiles == 1 ? 1 : call_.runTiles; }
  [[nodiscard]] BRAID_DEVICE int runStart() const { return firstTile_ * Format::kTilePayload; }
  /// The run's address in the input or the output.
  template <class Byte>
  [[nodiscard]] BRAID_DEVICE Byte* runIn(Byte* start, const SlotRound::Buffer& buffer) const {
    return start + buffer.offset + peer_ * buffer.stride + at_ + static_cast<unsigned>(runStart());
  }
  /// How much of a piece of this size lies in the run.
  [[nodiscard]] BRAID_DEVICE int inRun(int pieceBytes) const {
    return bytesWithin(pieceBytes, runStart(), runTiles() * Format::kTilePayload);
  }

  const DirectArguments& call_;
  const SlotRound& round_;
  Grid grid_;
  BlockMemory& memory_;
  std::byte* operands_;
  int warp_;
  uint64_t at_;  ///< The round's offset in both buffers.
  int left_;
  int firstTile_;
  uint32_t peer_;
};

/// With runs of one tile, the call must have a single round.
template <Protocol kProtocol, int kTiles, class Grid>
BRAID_DEVICE void runRounds(const DirectArguments& call, Grid grid) {
  constexpr bool kHasRounds = kTiles > 1;
  auto& memory = sharedMemory<BlockMemory>();
  int warp = warpIndex() - 1;
  if (warp < 0) return ControlWarp<kProtocol, kHasRounds, Grid>(call, grid, memory).run();
  for (uint32_t round = 0;; ++round) {
    const bool isLast = !kHasRounds || round + 1 == call.rounds;
    WorkerWarp<kProtocol, kTiles, Grid> worker(call, grid, memory, dynamicSharedMemory(), warp, round);
    if (!worker.run(round == 0) || isLast) break;
    // This hides from the compiler that `warp` never changes. It would otherwise hoist all that follows from it out of
    // the loop, and then spill it.
    warp = __shfl_sync(kFullMask, warp, 0);
  }
}

BRAID_DEVICE Applicant applicantOf(const DirectArguments& call) {
  return {static_cast<int>(call.round.own), static_cast<int>(call.ranks), call.zeroCopy};
}

template <Protocol kProtocol, int kTiles, bool kIsAdmitted, class Grid = WholeGrid>
BRAID_DEVICE void runLoneCall(const DirectArguments& call) {
  const ZeroCopyMode zeroCopy = Grid::kIsPlain ? ZeroCopyMode::none : call.zeroCopy;
  arrive(call.admission, call.round.own, arrivalOf(zeroCopy));
  // If all ranks' buffers were registered, the ZeroCopy kernel before this one has run the call already.
  if (!ranZeroCopy(call.rank, zeroCopy)) {
    runChannels<kIsAdmitted>(call.admission, call.rank, applicantOf(call),
                             [&](Turn turn) { runRounds<kProtocol, kTiles>(call, Grid{turn}); });
  }
  countCompletionAfter(blockBarrier(), call.rank, call.completion);
}

/// Runs a group's calls side by side, each on its own channels just as a lone call would run.
template <Protocol kProtocol, bool kIsAdmitted>
BRAID_DEVICE void runGroup(const DirectGroupArguments& group) {
  const DirectArguments& first = group.calls[0];
  const bool hasPart = group.parts[blockIdx.x].blocks > 0;
  arrive(first.admission, first.round.own, hasPart ? kWholeArrival : 0);
  if (hasPart) {
    runChannels<kIsAdmitted>(first.admission, first.rank, applicantOf(first), [&](Turn turn) {
      const PartOfGrid grid{turn, group};
      if (warpIndex() < grid.warps()) runRounds<kProtocol, kRunTiles>(group.calls[grid.part.call], grid);
    });
  } else if (warpIndex() == 0) {
    // No call uses this block's channel, but its digest must still count them all.
    const CallStart start = beginCall(first.rank, blockIdx.x, sharedMemory<BlockMemory>().abortCheck, [] {});
    __syncwarp();
    storeDigest(*first.rank.device, blockIdx.x, PartOfGrid{Turn::own(), group}.withCalls(start.before, 0, group.count));
  }
  // The warps that a call does not use wait here too, so this cannot be the barrier that the others use for it.
  countCompletionAfter(turnBarrier(), first.rank, first.completion);
}

constexpr int kThreads = (kDirectWarps + 1) * kWarp;

}  // namespace direct

BRAID_KERNEL(DirectTiny_LL, direct::kThreads) {
  direct::runLoneCall<Protocol::ll, 1, false, direct::PlainGrid>(arguments);
}
BRAID_KERNEL(DirectTinyGeneral_LL, direct::kThreads) { direct::runLoneCall<Protocol::ll, 1, false>(arguments); }
BRAID_KERNEL(Direct_LL, direct::kThreads) { direct::runLoneCall<Protocol::ll, kRunTiles, false>(arguments); }
BRAID_KERNEL(Direct_LL128, direct::kThreads) { direct::runLoneCall<Protocol::ll128, kRunTiles, false>(arguments); }
BRAID_KERNEL(DirectGroup_LL, direct::kThreads) { direct::runGroup<Protocol::ll, false>(arguments); }
BRAID_KERNEL(DirectGroup_LL128, direct::kThreads) { direct::runGroup<Protocol::ll128, false>(arguments); }
BRAID_KERNEL(DirectAdmitted_LL, direct::kThreads) { direct::runLoneCall<Protocol::ll, kRunTiles, true>(arguments); }
BRAID_KERNEL(DirectAdmitted_LL128, direct::kThreads) {
  direct::runLoneCall<Protocol::ll128, kRunTiles, true>(arguments);
}
BRAID_KERNEL(DirectGroupAdmitted_LL, direct::kThreads) { direct::runGroup<Protocol::ll, true>(arguments); }
BRAID_KERNEL(DirectGroupAdmitted_LL128, direct::kThreads) { direct::runGroup<Protocol::ll128, true>(arguments); }

}  // namespace braid::gpu
