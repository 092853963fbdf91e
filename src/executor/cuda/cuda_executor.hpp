#pragma once

#include "executor/executor.hpp"
#include "transport/cuda/driver.hpp"

namespace braid::gpu {

std::unique_ptr<Executor> makeCudaExecutor(const Context& context, Connections connections, const Settings& settings);

}  // namespace braid::gpu
