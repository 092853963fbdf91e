// How a group (group.hpp) runs its collectives, sends, receives and one-sided calls, across communicators and devices.
#pragma once

#include "comm/communicator.hpp"

namespace braid::group {

/// One communicator's calls in the group, and the distinct streams that they name.
struct Queue {
  std::shared_ptr<Communicator> communicator;
  std::vector<Call> calls;
  std::vector<cudaStream_t> streams;
  cudaEvent_t launchEvent = nullptr;
  std::vector<OneSidedCall> oneSided;  ///< Each names its own stream.
  bool hasCallAfterSetup = false;
  bool hasRun = false;  ///< Whether the calls were given to the communicator, whatever became of them there.
  bool hasRunOneSided = false;
};

/// Runs the queues' calls, and may reorder the queues. It calls `whenHeld` once the communicators' earlier work has
/// ended. A communicator that has failed makes it throw, but only after the others' calls have run.
void runQueues(std::span<Queue> queues, const std::function<void()>& whenHeld = {});

/// `work` is no std::function, which could run out of memory before the try block.
void keepFirstError(FirstError& failure, const auto& work) {
  try {
    work();
  } catch (const std::exception&) {
    failure.set(currentError());
  }
}

}  // namespace braid::group
