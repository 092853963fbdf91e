// GPU memory as virtual-memory handles. Unlike CUDA IPC memory, it stays valid for its importers after its exporter
// has freed it or died.
#pragma once

#include "base/descriptor.hpp"
#include "transport/cuda/driver.hpp"

namespace braid::gpu {

/// Owns a reference to physical memory.
class Allocation {
 public:
  /// What sizes must be multiples of.
  static size_t granularity(int ordinal);
  static bool isSupported(const Context& context);

  Allocation(int ordinal, size_t bytes);
  /// Imports what another rank shared.
  explicit Allocation(const Descriptor& shared);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  [[nodiscard]] Descriptor share() const;
  [[nodiscard]] CUmemGenericAllocationHandle handle() const { return handle_; }

 private:
  const Driver& driver_ = driver();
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

  const Driver& driver_ = driver();
  CUdeviceptr start_ = 0;
  size_t bytes_;
  std::vector<Mapped> mapped_;
};

}  // namespace braid::gpu
