// What the rest of Braid needs to know of the hardware, once the search has run.
#pragma once

#include <cstdint>

namespace braid::topology {

/// How two GPUs of one host should exchange data.
enum class Medium : uint8_t { peerMemory, hostMemory, network };

/// Bandwidths are in GB/s and in one direction. 0 means unknown.
struct Interconnect {
  bool allowsDirect = true;     ///< Whether every pair of a host's GPUs is well connected.
  bool allNvlink = true;        ///< Whether no pair of a host's GPUs needs PCIe. LL128 needs that.
  double ringBandwidth = 0;     ///< Of all rings together, their way through the NICs included.
  double treeBandwidth = 0;     ///< Of all trees together, on each edge and in each direction.
  double directBandwidth = 0;   ///< What a GPU can send while all of its host's GPUs send to all.
  double networkBandwidth = 0;  ///< Of all the NICs that a host's rings use.
};

}  // namespace braid::topology
