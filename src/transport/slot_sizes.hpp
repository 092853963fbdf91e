// How a communicator's scratch memory is shared out among its links.
#pragma once

#include "base/settings.hpp"
#include "plan/machine.hpp"

namespace braid {

using Routes = std::array<RouteCapacity, kRouteCount>;

Routes cpuRoutes(int ranks, int channels);
/// Stays within 30 MiB for up to 64 ranks.
Routes gpuRoutes(int ranks, int channels);

/// Gives the machine its channels, no more than `channelLimit`, and its routes. All else must be set.
void sizeMachine(Machine& machine, int channelLimit, const Settings& settings);

/// A machine of equal hosts, joined by RDMA, for predictions.
Machine modelMachine(Fabric insideHost, int hosts, int ranksPerHost, const topology::Interconnect& wires,
                     int channelMultiple, const Settings& settings);

}  // namespace braid
