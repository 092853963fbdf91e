// Runs a direct call under a flagged protocol. Its time goes to instructions more than to bytes, so the host has
// resolved the round's moves, one control warp has a thread for each link, and each data warp has one run of one peer's
// piece. A shot is a send and a receive with that peer; the warps of the rank's own piece copy in their place. Operands
// meet in shared memory.
#pragma once

#include "executor/cuda/device/link_end.cuh"
#include "executor/cuda/device/reduce.cuh"
#include "executor/cuda/device/slot_run.cuh"
#include "executor/cuda/device/user_run.cuh"
#include "executor/cuda/device/zero_copy_mode.cuh"

namespace braid::gpu {

struct DirectMemory {
  std::array<std::array<Slot, kMaxDirectGpuRanks>, DirectArguments::kSides> slots;
  AbortCheck abortCheck;
};

/// The blocks that run a call, and its place among the launch's calls.
struct WholeGrid {
  static BRAID_DEVICE uint32_t block() { return blockIdx.x; }
  static BRAID_DEVICE uint32_t blocks() { return gridDim.x; }
  static BRAID_DEVICE int warps() { return static_cast<int>(blockDim.x / kWarp); }
  static BRAID_DEVICE Caller callerAfter(const CallDigest& before, const DirectArguments& call) {
    return before.then(call.hash);
  }
  static BRAID_DEVICE CallDigest afterLaunch(const Caller& caller) { return caller; }
};

template <class Grid>
BRAID_DEVICE Barrier barrierOf(const Grid& grid) {
  return {0, grid.warps() * kWarp};
}

template <class Grid>
BRAID_DEVICE uint64_t channelRound(const Grid& grid, uint32_t round) {
  return uint64_t{round} * grid.blocks() + grid.block();
}

/// The lower half of the warp sends and the upper half receives, a thread to a peer.
template <Protocol kProtocol, bool kHasRounds, class Grid>
class DirectControl {
 public:
  BRAID_DEVICE DirectControl(const DirectArguments& call, Grid grid, DirectMemory& memory)
      : call_(call), grid_(grid), memory_(memory) {}

  BRAID_DEVICE void run() {
    DeviceState& device = *call_.rank.device;
    const std::array homes{homeOf(0), homeOf(1)};
    pdlWaitForPrevious();

    const uint32_t failed = device.failed;
    const CallDigest before = device.digests[blockIdx.x];
    std::array<LinkEnd, 2> ports{LinkEnd{homes[0] != nullptr ? *homes[0] : Link{}, sends()},
                                 LinkEnd{homes[1] != nullptr ? *homes[1] : Link{}, sends()}};
    memory_.abortCheck = {call_.rank, failed};
    caller_ = grid_.callerAfter(before, call_);
    if (!isLikely(call_.zeroCopy != ZeroCopyMode::refuses)) refuseZeroCopy(device, caller_, call_.own, call_.ranks);

    for (uint32_t round = 0;;) {
      const bool isOpen = open(ports, round == 0, failed != 0);
      if (!barrierOf(grid_).waitForAny(isOpen)) return;
      if (!shoot<0>(ports[0], round) || (call_.hasSecondShot && !shoot<1>(ports[1], round))) return reportLoss();
      if (isLast(round++)) break;
      for (LinkEnd& port : ports) ++port.link.sequence;
    }
    ports[0].advance(homes[0]);
    ports[1].advance(homes[1]);
  }

 private:
  static BRAID_DEVICE bool sends() { return threadInWarp() < kMaxDirectGpuRanks; }
  static BRAID_DEVICE uint32_t peer() { return threadInWarp() % kMaxDirectGpuRanks; }

  [[nodiscard]] BRAID_DEVICE bool isLast(uint32_t round) const { return !kHasRounds || round + 1 == call_.rounds; }

  [[nodiscard]] BRAID_DEVICE Link* homeOf(int shot) const {
    const DirectArguments::Shot& links = call_.shots[shot];
    if ((links.lanes >> threadInWarp() & 1) == 0) return nullptr;
    return &call_.rank.device->channels[blockIdx.x].links[links.firstPort + peer()][sends() ? 0 : 1];
  }

  /// Gives the data warps the round's slots, once there is room in them.
  BRAID_DEVICE bool open(std::array<LinkEnd, 2>& ports, bool isFirst, bool hasFailed) {
    bool isReady = !hasFailed;
#pragma unroll
    for (int shot = 0; shot < 2; ++shot) {
      const Link& link = ports[shot].link;
      memory_.slots[2 * shot + (sends() ? 0 : 1)][peer()] = {link.area(kProtocol), link.sequence};
      isReady &= !sends() || !ports[shot].exists() || (link.hasRoom() && !link.isDueForCleaning());
    }
    if (isLikely(__all_sync(kFullMask, isReady))) return true;
    // The log must name the call before it waits.
    if (isFirst) log(hasFailed);
    __syncwarp();
    if (sends() && !hasFailed) {
      for (LinkEnd& port : ports) port.await<kProtocol>(memory_.abortCheck, caller_);
    }
    __syncwarp();
    return !__any_sync(kFullMask, memory_.abortCheck.hasStopped());
  }

