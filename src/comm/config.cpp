#include "comm/config.hpp"

#include "base/log.hpp"

namespace braid {

std::unique_ptr<Device> openDevice(const Placement& placement, const Settings& settings) {
  const DeviceChoice choice = placement.choice == DeviceChoice::automatic ? settings.device : placement.choice;
  if (choice == DeviceChoice::cpu) return openCpu();
  const std::string obstacle = whyNoGpu();
  if (obstacle.empty()) return openGpu(placement.gpu ? *placement.gpu : currentGpu());
  if (choice == DeviceChoice::gpu) fail(ncclUnhandledCudaError, "a GPU was asked for, but {}", obstacle);
  log::info(log::kInit, "running on CPUs, since {}", obstacle);
  return openCpu();
}

}  // namespace braid
