// A direct call on buffers that all ranks have registered. It runs the algorithm's own rounds, but a move reads a
// peer's input where that peer would have sent from it, and writes a peer's output where that peer would have
// collected.
//
// Every rank answers every call that could go this way, and only a rank that offers its buffers waits for the others'
// answers. Once all have offered, none can pass the call alone; so an answer to a later call means a refusal.
#pragma once

#include "algorithm/one_shot.hpp"
#include "algorithm/two_shot.hpp"
#include "executor/cuda/control.cuh"
#include "executor/cuda/mailbox.cuh"

namespace braid::gpu {

/// For the whole opening warp. Each thread deals with the peer whose rank is its lane.
class ZeroCopy {
 public:
  BRAID_DEVICE ZeroCopy(const Task& task, const Caller& caller, Sentinel& sentinel)
      : task_(task),
        caller_(caller),
        sentinel_(sentinel),
        shape_(task.shape),
        hasPeer_(laneIndex() < shape_.ranks && laneIndex() != shape_.rank) {
    if (!hasPeer_) return;
    inbox_ = mailboxOf(*sentinel.rank.device, shape_.rank, laneIndex());
    outbox_ = mailboxOf(*sentinel.rank.device, laneIndex(), shape_.rank);
  }

  /// Whether the call goes this way. All ranks and channels get the same result.
  BRAID_DEVICE bool agree(const Offer& offer) {
    const uint64_t refusal = 2 * caller_.calls;
    if (!offer.isMade || __any_sync(kAllLanes, sentinel_.hasStopped())) {
      refuseZeroCopy(*sentinel_.rank.device, caller_, shape_.rank, shape_.ranks);
      return false;
    }
    bool offers = true;
    if (hasPeer_) {
      const auto& registered = sentinel_.rank.device->tables->registered;
      storeRelaxed(outbox_->input, const_cast<std::byte*>(task_.input) + registered[offer.input].shifts[laneIndex()]);
      storeRelaxed(outbox_->output, task_.output + registered[offer.output].shifts[laneIndex()]);
      storeRelaxed(outbox_->digest, caller_.digest);
      storeRelease(outbox_->answer, refusal + 1);
      offers = await(inbox_->answer, refusal) == refusal + 1;
    }
    if (!__all_sync(kAllLanes, offers)) return false;
    if (hasPeer_) readOffer();
    __syncwarp();
    if (laneIndex() == 0 && blockIdx.x == task_.firstChannel) {
      storeRelaxed(sentinel_.rank.status->zeroCopyCalls[blockIdx.x],
                   ++sentinel_.rank.device->zeroCopyCalls[blockIdx.x]);
    }
    recut();
    return true;
  }

  [[nodiscard]] BRAID_DEVICE uint64_t rounds() const { return shape_.rounds; }

  BRAID_DEVICE void stage(uint64_t round, Stage& stage) const {
    const Step own = roundOf(shape_.rank, round);
    const Step peers = roundOf(hasPeer_ ? laneIndex() : shape_.rank, round);
    std::byte* sentFrom = peerInput_ + peers.spread.offsetOf(shape_.rank - peers.spread.ports.first);
    std::byte* collectedTo = peerOutput_ + peers.collect.offsetOf(shape_.rank - peers.collect.ports.first);
    // What a peer's combine sends to this rank's collect, that peer writes.
    const bool pulls = isAmong(own.collect.ports) && peers.spread.ports.count > 0 &&
                       peers.spread.ports.route == own.collect.ports.route;
    const bool pushes = isAmong(own.combine.to) && peers.collect.bytes > 0;
    const unsigned pullMask = __ballot_sync(kAllLanes, pulls);
    const unsigned pushMask = __ballot_sync(kAllLanes, pushes);
    const unsigned before = (1U << laneIndex()) - 1;
    if (isAmong(own.combine.from)) stage.combine.from.ends[laneIndex() - own.combine.from.first] = {sentFrom};
    if (pushes) stage.combine.to.ends[__popc(pushMask & before)] = {collectedTo};
    if (pulls) {
      const int port = laneIndex() - own.collect.ports.first;
      stage.collect.ends[__popc(pullMask & before)] = {sentFrom, 0, task_.output + own.collect.offsetOf(port),
                                                       own.collect.bytesOf(port)};
    }
    if (laneIndex() == 0) stageCounts(own, task_, buffersOf(task_), {0, __popc(pushMask), __popc(pullMask)}, stage);
  }

