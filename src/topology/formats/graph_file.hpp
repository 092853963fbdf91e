// Rings and trees in NCCL's graph file.
#pragma once

#include "topology/formats/xml.hpp"
#include "topology/search/host_plan.hpp"

namespace braid::topology {

/// Takes the file's rings and trees as they are. Those for more GPUs than the plan has are left to the search, since a
/// job's smaller communicators see the same file. Throws, with the line, for any other channel that does not fit.
void adoptGraphs(const XmlElement& graphs, HostPlan& plan);

std::string formatGraphs(const HostPlan& plan);

}  // namespace braid::topology
