// What one rank works out for all the ranks of its host, and sends them.
#pragma once

#include "topology/discovery/discovery.hpp"
#include "topology/interconnect.hpp"

namespace braid::topology {

struct HostRoutes {
  struct GpuRoutes {
    std::vector<Medium> media;  ///< By device.
    std::vector<int32_t> nets;  ///< By ring, as indices of `netNames`.
    bool gpuDirect = true;
    Cores cores;
  };

  /// False if the topology has nothing to say of the ranks' order: they are CPUs, say, or share the only GPU.
  bool isPlanned = false;
  bool standsIn = false;
  Interconnect interconnect;
  int32_t channelMultiple = 1;
  std::vector<int32_t> gpuOfRank;           ///< By the rank's place among its host's.
  std::vector<std::vector<int32_t>> rings;  ///< Orders of devices, as are the chains.
  std::vector<std::vector<int32_t>> chains;
  std::vector<GpuRoutes> gpus;
  std::vector<std::string> netNames;

  [[nodiscard]] std::vector<std::byte> encode() const;
  /// Throws if the bytes are not those of a host with so many ranks.
  static HostRoutes decode(std::span<const std::byte> bytes, size_t ranks);
};

struct HostJob {
  const Settings& settings;
  std::span<const RankOnGpu> ranks;  ///< This host's, in order.
  bool onGpus;
  int hosts;
  int host;  ///< Its number among them.
  bool writesDumps;
  bool hasGpuDirect = true;  ///< False if the network transport turned out to lack it.
};

/// Ranks that are CPUs, or that share a GPU, stand in for the GPUs of a whole topology file about another machine.
HostRoutes routeHost(const HostJob& job);

}  // namespace braid::topology
