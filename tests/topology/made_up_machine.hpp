// Where the made-up machine's GPUs are, for both its sysfs and its NVML.
#pragma once

#include <cstdint>

namespace braid::test {

constexpr uint32_t kMadeUpGpus = 8;

/// Each GPU has a switch of its own, three buses before it, and a NIC on the bus after it.
constexpr uint32_t gpuBus(uint32_t gpu) { return 0x1a + 0x10 * gpu; }

}  // namespace braid::test
