// Makes a GPU rank's executor, which takes over the rank's connections and its peer service.
#pragma once

#include "driver/driver.hpp"
#include "executor/executor.hpp"
#include "memory/peer_service.hpp"

namespace braid::gpu {

ExecutorParts makeCudaExecutor(const Context& context, Connections connections, std::shared_ptr<PeerService> service,
                               const Settings& settings);

}  // namespace braid::gpu
