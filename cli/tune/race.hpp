// Times the automatic choice against every pair of an algorithm and a protocol. Each pair is forced, through NCCL_ALGO
// and NCCL_PROTO, in a communicator of its own.
#pragma once

#include "bench/sweep.hpp"
#include "tune/run.hpp"

namespace braid::tune {

/// Calls `onPoint` after each size. Throws, on every rank, if a result is wrong.
Run race(const bench::Options& options, bench::Team& team, bench::Workspace& workspace,
         const std::function<void(const Run&)>& onPoint);

}  // namespace braid::tune
