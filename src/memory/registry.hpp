// Buffer registration as the C API sees it: ncclCommRegister, ncclCommWindowRegister and their opposites. A registered
// buffer is mapped by the rank's peers, so that a call on it can run with zero copy, bypassing the links' slots.
#pragma once

#include <memory>
#include <span>

#include "base/deadline.hpp"
#include "memory/window.hpp"

namespace braid {

/// A rank's registered buffers. All functions are thread-safe.
class Registry {
 public:
  /// The ncclMemAlloc allocation that holds a buffer. It is null for any other memory, which cannot be a GPU's window.
  using Block = std::shared_ptr<std::byte>;

  virtual ~Registry() = default;

  /// Returns the registration's handle. Null is no error: calls on the buffer then go through the links as usual.
  virtual void* add(const Block& block, std::span<std::byte> buffer) = 0;
  /// Registers the buffer as this rank's part of a window, whose handle may be null as in add(). All ranks must add
  /// their windows in the same order.
  virtual Window addWindow(const Block& block, std::span<std::byte> buffer) = 0;
  /// Takes all ranks' parts of a window, and returns once this rank can reach them.
  virtual void completeWindow(std::span<const WindowPart> parts, const Deadline& deadline) = 0;
  /// Returns false for an unknown handle. Waits for neither a peer nor the GPU, except for legacy memory
  /// (foreign_memory.hpp). It throws if that is still open after PeerService::kTimeout, and may then be called again.
  virtual bool remove(void* handle) = 0;
};

/// A GPU's registry, whose windows users' own kernels can reach. It has what a device communicator needs besides.
class KernelRegistry : public Registry {
 public:
  [[nodiscard]] virtual Block allocateZeroed(size_t bytes) const = 0;
  virtual void upload(void* to, std::span<const std::byte> bytes) const = 0;
  /// The abort word of the status page, which kernels can read.
  [[nodiscard]] virtual const uint32_t* abortFlag() const = 0;
};

}  // namespace braid
