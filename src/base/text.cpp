#define FMT_HEADER_ONLY
#include "base/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace braid {

std::string formatErased(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

bool equalsIgnoringCase(std::string_view left, std::string_view right) {
  // std::tolower depends on the application's locale, which must not change what a setting means.
  const auto lower = [](char letter) { return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter; };
  return std::ranges::equal(left, right, {}, lower, lower);
}

std::string_view trim(std::string_view value) {
  constexpr std::string_view kBlanks = " \t\r\n";
  const size_t first = value.find_first_not_of(kBlanks);
  if (first == std::string_view::npos) return {};
  return value.substr(first, value.find_last_not_of(kBlanks) - first + 1);
}

std::vector<std::string_view> split(std::string_view value, char separator) {
  std::vector<std::string_view> parts;
  while (!value.empty()) {
    const size_t end = std::min(value.find(separator), value.size());
    if (const auto part = trim(value.substr(0, end)); !part.empty()) parts.push_back(part);
    value.remove_prefix(std::min(end + 1, value.size()));
  }
  return parts;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  return fmt::format("{}", fmt::join(parts, separator));
}

std::string formatRanks(const std::vector<int>& ranks) {
  std::vector<std::string> runs;
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last - first < 2) last = first;
    runs.push_back(last == first ? text("{}", ranks[first]) : text("{}-{}", ranks[first], ranks[last]));
    first = last + 1;
  }
  return join(runs, ",");
}

std::string formatBytes(uint64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return text("{:.4g} {}", value, kUnits[unit]);
}

}  // namespace braid
