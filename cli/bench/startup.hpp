// `braid bench --startup`: the time and memory that making a communicator takes.
#pragma once

#include "bench/sweep.hpp"

namespace braid::bench {

/// For each library, makes a first communicator, further ones and one-rank ones, each used once. Rank 0 prints the time
/// and the memory that a rank took for each.
void measureStartup(std::span<const std::string> paths, Team& team, Workspace& workspace);

}  // namespace braid::bench
