// The settings for the log and the limits on waiting.
#pragma once

#include "base/log.hpp"
#include "base/settings/row.hpp"

namespace braid {

struct DiagnosticSettings {
  log::Options log;
  double initTimeout = 0;  ///< In seconds, here and below.
  double peerTimeout = 0;
  double stallWarning = 0;  ///< 0 is never, here and below.
  double callTimeout = 0;
  std::string traceFile;
};

std::span<const SettingRow> diagnosticRows();

}  // namespace braid
