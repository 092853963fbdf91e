// How a block and its peers on the same channel begin and end a call that goes without copies.
//
// Every rank that has not failed answers every call that seeks zero copy, and only a rank that offers its buffers waits
// for the others' answers. Once all have offered, none can pass the call alone; so an answer to a later call means a
// refusal.
#pragma once

#include "executor/cuda/device/link_end.cuh"
#include "executor/cuda/device/zero_copy_mode.cuh"

namespace braid::gpu {

/// All ranks' buffers for a call, by rank, as this one has mapped them.
struct SharedBuffers {
  std::array<std::byte*, kMaxDirectGpuRanks> inputs;
  std::array<std::byte*, kMaxDirectGpuRanks> outputs;
};

/// For a whole warp. Each thread deals with the rank whose number is its lane.
class PointerExchange {
 public:
  /// It reads nothing that a kernel writes.
  BRAID_DEVICE PointerExchange(const ZeroCopyRank& offer, int ranks, AbortCheck& abortCheck)
      : abortCheck_(abortCheck),
        isRank_(threadInWarp() < ranks),
        hasPeer_(isRank_ && threadInWarp() != offer.own),
        pointers_{.input = offer.input, .output = offer.output} {
    if (!hasPeer_) return;
    inbox_ = exchangeSlotOf(*offer.rank.device, offer.own, threadInWarp());
    outbox_ = exchangeSlotOf(*offer.rank.device, threadInWarp(), offer.own);
    pointers_.input += offer.inputRow->shifts[threadInWarp()];
    pointers_.output += offer.outputRow->shifts[threadInWarp()];
  }

  /// The seal spares a fence. The input needs none either, since the kernels that wrote it have ended.
  BRAID_DEVICE void offer(const Caller& caller) {
    caller_ = caller;
    pointers_.answer = 2 * caller.calls + 1;
    pointers_.digest = caller.digest;
    if (!hasPeer_) return;
    storeRelaxed(outbox_->pointers.input, pointers_.input);
    storeRelaxed(outbox_->pointers.output, pointers_.output);
    storeRelaxed(outbox_->pointers.digest, pointers_.digest);
    storeRelaxed(outbox_->seal, pointers_.seal());
    storeRelaxed(outbox_->pointers.answer, pointers_.answer);
  }

  /// Whether all ranks offer, and then their buffers. All ranks and channels get the same result, unless one stops.
  BRAID_DEVICE bool awaitOffers(SharedBuffers& buffers) {
    __syncwarp();
    if (!__all_sync(kFullMask, !hasPeer_ || awaitOffer())) return false;
    if (isRank_) {
      buffers.inputs[threadInWarp()] = pointers_.input;
      buffers.outputs[threadInWarp()] = pointers_.output;
    }
    const bool differs = pointers_.digest != caller_.digest;
    if (!isLikely(!differs)) {
      raiseFault(abortCheck_.rank, {caller_.calls, headerWord(0, caller_.digest), headerWord(0, pointers_.digest),
                                    threadInWarp(), FaultKind::mismatch});
    }
    return !__any_sync(kFullMask, differs);
  }

  /// Call it after a barrier that follows the block's last move. Like a credit, reads alone need no fence.
  BRAID_DEVICE void finish(bool wroteToPeers) const {
    if (!hasPeer_) return;
    if (wroteToPeers) fenceData();
    storeRelaxed(outbox_->finished, caller_.calls);
    await([&] { return loadAcquire(inbox_->finished) >= caller_.calls; });
  }

 private:
  /// Replaces the letter with the peer's, and returns whether that offers too.
  BRAID_DEVICE bool awaitOffer() {
    const uint64_t offer = pointers_.answer;
    const bool answered = await([&] {
      pointers_.input = loadRelaxed(inbox_->pointers.input);
      pointers_.output = loadRelaxed(inbox_->pointers.output);
      pointers_.digest = loadRelaxed(inbox_->pointers.digest);
      const uint64_t seal = loadRelaxed(inbox_->seal);
      pointers_.answer = loadAcquire(inbox_->pointers.answer);
      return pointers_.answer == offer ? seal == pointers_.seal() : pointers_.answer >= offer - 1;
    });
    return answered && pointers_.answer == offer;
  }

  /// Returns false if the rank stops first.
  template <class IsThere>
  BRAID_DEVICE bool await(IsThere isThere) const {
    const RankState& rank = abortCheck_.rank;
    return awaitPeer(abortCheck_, [&](bool thorough) {
      const bool left = thorough && rank.status->hasDeparted(threadInWarp());
      if (isThere()) return Look::ready;
      if (left) raiseFault(rank, {caller_.calls, 0, 0, threadInWarp(), FaultKind::peerLeft});
      if (thorough) rank.status->noteWait({.peer = static_cast<int16_t>(threadInWarp())}, false, caller_.calls);
      return left ? Look::faulted : Look::waiting;
    });
  }

  AbortCheck& abortCheck_;
  bool isRank_;
  bool hasPeer_;
  BufferPointers pointers_;
  Caller caller_;
  const ExchangeSlot* inbox_ = nullptr;
  ExchangeSlot* outbox_ = nullptr;
};

}  // namespace braid::gpu
