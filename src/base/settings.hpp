// Every environment variable that Braid reads. Each is declared once, in the table in settings.cpp.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/log.hpp"

namespace braid {

enum class DeviceChoice : uint8_t { automatic, cpu, gpu };

struct Settings {
  log::Options log;
  DeviceChoice device = DeviceChoice::automatic;
  std::string algorithms;
  std::string protocols;
  int minChannels = 0;  ///< 0 leaves the choice to Braid, here and below.
  int maxChannels = 0;
  bool deterministic = false;
  bool p2pDisabled = false;
  bool graphMixing = false;
  std::optional<bool> blocking;
  std::optional<bool> gpuSharing;
  double initTimeout = 0;
  uint64_t firstSequence = 0;
};

struct SettingRow {
  const char* name;
  std::string_view type;
  std::string_view fallback;  ///< Empty if the variable does nothing when unset.
  std::string_view help;
  void (*apply)(Settings&, std::string_view value);
};

std::span<const SettingRow> settingRows();

/// Reads the environment and configures the log from it. A bad value throws an error that names the variable.
Settings loadSettings();

/// Logs each variable of the table that is set.
void logSettings();

}  // namespace braid
