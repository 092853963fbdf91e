// Splits a mesh of GPUs into rings that use every one of its NVLinks.
//
// If each GPU has d NVLinks out and d in, the NVLinks can always be split into d permutations, each of which gives
// every GPU one successor. A permutation is a ring if it has a single loop (cycle). Simulated annealing trades NVLinks
// between pairs of permutations until all are rings.
#pragma once

#include <cstdint>
#include <vector>

namespace braid::topology {

/// `edges[from][to]` is the number of rings that may take that hop. Each ring starts at GPU 0. The result is empty if
/// the GPUs differ in degree, or if no split is found within `trades` tries.
std::vector<std::vector<int>> splitIntoRings(const std::vector<std::vector<int>>& edges, int64_t trades);

}  // namespace braid::topology
