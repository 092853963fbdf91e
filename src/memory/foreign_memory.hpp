// The memory behind a registered buffer that is not from ncclMemAlloc. The user may free it, and reuse its
// addresses, while it is registered. Peers can map two kinds:
//
//   virtual memory   from cuMemCreate with POSIX descriptors, in any number of adjacent mappings, as PyTorch's
//                    expandable segments are. A peer's mapping keeps it alive, so the owner may free it at any time.
//   legacy memory    from cudaMalloc, by CUDA IPC. The owner may free it only once all peers have closed it, and CUDA
//                    closes it only between a peer's kernels.
#pragma once

#include "bootstrap/socket.hpp"
#include "memory/gpu_memory.hpp"

namespace braid::gpu {

/// All functions need the rank's context to be current.
class ForeignMemory {
 public:
  /// Throws, with the cause, unless the buffer lies in memory of one of those kinds.
  ForeignMemory(std::span<std::byte> buffer, bool allowsLegacy);

  /// Of the first mapping, which may begin before the buffer.
  [[nodiscard]] std::byte* start() const { return parts_.front().range.data(); }
  [[nodiscard]] bool isLegacy() const { return legacy_.has_value(); }
  /// Whether these bytes still have the memory that they had when this object was made.
  [[nodiscard]] bool isUnchanged(const std::byte* first, size_t bytes) const;

  void sendTo(const Socket& peer, const Deadline& deadline) const;
  /// Maps what a peer's sendTo() gives, for as long as the result lives.
  static std::shared_ptr<std::byte> receiveFrom(const Socket& peer, const Context& context, const Deadline& deadline);

 private:
  struct Part {
    std::span<std::byte> range;
    uint64_t id;  ///< CUDA's buffer id, which no later allocation of the process has.
  };

  std::vector<Part> parts_;
  std::optional<CUipcMemHandle> legacy_;
};

}  // namespace braid::gpu
