// The calling thread's group. Outside a group, work runs at once; inside, it waits for the outermost end.
// Where a function returns a bool, it says whether work of a non-blocking communicator is still to finish.
#pragma once

#include "comm/init/setup.hpp"

namespace braid::group {

void start();
/// Throws the first error of the group's calls, in which case none of them runs.
bool end();
/// Ends the group without running its calls. Returns their predicted time in microseconds, or 0 for an inner group.
double endAndPredict();

struct Taken {
  std::shared_ptr<Communicator> communicator;  ///< Null if the group had no calls.
  std::vector<Call> calls;
};
/// Ends the outermost group, and hands its calls over in place of running them.
Taken endAndTake();
[[nodiscard]] bool isOpen();

/// Notes a failed call, if a group is open.
void poison(const Error& error);

void submit(Communicator& communicator, const Call& call, cudaStream_t stream);
bool submit(Setup setup);
/// A group frees communicators at its end, after all its aborts have stopped their kernels.
void close(Communicator& communicator);

}  // namespace braid::group
