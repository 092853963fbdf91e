// The registered buffers that this rank has mapped: its peers' buffers, and its own where they are parts of windows.
//
// A window has one part on each rank. All parts lie in one range of addresses, in rank order and a fixed stride apart.
// The stride is a multiple of 4 GiB, as NCCL's device headers expect.
#pragma once

#include <condition_variable>
#include <map>

#include "memory/gpu_memory.hpp"
#include "memory/peer_service.hpp"

namespace braid::gpu {

/// All functions are thread-safe, and need the rank's context to be current.
class PeerMappings {
 public:
  static constexpr size_t kStrideUnit = size_t{1} << 32;

  struct Mapped {
    std::byte* start = nullptr;
    size_t stride = 0;  ///< The window's stride; 0 if the memory was mapped outside any window's range.
  };

  PeerMappings(int ordinal, int ranks) : ordinal_(ordinal), ranks_(ranks) {}

  /// The first part of a window to arrive sets the stride. A part too large for it is mapped on its own.
  Mapped map(const PeerService::Request& part, const Allocation& memory);
  /// Holds the mapping of a ForeignMemory until unmap(). A suspend leaves it alone.
  void keep(int rank, uint64_t serial, std::shared_ptr<std::byte> foreign);
  /// Counts one rank's part of a window as arrived. Call it once for each part, also if that could not be mapped. Does
  /// nothing for window 0, which stands for a plain buffer.
  void countPart(uint64_t window);
  /// Waits until all parts of the window have been counted. This rank's own must have been.
  void awaitParts(uint64_t window, const Deadline& deadline);
  void unmap(int rank, uint64_t serial);
  /// For a suspend: unmaps every buffer, and keeps its addresses for remap().
  void unmapAll();
  /// Returns null for a buffer that was never mapped here, or has been deregistered.
  std::byte* remap(int rank, uint64_t serial, const Allocation& memory);
  void clear();

 private:
  struct Window {
    std::shared_ptr<AddressRange> addresses;
    size_t stride = 0;
    int parts = 0;
  };

  struct Held {
    std::shared_ptr<AddressRange> addresses;
    size_t offset = 0;
    size_t bytes = 0;
    bool isMapped = true;
  };

  const int ordinal_;
  const int ranks_;
  std::mutex mutex_;
  std::condition_variable completed_;
  std::map<uint64_t, Window> incomplete_;          ///< By number, the windows that still lack a part.
  std::map<std::pair<int, uint64_t>, Held> held_;  ///< By rank and serial.
  std::map<std::pair<int, uint64_t>, std::shared_ptr<std::byte>> foreign_;
};

}  // namespace braid::gpu