  BRAID_DEVICE void reportLoss() const {
    if (const int lost = memory_.abortCheck.lostPeer(); lost >= 0 && threadInWarp() == 0)
      raiseFault(call_.rank, {caller_.calls, 0, 0, lost, FaultKind::peerLeft});
  }

  BRAID_DEVICE void log(bool hasFailed) const {
    if (threadInWarp() == 0 && grid_.block() == 0) logCall(call_.rank, caller_.calls, call_.signature, hasFailed);
  }

  /// Nothing keeps the data warps from sending by now, so a header may pass its lines unless a proxy acts on it.
  template <int kShot>
  BRAID_DEVICE bool shoot(LinkEnd& port, uint32_t round) const {
    const uint32_t sentPiece = kShot == 0 ? peer() : call_.own;
    port.bytes = bytesWithin(call_.bytesFrom(channelRound(grid_, round)), sentPiece * call_.cutStride, call_.chunk);
    const Signal signal = port.signal(caller_, kProtocol);
    if (!isLikely(!call_.isNetwork)) barrierOf(grid_).wait();
    if (sends()) signal.postHeader(kProtocol);
    // Reading the credit now spares the next round from waiting for it.
    const uint64_t seen = port.exists() ? loadRelaxed(sends() ? *port.link.credit : *port.link.header()) : 0;
    if (kShot == 0 && round == 0) {
      log(false);
      storeDigest(*call_.rank.device, grid_.afterLaunch(caller_));
    }
    port.countBytes(*call_.rank.device);
    if (sends()) {
      port.link.noteCredit(seen);
    } else if (seen != headerWord(port.link.sequence, caller_.digest)) {
      port.await<kProtocol>(memory_.abortCheck, caller_);
    }
    __syncwarp();
    if (isLast(round) && kShot == call_.admittingShot) pdlLaunchNext();
    if (barrierOf(grid_).waitForAny(memory_.abortCheck.hasStopped())) return false;
    if (!sends()) signal.post();
    return true;
  }

  const DirectArguments& call_;
  Grid grid_;
  DirectMemory& memory_;
  Caller caller_;
};

/// A data warp's part in one round.
template <Protocol kProtocol, int kTiles, class Grid>
class DirectRun {
 public:
  BRAID_DEVICE DirectRun(const DirectArguments& call, Grid grid, DirectMemory& memory, std::byte* stage, int warp,
                         uint32_t round)
      : call_(call),
        grid_(grid),
        memory_(memory),
        stage_(stage),
        warp_(warp),
        at_(call.offsetOf(channelRound(grid, round))),
        left_(call.bytesFrom(channelRound(grid, round))) {
    const uint32_t layer = call.layerOf(warp);
    firstTile_ = static_cast<int>(warp - layer * call.runs) * runTiles();
    peer_ = call.own + layer * call.peerStep;
    if (peer_ >= call.ranks) peer_ -= call.ranks;
  }

  /// Returns false if the rank has stopped.
  BRAID_DEVICE bool run(bool isFirst) {
    const std::byte* input = runIn(call_.input);
    const int sent = takesPart(0) ? runBytes(peer_) : 0;
    if (isFirst) pdlWaitForPrevious();

    const bool goesOn = left_ - static_cast<int>(peer_ * call_.cutStride) - runStart() - sent >= kLine;
    Run packs = readRun<kProtocol, kTiles>(input, sent, 0, goesOn);

    const int received = takesPart(1) ? runBytes(call_.own) : 0;
    if (!barrierOf(grid_).waitForAny(false)) return false;
    const bool arrived = shoot(0, sent, received, packs);
    if (call_.sources == 0) return deliver(arrived, received, packs);

    std::byte* operand = stage_ + peer_ * call_.stageStride;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (Format::hasPack(tile, received))
        storeStaged<kPackBytes>(Format::packAt(operand + runStart(), tile), packs[tile]);
    }
    if (barrierOf(grid_).waitForAny(!arrived)) return false;

    reduce();
    return !call_.hasSecondShot || shootAgain();
  }

 private:
  using Format = SlotFormat<kProtocol>;
  using Run = std::array<Pack, kTiles>;
  static constexpr int kPackBytes = Format::kPackBytes;

  /// Trades `packs` for the peer's.
  BRAID_DEVICE bool shoot(int shot, int sent, int received, Run& packs) const {
    const bool isOwn = peer_ == call_.own;
    const Slot out = memory_.slots[2 * shot][peer_];
    const Slot in = memory_.slots[2 * shot + 1][peer_];
    sendRun<kProtocol>(out, firstTile_, isOwn ? 0 : sent, packs);
    if (!isLikely(!call_.isNetwork)) barrierOf(grid_).wait();
    return isOwn || received == 0 ||
           receiveRun<kProtocol>(in, firstTile_, received, memory_.abortCheck, packs, static_cast<int>(peer_));
  }

