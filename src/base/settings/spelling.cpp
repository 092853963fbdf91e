#include "base/settings/spelling.hpp"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <numeric>

#include "base/settings.hpp"

namespace braid {
namespace {

/// The fewest letters to add, drop or change, in any letter case.
size_t editDistance(std::string_view given, std::string_view known) {
  std::vector<size_t> row(known.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char letter : given) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t changed = diagonal + (std::toupper(letter) == known[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({changed, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

std::string_view afterPrefix(std::string_view name) { return name.substr(name.find('_') + 1); }

}  // namespace

std::vector<std::string> misspeltSettings() {
  std::vector<std::string> warnings;
  const auto rows = settingRows();
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view whole = *entry;
    const std::string_view name = whole.substr(0, whole.find('='));
    const bool isOurs = name.starts_with("BRAID_") && !name.starts_with("BRAID_TEST_");
    if (!isOurs || std::ranges::any_of(rows, [&](const SettingRow& row) { return row.name == name; })) continue;
    // Without the prefixes, so that BRAID_DEBUG leads to NCCL_DEBUG.
    const SettingRow& nearest = *std::ranges::min_element(
        rows, {}, [&](const SettingRow& row) { return editDistance(afterPrefix(name), afterPrefix(row.name)); });
    warnings.push_back(text("{} is not a setting and is ignored; the nearest is {}", name, nearest.name));
  }
  return warnings;
}

}  // namespace braid
