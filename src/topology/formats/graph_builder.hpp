// Builds the hardware graph from the elements of a topology file, with NCCL's rules and nominal bandwidths.
#pragma once

#include <map>

#include "topology/formats/xml.hpp"
#include "topology/search/graph.hpp"

namespace braid::topology {

/// The XML element that describes each GPU, by the GPU's node.
using GpuElements = std::map<int, const XmlElement*>;

/// Missing facts get defaults. Throws, with the file and line, for a value that makes no sense.
Graph buildGraph(const XmlElement& system, GpuElements* gpuElements = nullptr);

}  // namespace braid::topology
