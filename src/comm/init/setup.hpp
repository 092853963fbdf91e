// Work that may wait for other ranks, such as an init, a split or a finalize. It runs in the background for a
// non-blocking communicator, and side by side with the rest of its group otherwise.
#pragma once

#include "comm/communicator.hpp"

namespace braid {

struct Setup {
  /// Whose state shows the work's progress and errors.
  std::shared_ptr<Communicator> owner;
  std::function<void()> run;
  /// Called if a blocking setup's group fails, or any setup's group is refused before `run`.
  std::function<void(const Error& cause, bool hasRun)> undo = [](const Error&, bool) {};
  bool alwaysBlocks = false;

  [[nodiscard]] bool blocks() const { return alwaysBlocks || owner->config().blocking; }
};

/// Returns what `create` does. If that throws, the other ranks fail too, with its cause.
std::shared_ptr<Communicator> createOrCallOff(const UniqueId& id, int rank, int ranks,
                                              const std::function<std::shared_ptr<Communicator>()>& create);

/// Stores the handle now, and clears it if a blocking init fails.
Setup initSetup(const std::shared_ptr<Communicator>& communicator, const UniqueId& id, ncclComm_t* handle);

/// Returns whether some of the work goes on in the background.
bool runSetups(const std::vector<Setup>& setups);

}  // namespace braid
