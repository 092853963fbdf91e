#include "setting_checks.hpp"

#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "base/settings/sources.hpp"
#include "base/spelling.hpp"
#include "plan/enabled_algorithms.hpp"
#include "plan/fabric_constants.hpp"
#include "topology/discovery/sysfs.hpp"
#include "topology/formats/xml.hpp"

namespace braid::cli {
namespace {

void checkNames(std::vector<SettingProblem>& problems) {
  for (const std::string& warning : misspeltSettings())
    problems.push_back({warning.substr(0, warning.find(' ')), warning});
  for (const Variable& variable : ignoredSettings()) {
    // NCCL has hundreds of variables, and some differ by only two letters, as NCCL_IB_TC and NCCL_IB_SL do.
    for (const SettingRow& row : settingRows()) {
      if (editDistance(variable.name, row.name) > 1) continue;
      problems.push_back(
          {variable.name, text("{} is not a setting and is ignored; the nearest is {}", variable.name, row.name)});
    }
  }
}

/// People append to a configuration file and expect the last line to win, as it would in a shell.
void checkRepeatedLines(std::vector<SettingProblem>& problems) {
  const auto fileOf = [](const std::string& origin) { return origin.substr(0, origin.rfind(':')); };
  for (const Variable& line : overriddenVariables()) {
    const std::string winner = originOf(line.name.c_str());
    if (fileOf(winner) != fileOf(line.origin)) continue;
    problems.push_back(
        {line.name, text("{} at {} is ignored, since {} sets it first", line.name, line.origin, winner)});
  }
}

/// The names of `nets` if the filter allows none of them, and otherwise nothing.
std::optional<std::string> namesIfAllExcluded(const NameFilter& filter, const std::vector<topology::NetFacts>& nets) {
  std::vector<std::string> names;
  for (const topology::NetFacts& net : nets) {
    if (filter.allows(net.name, net.number)) return std::nullopt;
    names.push_back(net.number > 1 ? text("{}:{}", net.name, net.number) : net.name);
  }
  return names.empty() ? std::nullopt : std::optional(join(names, ", "));
}

class SettingsDoctor {
 public:
  explicit SettingsDoctor(const Settings& settings) : settings_(settings) {}

  void checkDebugSwitches() {
    if (settings_.network.sharedMemoryDisabled) addSlow("NCCL_SHM_DISABLE", "turns shared memory off");
    if (settings_.fusionDisabled) addSlow("NCCL_FLUSH_ENABLE", "keeps a group's small all-reduces apart");
  }

  void checkNetwork() {
    const NetworkSettings& network = settings_.network;
    const topology::Sysfs sysfs(settings_.topology.systemRoot);
    if (const auto names = namesIfAllExcluded(network.interfaces, sysfs.interfaces())) {
      add("bad-setting", "NCCL_SOCKET_IFNAME", "fits no interface", text("Name one of {}.", *names));
    }
    const std::vector<topology::NetFacts> ports = sysfs.rdmaPorts();
    if (ports.empty()) return;
    if (network.rdmaDisabled) addSlow("NCCL_IB_DISABLE", "leaves the RDMA ports unused");
    if (network.choice == NetworkChoice::tcp) addSlow("NCCL_NET", "leaves the RDMA ports unused");
    if (const auto names = namesIfAllExcluded(network.rdmaDevices, ports)) {
      add("bad-setting", "NCCL_IB_HCA", "fits no active RDMA port", text("Name some of {}.", *names));
    }
  }

  void checkFiles() {
    checkFolder("NCCL_DEBUG_FILE", log::expandPath(settings_.diagnostics.log.file));
    checkFolder("BRAID_TRACE", log::expandPath(settings_.diagnostics.traceFile));
    checkFolder("NCCL_TOPO_DUMP_FILE", settings_.topology.dumpFile);
    checkFolder("NCCL_GRAPH_DUMP_FILE", settings_.topology.graphDumpFile);
    try {
      if (!settings_.topology.graphFile.empty()) topology::readXml(settings_.topology.graphFile, "graphs");
    } catch (const Error& error) {
      add("bad-setting", "NCCL_GRAPH_FILE", text("ends a job at its start: {}", error.what()),
          "Mend the file, or unset it.");
    }
  }

  std::vector<Finding> findings;

 private:
  void add(std::string_view kind, const char* variable, std::string_view problem, std::string mend) {
    findings.push_back({kind, {}, text("{} {}", describeSetting(variable), problem), std::move(mend)});
  }

  void addSlow(const char* variable, std::string_view problem) {
    add("slow-setting", variable, problem, text("Unset {}, unless it works around a fault.", variable));
  }

  void checkFolder(const char* variable, const std::string& path) {
    if (path.empty() || access(path.c_str(), W_OK) == 0) return;
    if (errno == ENOENT && access(std::filesystem::absolute(path).parent_path().c_str(), W_OK) == 0) return;
    add("bad-setting", variable, text("cannot be written: {}", explainErrno(errno)),
        "Make its folder, or name another file.");
  }

  const Settings& settings_;
};

}  // namespace

ReviewedSettings checkSettings() {
  ReviewedSettings checked = reviewSettings();
  for (ListWarning& warning : checkLists(checked.settings)) {
    checked.problems.push_back({std::move(warning.variable), std::move(warning.message)});
  }
  try {
    withOverrides({}, checked.settings.costModel);  // The settings table does not parse BRAID_COST_MODEL.
  } catch (const Error& error) {
    checked.problems.push_back({"BRAID_COST_MODEL", error.what(), true});
  }
  checkNames(checked.problems);
  checkRepeatedLines(checked.problems);
  return checked;
}

std::vector<Finding> examineSettings(const ReviewedSettings& checked, bool onThisHost) {
  SettingsDoctor doctor(checked.settings);
  for (const auto& [variable, message, endsJob] : checked.problems) {
    const std::string mend =
        variable.empty() ? "Correct the file; a line has the form NCCL_DEBUG=INFO."
                         : text("Correct or unset {}{}.", variable, endsJob ? "; no job starts until then" : "");
    doctor.findings.push_back({"bad-setting", {}, message, mend});
  }
  doctor.checkDebugSwitches();
  if (onThisHost) {
    doctor.checkNetwork();
    doctor.checkFiles();
  }
  return std::move(doctor.findings);
}

}  // namespace braid::cli
