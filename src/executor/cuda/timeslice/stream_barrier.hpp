// A barrier at which streams wait, not kernels, for ranks that are time-sliced on one GPU.
//
// Without MPS, a GPU runs one process's kernels at a time, so a kernel that spins for a peer wastes its whole time
// slice. A stream that waits with cuStreamWaitValue32 gives the GPU up instead. So a direct call is split into one
// launch for each step, with this barrier between the launches. In the same way, a stream that has only receives left
// to run waits until their senders have begun.
//
// The stream waits on a doorbell: a word in a page of host memory that the ranks share (DoorbellPage). It cannot wait
// for a counter, because a captured graph would freeze the value to wait for, and it cannot see an abort. So it waits
// for the doorbell to be non-zero:
//
//   collective:  a one-thread kernel clears the rank's doorbell and counts its arrival; the last to arrive rings all
//   receive:     a one-thread kernel clears the doorbell unless the first slot is there; the sender's kernel rings it
//   abort:       the host sets another byte of the word, which no kernel clears
//
// The barrier only saves time. Kernels still check their links' flags, so a stream that passes early is safe.
#pragma once

#include "executor/cuda/host/runtime.hpp"
#include "memory/peer_service.hpp"
#include "memory/pinned_mapping.hpp"

namespace braid::gpu {

class StreamBarrier {
 public:
  /// `members` are the time-sliced ranks of this GPU. The first of them makes the doorbell page, and the others fetch
  /// it from that rank's service, `first`.
  StreamBarrier(int rank, std::vector<int> members, const ServiceAddress& first);

  /// Sends the doorbell page's descriptor to a member that has asked for it.
  void share(const Socket& peer) const;
  /// A stream that is to wait. A graph that may hold only kernels cannot, and has a kernel spin in its place.
  struct Waiter {
    const Runtime& runtime;
    cudaStream_t stream;
    bool spins;
  };

  /// Enqueues this rank's arrival at the barrier, and its wait for the other members.
  void pass(const Waiter& waiter, const RankState& rank) const;

  struct Sender {
    int rank;
    const Link* link;  ///< The first channel's link from that rank, in GPU memory.
  };

  /// Enqueues a wait for the next slot from each sender that is a member, one sender after another.
  void awaitSends(const Waiter& waiter, SenderCheckArguments arguments, std::vector<Sender> senders) const;
  /// The doorbell that a send to `peer` must ring, as a GPU address; null if the peer is not a member.
  [[nodiscard]] uint8_t* doorbellOf(int peer) const;
  /// Ends this rank's waits, now and for good, so that its next kernel can see an abort. Makes no CUDA call.
  void holdOpen() const;
  /// Lets a group that has waited a second for its senders through to its kernel. While the stream waits for a late
  /// sender, no kernel runs that could report a wrong size from another. One thread must call this a few times a
  /// second. Makes no CUDA call.
  void limitGroupWaits();

 private:
  [[nodiscard]] bool isMember(int rank) const { return std::ranges::count(members_, rank) > 0; }
  [[nodiscard]] DoorbellPage& onHost() const { return *reinterpret_cast<DoorbellPage*>(page_.onHost()); }

  int rank_;
  std::vector<int> members_;
  Descriptor file_;
  PinnedMapping page_;
  DoorbellPage* onGpu_;
  uint32_t edgesSeen_ = 0;         ///< This rank's DoorbellPage::groupEdges, which is odd while a group waits.
  Clock::time_point edgesSeenAt_;  ///< When that value was first seen.
};

}  // namespace braid::gpu
