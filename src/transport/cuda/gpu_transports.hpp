// The two ways in which GPU ranks of one host reach each other. Destroy them with their context current.
#pragma once

#include <vector>

#include "driver/driver.hpp"
#include "transport/transport.hpp"

namespace braid::gpu {

/// Arenas in GPU memory. `barred` marks, by rank, the peers whose GPU this one is known not to reach.
std::unique_ptr<Transport> makePeerMemoryTransport(const Context& context, std::vector<bool> barred);

/// Arenas in shared host memory, which every GPU reaches.
std::unique_ptr<Transport> makePinnedHostTransport(const Context& context);

}  // namespace braid::gpu
