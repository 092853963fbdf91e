// Braid's settings, which come from environment variables and NCCL's configuration files. Each variable is declared
// once, as a row of the table in settings/table.cpp, which parses it into a field of Settings.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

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
  uint64_t linkBytes = 0;  ///< Of all a link's Simple areas; 0 leaves the choice to Braid.
  bool deterministic = false;
  double localDelayMicroseconds = 0;
  bool singleCopy = false;
  bool p2pDisabled = false;
  bool nvlsDisabled = false;
  bool graphMixing = false;
  bool kernelOnlyGraphs = false;
  bool registersLegacyMemory = false;
  bool fusionDisabled = false;
  uint64_t fusionBytes = 0;
  uint64_t fusionMicroseconds = 0;
  std::optional<bool> blocking;
  std::optional<bool> gpuSharing;
  uint64_t firstSequence = 0;
};

/// The table, in the order in which its rows apply.
std::span<const SettingRow> settingRows();

/// A variable from the environment, or else from NCCL's configuration files, without surrounding blanks. Empty if the
/// variable is unset.
std::string_view environmentValue(const char* name);

/// The whole names and the values of the variables that are set, in either place, and start with `prefix`. Sorted.
std::vector<std::pair<std::string, std::string>> settingsWithPrefix(std::string_view prefix);

/// Copies the files' variables into the environment where it lacks them, as NCCL does, for a plugin that calls getenv.
/// Changing the environment is not safe beside other threads, so call this only when a plugin is about to be loaded.
void exportFileSettings();

/// Reads the variables and configures the log from them. A bad NCCL_* value draws one warning and the default holds. A
/// bad BRAID_* value throws an error that names the variable.
Settings loadSettings();

/// Logs each variable that is set, and whether it is ignored. Also warns of misspelt ones, once.
void logSettings();

/// A warning for each BRAID_* variable that is set and is not in the table, naming the nearest that is.
std::vector<std::string> misspeltSettings();

}  // namespace braid
