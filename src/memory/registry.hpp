// Buffer registration as the C API sees it: ncclCommRegister, ncclCommWindowRegister and their opposites. A registered
// buffer is mapped by the rank's peers, so that a call on it can run with zero copy, bypassing the links' slots.
#pragma once

#include <memory>
#include <span>

#include "base/deadline.hpp"

namespace braid {

/// A rank's registered buffers. All functions are thread-safe.
class Registry {
 public:
  /// The ncclMemAlloc allocation that holds a buffer. It is null for any other memory, which cannot be registered.
  using Block = std::shared_ptr<std::byte>;

  virtual ~Registry() = default;

  /// Returns the registration's handle. Null is no error: calls on the buffer then go through the links as usual.
  virtual void* add(const Block& block, std::span<std::byte> buffer) = 0;
  /// Registers the buffer as this rank's part of a window, and returns as add() does. All ranks must add their windows
  /// in the same order.
  virtual void* addWindow(const Block& block, std::span<std::byte> buffer) = 0;
  /// Waits until every peer has added its part of every window that this rank has added.
  virtual void awaitWindows(const Deadline& deadline) = 0;
  /// Returns false for an unknown handle. Waits for neither a peer nor the GPU.
  virtual bool remove(void* handle) = 0;
};

}  // namespace braid
