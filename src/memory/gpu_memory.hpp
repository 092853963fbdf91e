// GPU memory as virtual-memory handles. Unlike CUDA IPC memory, it stays valid for its importers after its exporter
// has freed it or died.
#pragma once

#include "base/descriptor.hpp"
#include "driver/driver.hpp"

namespace braid::gpu {

/// Owns a reference to physical memory.
class Allocation {
 public:
  /// What sizes must be multiples of.
  static size_t granularity(int ordinal);
  static bool isSupported(const Context& context);

  /// The memory that is mapped at `start`, and its size.
  static std::pair<std::unique_ptr<Allocation>, size_t> behind(std::byte* start);

  Allocation(int ordinal, size_t bytes, bool forNic = false);
  /// Imports what another rank shared.
  explicit Allocation(const Descriptor& shared);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  [[nodiscard]] Descriptor share() const;
  [[nodiscard]] CUmemGenericAllocationHandle handle() const { return handle_; }

 private:
  Allocation() = default;

  CUmemGenericAllocationHandle handle_ = 0;
};

/// Owns a range of GPU addresses and all that is mapped in it. A mapping keeps its allocation alive.
class AddressRange {
 public:
  explicit AddressRange(size_t bytes);
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange();

  /// Maps the first `bytes` of the allocation for GPU `ordinal`, and returns their address.
  std::byte* map(size_t offset, const Allocation& allocation, size_t bytes, int ordinal);
  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(start_); }  // NOLINT(*-int-to-ptr)

 private:
  struct Mapped {
    size_t offset;
    size_t bytes;
  };

  CUdeviceptr start_ = 0;
  size_t bytes_;
  std::vector<Mapped> mapped_;
};

// Any thread may drop what these return.

/// GPU memory that other processes can map, if the GPU has such memory.
std::shared_ptr<std::byte> allocateShareable(const Context& context, size_t bytes);
/// Zeroed GPU memory that a NIC can reach, or null.
std::shared_ptr<std::byte> allocateForNic(const Context& context, size_t bytes);
/// Zeroed host memory that the GPU reaches at the same address.
std::shared_ptr<std::byte> allocatePinned(const Context& context, size_t bytes);

}  // namespace braid::gpu
