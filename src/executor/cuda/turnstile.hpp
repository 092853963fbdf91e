// Without MPS the processes on a GPU take turns, and a kernel that spins burns its whole time slice. So a direct call
// is cut into a launch for each step, and between two the stream waits until all those processes have got as far.
//
// A stream can wait only for a constant, which a graph freezes, and cannot see an abort. So it waits for a bell, which
// the last rank to arrive rings and the next arrival clears. The wait is only a hint: kernels check their links anyway.
#pragma once

#include "executor/cuda/runtime.hpp"
#include "transport/cuda/peer_service.hpp"
#include "transport/cuda/pinned_mapping.hpp"

namespace braid::gpu {

class Turnstile {
 public:
  /// `own` is this rank's place among the sharers. The first one makes the page, and `first` is its service.
  Turnstile(int own, int sharers, const ServiceAddress& first);

  /// The first sharer's answer to the others.
  void share(const Socket& peer) const;
  /// Enqueues this rank's arrival and its wait for the others.
  void pass(const Runtime& runtime, const RankState& rank, cudaStream_t stream) const;
  /// Lets this rank through from now on. It makes no CUDA call.
  void holdOpen() const;

 private:
  int own_;
  int sharers_;
  Descriptor file_;
  PinnedMapping page_;
  TurnstilePage* onGpu_;
};

}  // namespace braid::gpu
