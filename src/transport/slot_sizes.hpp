// Chooses a communicator's number of channels, and for each route (a family of links) the number and size of its slots.
// Every rank computes the same result. The sizes here suit caches: a CPU's, or the L2 of a GPU that ranks share. Where
// a topology tells of wires between GPUs, wire_windows.hpp then resizes them.
#pragma once

#include "base/settings.hpp"
#include "plan/machine.hpp"

namespace braid {

/// The mesh, fan, ring, tree and pair routes of CPU ranks. sizeMachine() adds the others where they are needed.
Routes cpuRoutes(int ranks, int channels);
/// The same routes for GPU ranks. They fit an arena of 30 MiB for up to 64 ranks. With `mayRunAhead`, few
/// channels get slots enough to hide a step's fence and its hop behind the next step.
Routes gpuRoutes(int ranks, int channels, bool mayRunAhead = false);

/// Sets the machine's channel counts, to at most `channelLimit`, and its routes. Its other fields must be set already.
void sizeMachine(Machine& machine, int channelLimit, const Settings& settings);

/// An imaginary machine of identical hosts joined by RDMA, for predicting plans and times without a communicator.
Machine modelMachine(Fabric insideHost, int hosts, int ranksPerHost, const topology::Interconnect& interconnect,
                     int channelMultiple, const Settings& settings);

}  // namespace braid