  BRAID_DEVICE bool shootAgain() const {
    const int sent = takesPart(2) ? runBytes(call_.own) : 0;
    const int received = takesPart(3) ? runBytes(peer_) : 0;
    Barrier{1, (grid_.warps() - 1) * kWarp}.wait();
    Run packs{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (Format::hasPack(tile, sent)) packs[tile] = loadStaged<kPackBytes>(Format::packAt(stage_ + runStart(), tile));
    }
    const bool arrived = shoot(1, sent, received, packs);
    return deliver(arrived, received, packs);
  }

  BRAID_DEVICE bool deliver(bool arrived, int bytes, const Run& packs) const {
    if (arrived && bytes > 0) writeRun<kProtocol>(runIn(call_.output), bytes, 0, packs);
    return !barrierOf(grid_).waitForAny(!arrived);
  }

  /// The result goes to the output, or for a second shot to the front of the stage.
  BRAID_DEVICE void reduce() const {
    const int bytes = pieceBytes(call_.own);
#pragma unroll 1
    for (int tile = warp_; tile * Format::kTilePayload < bytes; tile += grid_.warps() - 1) {
      std::byte* front = Format::packAt(stage_, tile);
      std::array<Pack, 1> result{};
      if (Format::hasPack(tile, bytes)) {
        result[0] = reduceStaged<kPackBytes>(front + call_.firstSource * call_.stageStride, call_.stageStride,
                                             call_.sources, call_.reduction);
        if (call_.hasSecondShot) storeStaged<kPackBytes>(front, result[0]);
      }
      if (!call_.hasSecondShot) writeRun<kProtocol>(call_.output.start + at_, bytes, tile, result);
      if constexpr (kTiles == 1) break;
    }
  }

  [[nodiscard]] BRAID_DEVICE int runTiles() const { return kTiles == 1 ? 1 : call_.runTiles; }
  [[nodiscard]] BRAID_DEVICE int runStart() const { return firstTile_ * Format::kTilePayload; }
  [[nodiscard]] BRAID_DEVICE bool takesPart(int side) const { return (call_.pieces[side] >> peer_ & 1) != 0; }

  [[nodiscard]] BRAID_DEVICE std::byte* runIn(const DirectArguments::Buffer& buffer) const {
    return buffer.start + peer_ * buffer.stride + at_ + static_cast<unsigned>(runStart());
  }
  [[nodiscard]] BRAID_DEVICE int pieceBytes(uint32_t owner) const {
    return bytesWithin(left_, owner * call_.cutStride, call_.chunk);
  }
  [[nodiscard]] BRAID_DEVICE int runBytes(uint32_t owner) const {
    return bytesWithin(pieceBytes(owner), runStart(), runTiles() * Format::kTilePayload);
  }

  const DirectArguments& call_;
  Grid grid_;
  DirectMemory& memory_;
  std::byte* stage_;
  int warp_;
  uint64_t at_;
  int left_;
  int firstTile_;
  uint32_t peer_;
};

template <Protocol kProtocol, int kTiles, class Grid>
BRAID_DEVICE void runDirectRounds(const DirectArguments& call, Grid grid) {
  constexpr bool kHasRounds = kTiles > 1;
  __shared__ alignas(16) std::byte raw[sizeof(DirectMemory)];  // Shared memory can have no constructor.
  extern __shared__ uint4 stage[];
  auto& memory = *reinterpret_cast<DirectMemory*>(raw);
  int warp = warpIndex() - 1;
  if (warp < 0) return DirectControl<kProtocol, kHasRounds, Grid>(call, grid, memory).run();
  for (uint32_t round = 0;; ++round) {
    const bool isLast = !kHasRounds || round + 1 == call.rounds;
    DirectRun<kProtocol, kTiles, Grid> part(call, grid, memory, reinterpret_cast<std::byte*>(stage), warp, round);
    if (!part.run(round == 0) || isLast) break;
    // Hides that it never changes, or the compiler would work out all that follows from it ahead, and spill that.
    warp = __shfl_sync(kFullMask, warp, 0);
  }
}

template <Protocol kProtocol, int kTiles>
__global__ void __launch_bounds__((kDirectWarps + 1) * kWarp, 1)
    runDirectCall(const __grid_constant__ DirectArguments call) {
  if (!ranZeroCopy(call.rank, call.zeroCopy)) runDirectRounds<kProtocol, kTiles>(call, WholeGrid{});
  countCompletionAfter(blockBarrier(), call.rank, call.completion);
}

template <Protocol kProtocol, int kTiles>
const void* directKernel() {
  return reinterpret_cast<const void*>(runDirectCall<kProtocol, kTiles>);
}

}  // namespace braid::gpu
