// How a block and its peers on the same channel begin and end a call that goes without copies.
//
// Every rank that has not failed answers every call that seeks zero copy, and only a rank that offers its buffers waits
// for the others' answers. Once all have offered, none can pass the call alone; so an answer to a later call means a
// refusal.
#pragma once

#include "executor/cuda/mailbox.cuh"
#include "executor/cuda/port.cuh"

namespace braid::gpu {

/// All ranks' buffers for a call, by rank, as this one has mapped them.
struct SharedBuffers {
  std::array<std::byte*, kMaxDirectGpuRanks> inputs;
  std::array<std::byte*, kMaxDirectGpuRanks> outputs;
};

/// For a whole warp. Each thread deals with the rank whose number is its lane.
class Handshake {
 public:
  /// It reads nothing that a kernel writes.
  BRAID_DEVICE Handshake(const Offer& offer, int ranks, Sentinel& sentinel)
      : sentinel_(sentinel),
        isRank_(laneIndex() < ranks),
        hasPeer_(isRank_ && laneIndex() != offer.own),
        letter_{.input = offer.input, .output = offer.output} {
    if (!hasPeer_) return;
    inbox_ = mailboxOf(*offer.rank.device, offer.own, laneIndex());
    outbox_ = mailboxOf(*offer.rank.device, laneIndex(), offer.own);
    letter_.input += offer.inputRow->shifts[laneIndex()];
    letter_.output += offer.outputRow->shifts[laneIndex()];
  }

  /// The seal spares a fence. The input needs none either, since the kernels that wrote it have ended.
  BRAID_DEVICE void offer(const Caller& caller) {
    caller_ = caller;
    letter_.answer = 2 * caller.calls + 1;
    letter_.digest = caller.digest;
    if (!hasPeer_) return;
    storeRelaxed(outbox_->letter.input, letter_.input);
    storeRelaxed(outbox_->letter.output, letter_.output);
    storeRelaxed(outbox_->letter.digest, letter_.digest);
    storeRelaxed(outbox_->seal, letter_.seal());
    storeRelaxed(outbox_->letter.answer, letter_.answer);
  }

  /// Whether all ranks offer, and then their buffers. All ranks and channels get the same result, unless one stops.
  BRAID_DEVICE bool awaitOffers(SharedBuffers& buffers) {
    __syncwarp();
    if (!__all_sync(kAllLanes, !hasPeer_ || awaitOffer())) return false;
    if (isRank_) {
      buffers.inputs[laneIndex()] = letter_.input;
      buffers.outputs[laneIndex()] = letter_.output;
    }
    const bool differs = letter_.digest != caller_.digest;
    if (!isLikely(!differs)) {
      raiseFault(sentinel_.rank, {caller_.calls, headerWord(0, caller_.digest), headerWord(0, letter_.digest),
                                  laneIndex(), FaultKind::mismatch});
    }
    return !__any_sync(kAllLanes, differs);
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
    const uint64_t offer = letter_.answer;
    const bool answered = await([&] {
      letter_.input = loadRelaxed(inbox_->letter.input);
      letter_.output = loadRelaxed(inbox_->letter.output);
      letter_.digest = loadRelaxed(inbox_->letter.digest);
      const uint64_t seal = loadRelaxed(inbox_->seal);
      letter_.answer = loadAcquire(inbox_->letter.answer);
      return letter_.answer == offer ? seal == letter_.seal() : letter_.answer >= offer - 1;
    });
    return answered && letter_.answer == offer;
  }

  /// Returns false if the rank stops first.
  template <class IsThere>
  BRAID_DEVICE bool await(IsThere isThere) const {
    const RankState& rank = sentinel_.rank;
    return awaitPeer(sentinel_, [&](bool thorough) {
      const bool left = thorough && rank.status->hasDeparted(laneIndex());
      if (isThere()) return Look::ready;
      if (left) raiseFault(rank, {caller_.calls, 0, 0, laneIndex(), FaultKind::peerLeft});
      if (thorough) rank.status->noteWait({.peer = static_cast<int16_t>(laneIndex())}, false, caller_.calls);
      return left ? Look::faulted : Look::waiting;
    });
  }

  Sentinel& sentinel_;
  bool isRank_;
  bool hasPeer_;
  Letter letter_;
  Caller caller_;
  const Mailbox* inbox_ = nullptr;
  Mailbox* outbox_ = nullptr;
};

}  // namespace braid::gpu
