#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/settings.hpp"

namespace braid {
namespace {

int parseFamily(std::string_view value) {
  if (equalsIgnoringCase(value, "AF_INET")) return AF_INET;
  if (equalsIgnoringCase(value, "AF_INET6")) return AF_INET6;
  fail(ncclInvalidArgument, "expected AF_INET or AF_INET6");
}

NetworkChoice parseNetwork(std::string_view value) {
  if (equalsIgnoringCase(value, "Socket")) return NetworkChoice::tcp;
  if (equalsIgnoringCase(value, "UCX") || equalsIgnoringCase(value, "IB")) return NetworkChoice::ucx;
  fail(ncclInvalidArgument, "expected Socket, UCX or IB");
}

using Row = SettingRow;
using Value = std::string_view;

constexpr std::array kRows{
    Row{"NCCL_SOCKET_IFNAME", "list", "",
        "The network interfaces to use, by prefix; = matches whole names, ^ excludes.",
        [](Settings& s, Value value) { s.network.interfaces = NameFilter(value, false); }},
    Row{"NCCL_SOCKET_FAMILY", "AF_INET or AF_INET6", "", "Use only IPv4, or only IPv6.",
        [](Settings& s, Value value) { s.network.family = parseFamily(value); }},
    Row{"NCCL_COMM_ID", "host:port", "", "Where rank 0 listens, so that each rank can make the unique id for itself.",
        [](Settings& s, Value value) { s.network.rootAddress = HostAndPort::parse(value); }},
    Row{"BRAID_SECRET", "text", "", "What ranks must know to join a job that meets at a fixed port.",
        [](Settings& s, Value value) { s.network.secret = value; }},
    Row{"NCCL_HOSTID", "text", "", "Ranks with different values count as being on different hosts.",
        [](Settings& s, Value value) { s.network.hostId = value; }},
    Row{"NCCL_SHM_DISABLE", "0 or 1", "0", "Use the network where ranks would share host memory.",
        [](Settings& s, Value value) { s.network.sharedMemoryDisabled = parseSwitch(value); }},
    Row{"NCCL_NET", "Socket, UCX or IB", "",
        "The transport between hosts; if unset, UCX where it finds an RDMA device.",
        [](Settings& s, Value value) { s.network.choice = parseNetwork(value); }},
    Row{"NCCL_IB_HCA", "list", "", "The RDMA devices to use, as prefix or prefix:port; = and ^ as above.",
        [](Settings& s, Value value) { s.network.rdmaDevices = NameFilter(value, true); }},
    Row{"NCCL_IB_DISABLE", "0 or 1", "0", "Use no RDMA device.",
        [](Settings& s, Value value) { s.network.rdmaDisabled = parseSwitch(value); }},
    Row{"NCCL_NSOCKS_PERTHREAD", "number", "",
        "Times NCCL_SOCKET_NTHREADS, the sockets that large messages to a peer use.",
        [](Settings& s, Value value) { s.network.socketsPerThread = parseNumber(value, 0, 1024); }},
    Row{"NCCL_SOCKET_NTHREADS", "number", "", "The threads, up to 4, that serve a GPU rank's sockets.",
        [](Settings& s, Value value) { s.network.socketThreads = parseNumber(value, 0, 1024); }},
    Row{"BRAID_ALWAYS_PROXY", "0 or 1", "0", "For tests: CPU ranks leave the network to a thread, as GPU ranks do.",
        [](Settings& s, Value value) { s.network.alwaysProxies = parseSwitch(value); }},
};

}  // namespace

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
    // A rail and a plane may follow the port.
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

std::span<const SettingRow> networkRows() { return kRows; }

}  // namespace braid
