// Users' buffers that a rank's peers have mapped, so that calls on them need no copy through the links.
#pragma once

#include <memory>
#include <span>

#include "base/deadline.hpp"

namespace braid {

/// Any thread may use it.
class Registry {
 public:
  /// What ncclMemAlloc returned; empty for any other memory.
  using Block = std::shared_ptr<std::byte>;

  virtual ~Registry() = default;

  /// Returns the registration's handle, or null if calls on the buffer will be copied as usual.
  virtual void* add(const Block& block, std::span<std::byte> buffer) = 0;
  /// Likewise for a window, which all ranks must add in the same order.
  virtual void* addWindow(const Block& block, std::span<std::byte> buffer) = 0;
  /// Waits until every peer's part of every window so far is in place.
  virtual void awaitWindows(const Deadline& deadline) = 0;
  /// Returns false for an unknown handle. It waits for neither a peer nor the GPU.
  virtual bool remove(void* handle) = 0;
};

}  // namespace braid
