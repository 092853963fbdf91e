#pragma once

#include "executor/executor.hpp"
#include "transport/cuda/driver.hpp"
#include "transport/cuda/peer_service.hpp"

namespace braid::gpu {

std::unique_ptr<Executor> makeCudaExecutor(const Context& context, Connections connections,
                                           std::shared_ptr<PeerService> service, const Settings& settings);

}  // namespace braid::gpu
