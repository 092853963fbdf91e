// The registered buffers that this rank has mapped: its peers', and its own as parts of windows.
//
// All parts of a window lie in one range of addresses, a whole number of 4 GiB apart, as NCCL's device headers expect.
#pragma once

#include <condition_variable>
#include <map>

#include "memory/gpu_memory.hpp"
#include "memory/peer_service.hpp"

namespace braid::gpu {

/// Any thread may use it, with the context current.
class PeerMappings {
 public:
  static constexpr size_t kStrideUnit = size_t{1} << 32;

  struct Mapped {
    std::byte* start = nullptr;
    size_t stride = 0;  ///< 0 unless it is in its window's range.
  };

  PeerMappings(int ordinal, int ranks) : ordinal_(ordinal), ranks_(ranks) {}

  Mapped map(const PeerService::Request& part, const Allocation& memory);
  /// Each rank's part of a window must be counted once, mapped or not.
  void countPart(uint64_t window);
  /// For the windows up to this one.
  void awaitParts(uint64_t window, const Deadline& deadline);
  void unmap(int rank, uint64_t serial);
  void clear();

 private:
  struct Window {
    std::shared_ptr<AddressRange> addresses;
    size_t stride = 0;
    int parts = 0;
  };

  const int ordinal_;
  const int ranks_;
  std::mutex mutex_;
  std::condition_variable completed_;
  std::map<uint64_t, Window> incomplete_;
  std::map<std::pair<int, uint64_t>, std::shared_ptr<AddressRange>> held_;
};

}  // namespace braid::gpu
