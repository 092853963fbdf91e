// How the stand-ins for the `multimem` instructions find the memory behind a multicast address on a real GPU.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

namespace braid::simulated {

constexpr int kMostTeamGpus = 72;
constexpr size_t kMostMulticastRanges = 128;

struct MulticastRange {
  const std::byte* start;
  size_t bytes;
  int copyCount;
  std::array<std::byte*, kMostTeamGpus> copies;
};

/// It only grows, since kernels read it meanwhile. Of two ranges that hold an address, the later one counts.
struct MulticastTable {
  int count;
  std::array<MulticastRange, kMostMulticastRanges> ranges;
};

/// Where the table lies in the real GPU's memory.
MulticastTable* findMulticastTable();
/// The kernel that stands in for the library's Nvls or NvlsTrial.
const void* nvlsStandIn(std::string_view name);

}  // namespace braid::simulated
