// Finds the RDMA ports in sysfs. This needs no UCX, so a job without such ports never loads it.
#include <algorithm>
#include <filesystem>
#include <fstream>

#include "transport/network/ucx.hpp"

namespace braid {
namespace {

struct RdmaPort {
  std::string device;
  int number = 0;
  bool isActive = false;

  [[nodiscard]] std::string name() const { return text("{}:{}", device, number); }
};

std::filesystem::path rdmaFolder(const Settings& settings) {
  return settings.topology.systemRoot + "/sys/class/infiniband";
}

std::filesystem::path folderOfPort(const Settings& settings, std::string_view port) {
  const size_t colon = port.rfind(':');
  return rdmaFolder(settings) / port.substr(0, colon) / "ports" / port.substr(colon + 1);
}

std::string firstLineOf(const std::filesystem::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return std::string(trim(line));
}

std::vector<RdmaPort> listRdmaPorts(const Settings& settings) {
  std::vector<RdmaPort> ports;
  std::error_code absent;
  for (const auto& device : std::filesystem::directory_iterator(rdmaFolder(settings), absent)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", absent)) {
      const std::string number = port.path().filename();
      int value = 0;
      std::from_chars(number.data(), number.data() + number.size(), value);
      ports.push_back({device.path().filename(), value, firstLineOf(port.path() / "state") == "4: ACTIVE"});
    }
  }
  std::ranges::sort(ports, {}, &RdmaPort::name);
  return ports;
}

}  // namespace

std::vector<std::string> rdmaPorts(const Settings& settings, const std::vector<std::string>& nearest) {
  std::vector<std::string> all;
  std::vector<std::string> near;
  if (settings.network.rdmaDisabled) return all;
  for (const RdmaPort& port : listRdmaPorts(settings)) {
    if (!port.isActive || !settings.network.rdmaDevices.allows(port.device, port.number)) continue;
    all.push_back(port.name());
    if (std::ranges::count(nearest, port.device) > 0) near.push_back(port.name());
  }
  return near.empty() ? all : near;
}

std::string whyNoRdmaPort(const Settings& settings) {
  std::vector<std::string> active;
  std::vector<std::string> down;
  for (const RdmaPort& port : listRdmaPorts(settings)) (port.isActive ? active : down).push_back(port.name());
  if (!active.empty()) {
    return text("NCCL_IB_HCA={} allows none of its active RDMA ports; name one of {}",
                settings.network.rdmaDevices.text(), join(active, ", "));
  }
  return down.empty() ? "" : text("its RDMA ports ({}) are down; bring one up", join(down, ", "));
}

bool isInfiniBand(const Settings& settings, std::string_view port) {
  return firstLineOf(folderOfPort(settings, port) / "link_layer") == "InfiniBand";
}

std::string partitionKey(const Settings& settings, std::string_view port, std::string_view index) {
  std::string key = firstLineOf(folderOfPort(settings, port) / "pkeys" / index);
  if (key.empty() || key == "0x0000") fail(ncclSystemError, "{} has no partition key at NCCL_IB_PKEY={}", port, index);
  return key;
}

}  // namespace braid
