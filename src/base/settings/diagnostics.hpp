// The settings for the log and the limits on waiting.
#pragma once

#include "base/log.hpp"
#include "base/settings/row.hpp"

namespace braid {

struct DiagnosticSettings {
  log::Options log;
  double initTimeout = 0;
};

std::span<const SettingRow> diagnosticRows();

}  // namespace braid
