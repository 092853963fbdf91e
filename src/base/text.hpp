// Formatting and small string helpers.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace braid {

/// The only function that instantiates fmt's formatter. Other files then need only fmt's small core header, and Braid
/// needs no fmt library at link time.
std::string formatErased(fmt::string_view pattern, fmt::format_args arguments);

/// Formats as fmt::format does.
template <class... Args>
std::string text(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  return formatErased(pattern, fmt::make_format_args(arguments...));
}

bool equalsIgnoringCase(std::string_view left, std::string_view right);
std::string_view trim(std::string_view value);
/// The trimmed, non-empty parts between separators.
std::vector<std::string_view> split(std::string_view value, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);
/// Sorted numbers with runs folded, as in "0-3,7".
std::string formatRanks(const std::vector<int>& ranks);
/// As in "512 B" or "1.5 MiB".
std::string formatBytes(uint64_t bytes);

}  // namespace braid
