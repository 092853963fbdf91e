// ncclGroupStart and ncclGroupEnd. Each thread has its own group. Outside a group, work runs at once; inside one, it is
// queued until the outermost end. That end runs the calls and the setups (init, split and the like), then any finalize,
// and last frees the communicators that were destroyed or aborted.
//
// A bool result says whether a non-blocking communicator still has work to finish, which the API reports as
// ncclInProgress.
#pragma once

#include "comm/init/setup.hpp"

namespace braid::group {

void start();
/// If a call was refused while the group was open, this throws that error and runs none of the calls. If a group
/// with setups drops a communicator's calls, the communicator fails on all ranks, since the peers may be running
/// theirs.
bool end();
/// Ends the group without running its calls. Returns their predicted time in microseconds, or 0 for an inner group.
double endAndPredict();

/// Ends the outermost group, and gives its calls, if it has any, to `take` instead of running them. That comes before
/// the group's finalize or destroy, which then waits for them. With `setupsFollow` it also comes before other setups,
/// which may wait for the peers' side of the calls, and may throw.
void endAndTake(const std::function<void(Communicator&, std::vector<Call>, bool setupsFollow)>& take);
[[nodiscard]] bool isOpen();

/// Records that a call was refused, so that the open group, if there is one, fails at its end.
void poison(const Error& error);
/// Records that the open group, if there is one, was to hold an init. Call it before the init can be refused.
void noteInit();

void submit(Communicator& communicator, const Call& call, cudaStream_t stream);
/// For a call with an ncclCollConfig_t or an RMSNorm, which needs a Schedule even when it is alone.
/// `launchEvent` may be null.
void submitConfigured(Communicator& communicator, const Call& call, cudaStream_t stream, cudaEvent_t launchEvent);
/// Takes one put or signal, or the waits of one ncclWaitSignal.
void submit(Communicator& communicator, std::span<const OneSidedCall> calls);
bool submit(const Setup& setup);
/// Calls `tellOthers` for a setup that was refused: at once, or in its place among the open group's other setups.
void refuse(Communicator& owner, const std::function<void(const Error&)>& tellOthers, const Error& cause);
/// Frees the communicator. A group does so at its end, after all its aborts have stopped their kernels.
void close(Communicator& communicator);

}  // namespace braid::group
