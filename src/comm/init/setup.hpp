// A setup is work that may wait for other ranks, such as an init, a split or a finalize. For a non-blocking
// communicator it runs in the background. Otherwise it runs at the end of its group. Either way one communicator's
// setups run in the order of the calls, and different communicators' side by side, since one thread's ranks may wait
// for each other.
#pragma once

#include "comm/communicator.hpp"

namespace braid {

struct Setup {
  /// The communicator whose state shows the work's progress and errors.
  std::shared_ptr<Communicator> owner;
  std::function<void()> run;
  /// Takes back a handle that the setup has stored. It is called if a blocking setup's group fails, or if any setup's
  /// group is refused before `run`.
  std::function<void(const Error& cause, bool hasRun)> undo = [](const Error&, bool) {};
  bool alwaysBlocks = false;
  bool followsCalls = false;  ///< Whether it runs after its group's collectives and transfers, and not before.

  [[nodiscard]] bool blocks() const { return alwaysBlocks || owner->config().blocking; }
};

/// Returns what `create` returns. If that throws, the bootstrap root is cancelled, so the other ranks fail with its
/// cause.
std::shared_ptr<Communicator> createOrCancelRoot(const UniqueId& id, int rank, int ranks,
                                                 const std::function<std::shared_ptr<Communicator>()>& create);

/// Stores the handle now, and clears it if a blocking init fails.
Setup initSetup(const std::shared_ptr<Communicator>& communicator, const UniqueId& id, ncclComm_t* handle);

/// Returns whether some of the work goes on in the background.
bool runSetups(std::span<const Setup> setups);

}  // namespace braid
