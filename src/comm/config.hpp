// What a program asks of a new communicator. The environment overrides it, as in NCCL.
#pragma once

#include <optional>

#include "executor/executor.hpp"

namespace braid {

struct Config {
  bool blocking = true;
  int minChannels = 0;  ///< 0 leaves the choice to Braid, here and below.
  int maxChannels = 0;
};

struct Placement {
  DeviceChoice choice = DeviceChoice::automatic;  ///< Automatic defers to BRAID_DEVICE.
  std::optional<int> gpu;                         ///< Empty means the calling thread's current one.
};

std::unique_ptr<Device> openDevice(const Placement& placement, const Settings& settings);

/// The deadline of a wait in init, split, shrink or grow: BRAID_INIT_TIMEOUT, or as soon as `cancel` holds an error.
inline Deadline initDeadline(const Settings& settings, const FirstError& cancel) {
  return Deadline(Seconds(settings.diagnostics.initTimeout), &cancel);
}

}  // namespace braid
