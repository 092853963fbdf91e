// Reads and writes rings and trees in the format of NCCL's graph file (NCCL_GRAPH_FILE).
#pragma once

#include "topology/formats/xml.hpp"
#include "topology/search/host_plan.hpp"

namespace braid::topology {

/// Puts the file's rings and trees into the plan, without checking them against the edges' bandwidth. A graph for more
/// GPUs than the plan has is skipped and left to the search, since a job's smaller communicators see the same file.
/// Throws, with the line, for any other channel that does not match the machine.
void adoptGraphs(const XmlElement& graphs, HostPlan& plan);

std::string formatGraphs(const HostPlan& plan);

}  // namespace braid::topology
