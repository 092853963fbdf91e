// Registering a window, which all ranks do together. Each first adds its own part, which waits for no call of a peer.
// They then all-gather what they have added. One thread may register the parts of several ranks in a group, so that
// second half is a Setup.
#pragma once

#include "comm/init/setup.hpp"

namespace braid {

struct WindowRequest {
  /// Registers this rank's part. If it throws, the registration fails on all ranks.
  std::function<Window(Registry&)> addPart;
  /// Called with the handle, which may be null, as soon as there is one.
  std::function<void(void*)> whenAdded = [](void*) {};
  std::function<void(const Window&)> whenComplete = [](const Window&) {};
  // All ranks must give the same for these three.
  bool isForDeviceComm = false;
  bool wantsMulticast = true;
  uint64_t resourcesHash = 0;  ///< Of a device communicator's barriers and resources.
};

/// Null before the end of init, and where a GPU lacks virtual memory management. It does not hold the communicator.
std::shared_ptr<Registry> registryOf(Communicator& communicator);

/// Gives no window, and no error, if the communicator has no registry, or has ranks outside this one's team and has
/// failed, been revoked or lost a rank. In a group, the window is complete at the group's end.
void registerWindow(Communicator& communicator, WindowRequest request);
/// Returns false if the handle is neither a window nor a registered buffer of the communicator.
bool deregister(Communicator& communicator, void* handle);

}  // namespace braid
