// What holds the GPUs' memory and runs their kernels: the host, or one real GPU. The rest of the simulated driver has
// checked each request against CUDA's rules before it arrives here, and holds the driver's lock.
#pragma once

#include <cuda.h>

#include <memory>
#include <span>

#include "base/descriptor.hpp"
#include "simulated/gpu/grid.hpp"

namespace braid::simulated {

constexpr size_t kGranularity = size_t{2} << 20;

struct MemoryFacts {
  size_t bytes = 0;
  int gpu = 0;  ///< Its index in the machine.
  bool isRdmaCapable = false;
};

/// A piece of physical memory. Its descriptor tells any process the same facts.
struct Memory : MemoryFacts {
  Descriptor file;
  std::shared_ptr<const CUmemGenericAllocationHandle> onRealGpu;
};

/// An address, with the memory that is mapped there, or null if that is the host's.
struct Place {
  std::byte* address;
  std::shared_ptr<const Memory> memory;
};

class Backend {
 public:
  virtual ~Backend() = default;

  /// Memory that is not shared may have no descriptor.
  virtual Memory create(const MemoryFacts& facts, bool isShared) = 0;
  /// The result has no file if the descriptor is not that of a Memory.
  virtual Memory import(int descriptor) = 0;
  /// A copy of another process's descriptor. It is empty if that has been closed.
  virtual Descriptor borrow(int process, int descriptor) = 0;

  virtual std::byte* reserve(size_t bytes) = 0;
  /// Nothing may be mapped there.
  virtual void release(std::span<std::byte> range) = 0;
  virtual void map(std::span<std::byte> range, const Memory& memory) = 0;
  virtual void unmap(std::span<std::byte> range) = 0;
  /// Lets kernels reach host memory at its own address, until it is unpinned.
  virtual void pin(std::span<std::byte> range) = 0;
  virtual void unpin(std::byte* start) = 0;

  virtual void copy(const Place& to, const Place& from, size_t bytes) = 0;
  virtual void fill(const Place& to, int value, size_t bytes) = 0;

  /// Under programmatic dependent launch, `previous` is the kernel before it in its stream. Otherwise it is null.
  virtual std::shared_ptr<device::Execution> start(const device::Launch& launch, const device::Execution* previous) = 0;
  virtual void noteKernelsRun(bool doRun) = 0;
  /// How many multiprocessors each simulated GPU may use without starving another.
  [[nodiscard]] virtual int mostMultiprocessors() const = 0;
  /// The architecture for which the kernels were compiled, such as 90.
  [[nodiscard]] virtual int ptxVersion() const = 0;
};

Backend& hostBackend();
Backend& realGpuBackend();
/// The one that SIMULATED_CUDA_KERNELS chooses.
Backend& backend();

/// Maps all of a memory at new addresses.
inline std::span<std::byte> mapAnywhere(const Memory& memory) {
  const std::span range(backend().reserve(memory.bytes), memory.bytes);
  backend().map(range, memory);
  return range;
}

inline void unmapAndRelease(std::span<std::byte> range) {
  backend().unmap(range);
  backend().release(range);
}

}  // namespace braid::simulated
