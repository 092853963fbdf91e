// The checks of arguments that several kinds of entry points share.
#pragma once

#include "base/element.hpp"
#include "comm/communicator.hpp"

namespace braid::api {

inline void checkBuffer(const void* buffer, std::string_view name, const TypeFacts& type) {
  if (buffer == nullptr) fail(ncclInvalidArgument, "{} is NULL", name);
  if ((reinterpret_cast<uintptr_t>(buffer) & (type.bytes - 1)) != 0) {
    fail(ncclInvalidArgument, "{} ({}) is not aligned to the {} bytes of a {}", name, buffer, type.bytes, type.name);
  }
}

inline const TypeFacts& checkType(int type) {
  if (type < 0 || type >= ncclNumTypes) fail(ncclInvalidArgument, "{} is not a data type", type);
  return kTypes[type];
}

inline void checkPeer(int peer, int ranks) {
  if (peer < 0 || peer >= ranks) fail(ncclInvalidArgument, "peer {} is out of range for {} ranks", peer, ranks);
}

/// For a call that depends on how the ranks are connected. It waits for a non-blocking init.
inline Communicator& initialized(Communicator& communicator) {
  if (communicator.lifeCycle().isInitialized()) return communicator;
  const auto keeper = communicator.shared_from_this();  // An abort may free the communicator while this thread waits.
  communicator.backgroundJobs().await();
  communicator.lifeCycle().requireInitialized(communicator.health().failure());
  return communicator;
}

}  // namespace braid::api