  /// To be posted, as a header is, after the last round.
  [[nodiscard]] BRAID_DEVICE Signal finished() const {
    return hasPeer_ ? Signal{&outbox_->finished, caller_.calls} : Signal{};
  }

  BRAID_DEVICE void awaitFinished() const {
    if (hasPeer_) await(inbox_->finished, caller_.calls);
  }

 private:
  [[nodiscard]] BRAID_DEVICE bool isAmong(const Ports& ports) const {
    return hasPeer_ && laneIndex() >= ports.first && laneIndex() < ports.first + ports.count;
  }

  /// Returns the word once it has reached `least`, or something less if the rank stops first.
  BRAID_DEVICE uint64_t await(const uint64_t& word, uint64_t least) const {
    const RankState& rank = sentinel_.rank;
    uint64_t seen = 0;
    awaitPeer(sentinel_, [&](bool thorough) {
      const bool left = thorough && rank.status->hasDeparted(laneIndex());
      seen = loadAcquire(word);
      if (seen >= least) return Look::ready;
      if (left) raiseFault(rank, {caller_.calls, 0, 0, laneIndex(), FaultKind::peerLeft});
      if (thorough) rank.status->noteWait({.peer = static_cast<int16_t>(laneIndex())}, false, caller_.calls);
      return left ? Look::faulted : Look::waiting;
    });
    return seen;
  }

  BRAID_DEVICE void readOffer() {
    peerInput_ = loadRelaxed(inbox_->input);
    peerOutput_ = loadRelaxed(inbox_->output);
    const uint64_t digest = loadRelaxed(inbox_->digest);
    if (digest == caller_.digest) return;
    raiseFault(sentinel_.rank,
               {caller_.calls, headerWord(0, caller_.digest), headerWord(0, digest), laneIndex(), FaultKind::mismatch});
    sentinel_.stop();
  }

  /// No slot bounds a chunk here. In place, a one-shot all-reduce would overwrite what peers still read; two-shot gives
  /// the same bits.
  BRAID_DEVICE void recut() {
    constexpr uint64_t kLargestChunk = kMiB;
    if (shape_.collective == Collective::allReduce) shape_.algorithm = Algorithm::twoShot;
    const uint64_t chunksPerRound = shape_.channels * (shape_.algorithm == Algorithm::twoShot ? shape_.ranks : 1);
    const uint64_t share = ceilDiv(shape_.bytes, chunksPerRound);
    shape_.rounds = ceilDiv(share, kLargestChunk);
    shape_.chunk = roundUp<uint64_t>(ceilDiv(share, shape_.rounds), Wire<Protocol::simple>::kTileBytes);
  }

  [[nodiscard]] BRAID_DEVICE Step roundOf(int rank, uint64_t round) const {
    Shape shape = shape_;
    shape.rank = rank;
    const int channel = static_cast<int>(blockIdx.x) - task_.firstChannel;
    return shape.algorithm == Algorithm::twoShot ? TwoShot::round(shape, channel, round)
                                                 : OneShot::round(shape, channel, round);
  }

  const Task& task_;
  Caller caller_;
  Sentinel& sentinel_;
  Shape shape_;
  bool hasPeer_;
  const Mailbox* inbox_ = nullptr;
  Mailbox* outbox_ = nullptr;
  std::byte* peerInput_ = nullptr;
  std::byte* peerOutput_ = nullptr;
};

}  // namespace braid::gpu
