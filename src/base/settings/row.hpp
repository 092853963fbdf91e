// One row of the settings table, and the parser for numbers.
#pragma once

#include <charconv>
#include <string_view>

#include "base/error.hpp"

namespace braid {

struct Settings;

struct SettingRow {
  const char* name;
  std::string_view type;
  std::string_view fallback;  ///< The default. Empty if the variable does nothing when unset.
  std::string_view help;
  void (*apply)(Settings&, std::string_view value);
};

/// Parses all of `value`, or throws an error that gives the allowed range.
template <class T>
T parseNumber(std::string_view value, T least, T most) {
  T number{};
  const auto [end, problem] = std::from_chars(value.begin(), value.end(), number);
  const bool inRange = number >= least && number <= most;
  if (problem != std::errc{} || end != value.end() || !inRange) {
    fail(ncclInvalidArgument, "expected a number from {} to {}", least, most);
  }
  return number;
}

}  // namespace braid
