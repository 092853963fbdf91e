// Without MPS the processes on a GPU take turns, and a kernel that spins burns its whole time slice. So a direct call
// is cut into a launch for each step, and between two the stream waits until all those processes have got as far.
// Likewise a stream that has only receives left to run waits until their senders have begun.
//
// A stream can wait only for a constant, which a graph freezes, and cannot see an abort. So it waits for a bell, which
// the last rank to arrive rings and the next arrival clears. The wait is only a hint: kernels check their links anyway.
#pragma once

#include "executor/cuda/host/runtime.hpp"
#include "memory/peer_service.hpp"
#include "memory/pinned_mapping.hpp"

namespace braid::gpu {

class StreamBarrier {
 public:
  /// The first of the sharers makes the page, and `first` is its service.
  StreamBarrier(int rank, std::vector<int> sharers, const ServiceAddress& first);

  /// The first sharer's answer to the others.
  void share(const Socket& peer) const;
  /// Enqueues this rank's arrival and its wait for the others.
  void pass(const Runtime& runtime, const RankState& rank, cudaStream_t stream) const;
  struct Sender {
    int rank;
    const Link* link;
  };

  /// Enqueues a wait for the next slot from each sender that is a sharer.
  void awaitSends(const Runtime& runtime, InquiryArguments inquiry, std::vector<Sender> senders,
                  cudaStream_t stream) const;
  /// What a send to `peer` must ring; null if that is no sharer.
  [[nodiscard]] uint8_t* doorbellOf(int peer) const;
  /// Lets this rank through from now on. It makes no CUDA call.
  void holdOpen() const;
  /// One thread calls it a few times a second. A wait for one sender hides a wrong size from another, so a group
  /// that has waited long is let through to its kernel. It makes no CUDA call.
  void limitGroupWaits();

 private:
  [[nodiscard]] bool isSharer(int rank) const { return std::ranges::count(sharers_, rank) > 0; }
  [[nodiscard]] DoorbellPage& onHost() const { return *reinterpret_cast<DoorbellPage*>(page_.onHost()); }

  int own_;
  std::vector<int> sharers_;
  Descriptor file_;
  PinnedMapping page_;
  DoorbellPage* onGpu_;
  uint32_t edgesSeen_ = 0;
  Clock::time_point edgesSeenAt_;
};

}  // namespace braid::gpu
