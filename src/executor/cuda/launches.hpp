// Packs tasks into kernel launches. The context must be current.
#pragma once

#include "executor/cuda/resources.hpp"

namespace braid::gpu {

/// A rank whose turn on the stream has come.
struct Participant {
  Resources* resources;
  bool retires;  ///< What StreamOrder::enter returned.
  const Schedule* schedule = nullptr;

  void launched(int blocks) const {
    if (retires) resources->order().expect(blocks);
  }
};

/// One launch, with no allocation.
void launchCollective(const Participant& rank, const Task& task, cudaStream_t stream);
/// The collectives of ranks of one communicator, in as few launches as fit.
void launchCollectives(std::span<const Participant> ranks, cudaStream_t stream);
/// The sends, receives and local copies of ranks of any communicators, in one kernel.
void launchTransfers(std::span<const Participant> ranks, cudaStream_t stream);

}  // namespace braid::gpu
