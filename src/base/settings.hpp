// Braid's settings, which come from environment variables. Each variable is declared once, as a row of the table in
// settings/table.cpp, which parses it into a field of Settings.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/log.hpp"
#include "base/settings/network.hpp"
#include "base/settings/row.hpp"
#include "base/settings/topology.hpp"

namespace braid {

enum class DeviceChoice : uint8_t { automatic, cpu, gpu };

struct DiagnosticSettings {
  log::Options log;
  // The times are in seconds.
  double initTimeout = 0;
  double peerTimeout = 0;
  double stallWarning = 0;  ///< 0 turns the warning off.
  double callTimeout = 0;   ///< 0 lets a call wait for ever.
  std::string traceFile;
};

struct Settings {
  DiagnosticSettings diagnostics;
  NetworkSettings network;
  TopologySettings topology;
  DeviceChoice device = DeviceChoice::automatic;
  std::string algorithms;
  std::string protocols;
  std::string costModel;
  int minChannels = 0;  ///< 0 leaves the choice to Braid, as it does for `maxChannels`.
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

/// The table, in the order in which its rows apply.
std::span<const SettingRow> settingRows();

/// An environment variable without surrounding blanks. Empty if the variable is unset.
std::string_view environmentValue(const char* name);

/// Reads the environment and configures the log from it. A bad value throws an error that names the variable.
Settings loadSettings();

/// Logs each variable of the table that is set. The first call also warns of misspelt ones, on standard error.
void logSettings();

/// A warning for each BRAID_* variable in the environment that is not in the table, naming the nearest that is.
std::vector<std::string> misspeltSettings();

}  // namespace braid
