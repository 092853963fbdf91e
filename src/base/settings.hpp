// Every environment variable that Braid reads. Each is declared once, in one table whose parts are in settings.cpp and
// settings/.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/settings/diagnostics.hpp"
#include "base/settings/network.hpp"
#include "base/settings/topology.hpp"

namespace braid {

enum class DeviceChoice : uint8_t { automatic, cpu, gpu };

struct Settings {
  DiagnosticSettings diagnostics;
  NetworkSettings network;
  TopologySettings topology;
  DeviceChoice device = DeviceChoice::automatic;
  std::string algorithms;
  std::string protocols;
  std::string costModel;
  int minChannels = 0;  ///< 0 leaves the choice to Braid, here and below.
  int maxChannels = 0;
  bool deterministic = false;
  bool p2pDisabled = false;
  bool graphMixing = false;
  bool fusionDisabled = false;
  uint64_t fusionBytes = 0;
  uint64_t fusionMicroseconds = 0;
  std::optional<bool> blocking;
  std::optional<bool> gpuSharing;
  uint64_t firstSequence = 0;
};

std::span<const SettingRow> settingRows();

/// Reads the environment and configures the log from it. A bad value throws an error that names the variable.
Settings loadSettings();

/// Logs each variable of the table that is set. The first call also warns of misspelt ones, on standard error.
void logSettings();

}  // namespace braid
