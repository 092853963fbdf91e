// Describes a host in NCCL's terms, from the topology file, sysfs and NVML. The file wins for what it gives.
#pragma once

#include <span>

#include "base/settings.hpp"
#include "topology/discovery/nvml.hpp"
#include "topology/formats/xml.hpp"
#include "topology/search/graph.hpp"

namespace braid::topology {

struct TopologyXml {
  XmlElement system{.name = "system", .attributes = {{"version", "1"}}};
  std::vector<std::string> warnings;

  /// With the warnings.
  [[nodiscard]] Graph graph() const;
};

/// NCCL_TOPO_FILE, or the file that NVIDIA's topology service provides, as it is. Empty if there is neither.
TopologyXml readTopologyFile(const Settings& settings);

struct RankOnGpu {
  int rank;
  GpuFacts gpu;
};

/// Adds the ranks' GPUs and this machine's ports, and drops what is neither.
void complete(TopologyXml& xml, std::span<const RankOnGpu> ranks, const Settings& settings);

/// A whole file as it is; else this machine with all its GPUs, if the file's hints, if any, are about it.
TopologyXml describeMachine(const Settings& settings);

}  // namespace braid::topology
