// Finds the RDMA ports in sysfs. This needs no UCX, so a job without such ports never loads it.
#include <algorithm>
#include <filesystem>
#include <fstream>

#include "transport/network/ucx.hpp"

namespace braid {

std::vector<std::string> rdmaPorts(const Settings& settings, const std::vector<std::string>& nearest) {
  namespace fs = std::filesystem;
  std::vector<std::string> all;
  std::vector<std::string> near;
  if (settings.network.rdmaDisabled) return all;
  std::error_code absent;
  for (const auto& device : fs::directory_iterator(settings.topology.systemRoot + "/sys/class/infiniband", absent)) {
    const std::string name = device.path().filename();
    for (const auto& port : fs::directory_iterator(device.path() / "ports", absent)) {
      std::string state;
      std::getline(std::ifstream(port.path() / "state"), state);
      const std::string number = port.path().filename();
      int value = 0;
      std::from_chars(number.data(), number.data() + number.size(), value);
      if (trim(state) != "4: ACTIVE" || !settings.network.rdmaDevices.allows(name, value)) continue;
      all.push_back(text("{}:{}", name, value));
      if (std::ranges::count(nearest, name) > 0) near.push_back(all.back());
    }
  }
  if (!near.empty()) all = near;
  std::ranges::sort(all);
  return all;
}

}  // namespace braid
