#include "base/settings/network.hpp"

#include <algorithm>

#include "base/settings/row.hpp"

namespace braid {

NameFilter::NameFilter(std::string_view list, bool takesPorts) : text_(list) {
  const auto take = [&](char sign) {
    const bool found = list.starts_with(sign);
    if (found) list.remove_prefix(1);
    return found;
  };
  excludes_ = take('^');
  isExact_ = take('=');
  for (std::string_view entry : split(list, ',')) {
    if (isExact_ && entry.starts_with('=')) entry.remove_prefix(1);
    const size_t colon = takesPorts ? entry.find(':') : std::string_view::npos;
    // NCCL allows further fields after the port (a rail and a plane), which Braid ignores.
    if (colon != std::string_view::npos) entry = entry.substr(0, entry.find(':', colon + 1));
    entries_.push_back({std::string(entry.substr(0, colon)),
                        colon >= entry.size() - 1 ? 0 : parseNumber(entry.substr(colon + 1), 1, 255)});
  }
  if (entries_.empty()) fail(ncclInvalidArgument, "expected names, separated by commas");
}

bool NameFilter::allows(std::string_view name, int port) const {
  const auto matches = [&](const Entry& entry) {
    return (isExact_ ? name == entry.name : name.starts_with(entry.name)) && (entry.port == 0 || entry.port == port);
  };
  return empty() || std::ranges::any_of(entries_, matches) != excludes_;
}

HostAndPort HostAndPort::parse(std::string_view value) {
  const size_t colon = value.rfind(':');
  std::string_view host = value.substr(0, colon);
  const bool isBracketed = host.starts_with('[') && host.ends_with(']');
  if (isBracketed) host = host.substr(1, host.size() - 2);
  if (colon == std::string_view::npos || host.empty() || (!isBracketed && host.find(':') != std::string_view::npos)) {
    fail(ncclInvalidArgument, "expected host:port, or [address]:port for IPv6");
  }
  return {std::string(host), parseNumber<uint16_t>(value.substr(colon + 1), 1, UINT16_MAX)};
}

}  // namespace braid
