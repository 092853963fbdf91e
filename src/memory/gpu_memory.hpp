// GPU memory from CUDA's virtual memory management (VMM) API, in which physical memory and addresses are separate
// objects. Ranks pass such memory to each other as a file descriptor or a fabric handle. Unlike CUDA IPC memory, it
// stays valid for its importers after its exporter has freed it or died.
#pragma once

#include <map>

#include "driver/driver.hpp"
#include "memory/memory_handle.hpp"

namespace braid::gpu {

/// Owns one reference to a piece of physical GPU memory.
class Allocation {
 public:
  /// The size of every allocation must be a multiple of this.
  static size_t granularity(int ordinal, HandleKind handles = HandleKind::descriptor);
  /// Whether the GPU has VMM, and can export its memory as a file descriptor.
  static bool isSupported(const Context& context);

  /// Allocates new memory. `forNic` makes it fit for GPUDirect RDMA. Memory with fabric handles has descriptors too.
  Allocation(int ordinal, size_t bytes, bool forNic = false, HandleKind handles = HandleKind::descriptor);
  /// Makes a multicast object, which is shared and mapped as memory is.
  explicit Allocation(const CUmulticastObjectProp& multicast);
  /// Imports the memory that another rank exported with share().
  explicit Allocation(const Descriptor& shared);
  explicit Allocation(const MemoryHandle& shared);
  /// Takes another reference to the memory that is mapped at this address.
  explicit Allocation(std::byte* mapped);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  [[nodiscard]] Descriptor share() const;
  [[nodiscard]] MemoryHandle share(HandleKind kind) const;
  [[nodiscard]] CUmemGenericAllocationHandle handle() const { return handle_; }

 private:
  CUmemGenericAllocationHandle handle_ = 0;
};

/// Owns a range of GPU addresses and all that is mapped in it. A mapping keeps its allocation alive.
class AddressRange {
 public:
  explicit AddressRange(size_t bytes, size_t alignment = 0);
  /// A part of another range, which stays this one's for as long as `lease` lives.
  AddressRange(std::span<std::byte> part, std::shared_ptr<void> lease)
      : start_(reinterpret_cast<CUdeviceptr>(part.data())), bytes_(part.size()), lease_(std::move(lease)) {}
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange();

  /// Maps the first `bytes` of the allocation at `offset` in this range, lets GPU `ordinal` read and write them, and
  /// returns their address.
  std::byte* map(size_t offset, const Allocation& allocation, size_t bytes, int ordinal);
  /// The addresses stay reserved.
  void unmapAll();
  [[nodiscard]] bool isEmpty() const { return mapped_.empty(); }
  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(start_); }  // NOLINT(*-int-to-ptr)

 private:
  CUdeviceptr start_ = 0;
  size_t bytes_;
  std::shared_ptr<void> lease_;
  std::vector<std::span<std::byte>> mapped_;
};

/// Gives out parts of one range of addresses, which may outlive the pool. One thread at a time may take one.
class AddressPool {
 public:
  /// No part lies within the first `guardBytes`.
  AddressPool(size_t bytes, size_t guardBytes)
      : whole_(std::make_shared<AddressRange>(bytes)), usable_(whole_->data() + guardBytes, bytes - guardBytes) {}

  std::unique_ptr<AddressRange> take(size_t bytes, size_t alignment);
  [[nodiscard]] std::byte* data() const { return whole_->data(); }

 private:
  struct Part {
    size_t bytes;
    std::weak_ptr<void> lease;
  };

  std::shared_ptr<AddressRange> whole_;
  std::span<std::byte> usable_;
  std::map<uintptr_t, Part> parts_;  ///< By address.
};

// The memory that these functions return may be freed on any thread, with or without a current context.

/// GPU memory that other processes can map. A GPU without VMM gets plain cudaMalloc memory instead.
std::shared_ptr<std::byte> allocateShareable(const Context& context, size_t bytes,
                                             HandleKind handles = HandleKind::descriptor);
/// The same for ncclMemAlloc. As in NCCL, the GPUs with the ordinals in `peers` can use it too, and so can NICs.
/// It has fabric handles if the GPU and its IMEX channel allow them.
std::shared_ptr<std::byte> allocateForUser(const Context& context, size_t bytes, std::span<const int> peers);
/// Zeroed GPU memory that a NIC can reach by GPUDirect RDMA, or null if the GPU has no such memory.
std::shared_ptr<std::byte> allocateForNic(const Context& context, size_t bytes);
/// Zeroed, pinned host memory, which the GPU reaches at the same address as the host. The host can still use it
/// after the context has ended, unless the GPU cannot pin ordinary memory in place.
std::shared_ptr<std::byte> allocatePinned(const Context& context, size_t bytes);

/// The size of a block from the functions above that is VMM memory, and 0 for any other, or for null.
size_t releasableBytes(const std::shared_ptr<std::byte>& block);
/// Frees such a block's memory and keeps its addresses. It does nothing to any other block.
void releaseMemory(const std::shared_ptr<std::byte>& block);
/// Puts new memory, which only its own GPU can use, behind a released block. It does nothing to any other block.
void restoreMemory(const std::shared_ptr<std::byte>& block);

}  // namespace braid::gpu
