// The calling thread's group. Outside a group, work runs at once; inside, it waits for the outermost end.
#pragma once

#include "comm/communicator.hpp"

namespace braid::group {

void start();
/// Throws the first error of the group's calls, in which case none of them runs.
void end();
/// Notes a failed call, if a group is open.
void poison(const Error& error);

void submit(Communicator& communicator, const Call& call, cudaStream_t stream);
/// Stores the handle now, and clears it if the init fails. The inits of a group run side by side.
void init(const std::shared_ptr<Communicator>& communicator, ncclComm_t* handle);
/// A group frees communicators at its end, after all its aborts have stopped their kernels.
void close(Communicator& communicator);

}  // namespace braid::group
