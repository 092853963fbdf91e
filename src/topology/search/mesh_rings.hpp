// Splits a mesh into rings that use every one of its links.
//
// Where each GPU has d links out and d in, the links always fall into d permutations, each of which gives every GPU one
// successor. A permutation is a ring if it has a single loop. Annealing trades links between permutations until all do.
#pragma once

#include <cstdint>
#include <vector>

namespace braid::topology {

/// `links` counts them by sender and receiver. Each ring starts at GPU 0. Empty if the GPUs differ in their number of
/// links, or if no split is found in `trades` tries.
std::vector<std::vector<int>> splitIntoRings(const std::vector<std::vector<int>>& edges, int64_t trades);

}  // namespace braid::topology
