// How a communicator's scratch memory is shared out among its links.
#pragma once

#include "plan/machine.hpp"

namespace braid {

using Routes = std::array<RouteCapacity, kRouteCount>;

Routes cpuRoutes(int ranks, int channels);
/// Stays within 30 MiB for up to 64 ranks.
Routes gpuRoutes(int ranks, int channels);

}  // namespace braid
