#include "env.hpp"

#include <cstdio>
#include <cstdlib>

#include "base/settings.hpp"
#include "plan/fabric_constants.hpp"

namespace braid::cli {
namespace {

std::string describe(const SettingRow& row) {
  const char* variable = std::getenv(row.name);
  std::string_view given = trim(variable != nullptr ? variable : "");
  // The secret is hidden because people paste this listing into bug reports.
  if (!given.empty() && std::string_view(row.name) == "BRAID_SECRET") given = "(hidden)";
  const std::string_view fallback = row.fallback.empty() ? "unset" : row.fallback;
  return text("{}{}{}\n    {}\n    {}; default: {}; value: {}", row.name, given.empty() ? "" : "=", given, row.help,
              row.type, fallback, given.empty() ? fallback : given);
}

}  // namespace

void printSettings() {
  for (const SettingRow& row : settingRows()) std::puts(describe(row).c_str());
  std::fflush(stdout);
  for (const std::string& warning : misspeltSettings()) std::fprintf(stderr, "braid: %s\n", warning.c_str());
  for (const SettingRow& row : settingRows()) {
    const char* variable = std::getenv(row.name);
    Settings parsed;
    try {
      if (variable != nullptr && !trim(variable).empty()) row.apply(parsed, trim(variable));
    } catch (const Error& error) {
      fail(error.code(), "{}={}: {}", row.name, variable, error.what());
    }
    withOverrides({}, parsed.costModel);  // The settings table does not parse BRAID_COST_MODEL, so check it here.
  }
}

}  // namespace braid::cli
