#include "base/settings.hpp"

#include <array>
#include <atomic>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "base/settings/spelling.hpp"

namespace braid {
namespace {

DeviceChoice parseDevice(std::string_view value) {
  if (equalsIgnoringCase(value, "auto")) return DeviceChoice::automatic;
  if (equalsIgnoringCase(value, "cpu")) return DeviceChoice::cpu;
  if (equalsIgnoringCase(value, "gpu")) return DeviceChoice::gpu;
  fail(ncclInvalidArgument, "expected auto, cpu or gpu");
}

void applyMinChannels(Settings& settings, std::string_view value) {
  settings.minChannels = parseNumber(value, 0, INT_MAX);
}

void applyMaxChannels(Settings& settings, std::string_view value) {
  settings.maxChannels = parseNumber(value, 0, INT_MAX);
}

constexpr uint64_t kMostFusedBytes = uint64_t{1} << 30;

using Row = SettingRow;
using Value = std::string_view;

// Rows apply in order, so a newer name follows the older one that it overrides.
constexpr std::array kRows{
    Row{"BRAID_DEVICE", "auto, cpu or gpu", "auto", "Where buffers live; auto takes the GPU if one is usable.",
        [](Settings& s, Value value) { s.device = parseDevice(value); }},
    Row{"NCCL_ALGO", "list", "",
        "Allowed algorithms: OneShot, TwoShot, Ring, Tree, Hierarchical, Doubling, Halving; ^ excludes.",
        [](Settings& s, Value value) { s.algorithms = value; }},
    Row{"NCCL_PROTO", "list", "", "Allowed protocols: LL, LL128, Simple; ^ excludes.",
        [](Settings& s, Value value) { s.protocols = value; }},
    Row{"BRAID_COST_MODEL", "name=value,...", "", "Constants for the choice of algorithm, as `braid tune` prints them.",
        [](Settings& s, Value value) { s.costModel = value; }},
    Row{"NCCL_MIN_NCHANNELS", "number", "", "The older name of NCCL_MIN_CTAS.", applyMinChannels},
    Row{"NCCL_MAX_NCHANNELS", "number", "", "The older name of NCCL_MAX_CTAS.", applyMaxChannels},
    Row{"NCCL_MIN_CTAS", "number", "", "The fewest channels that a collective is split over.", applyMinChannels},
    Row{"NCCL_MAX_CTAS", "number", "", "The most channels, and so GPU blocks, that a rank uses.", applyMaxChannels},
    Row{"BRAID_DETERMINISTIC", "0 or 1", "0", "Allow only algorithms whose sums have the same bits at every size.",
        [](Settings& s, Value value) { s.deterministic = parseSwitch(value); }},
    Row{"NCCL_AGG_CHANNEL_SIZE", "bytes", "4194304", "The most that a group's small all-reduces are fused into.",
        [](Settings& s, Value value) { s.fusionBytes = parseNumber<uint64_t>(value, 0, kMostFusedBytes); }},
    Row{"NCCL_AGG_CHANNEL_TIME", "microseconds", "2000",
        "How long an asynchronous CPU call waits for others to fuse with.",
        [](Settings& s, Value value) { s.fusionMicroseconds = parseNumber<uint64_t>(value, 0, 60'000'000); }},
    Row{"NCCL_FLUSH_ENABLE", "0 or 1", "0", "Fuse nothing, for debugging.",
        [](Settings& s, Value value) { s.fusionDisabled = parseSwitch(value); }},
    Row{"NCCL_P2P_DISABLE", "0 or 1", "0", "Connect GPUs through shared host memory, not each other's memory.",
        [](Settings& s, Value value) { s.p2pDisabled = parseSwitch(value); }},
    Row{"NCCL_MULTI_RANK_GPU_ENABLE", "0 or 1", "",
        "Whether ranks may share a GPU; if unset, only while no visible one is unused.",
        [](Settings& s, Value value) { s.gpuSharing = parseSwitch(value); }},
    Row{"NCCL_GRAPH_MIXING_SUPPORT", "0 or 1", "1", "Order graph replays against calls on other streams.",
        [](Settings& s, Value value) { s.graphMixing = parseSwitch(value); }},
    Row{"NCCL_COMM_BLOCKING", "0 or 1", "", "Overrides ncclConfig_t: whether init, split and finalize wait.",
        [](Settings& s, Value value) { s.blocking = parseSwitch(value); }},
    Row{"BRAID_FIRST_SEQUENCE", "number", "0", "For tests: where link counters start, to reach their wrap-around.",
        [](Settings& s, Value value) { s.firstSequence = parseNumber<uint64_t>(value, 0, UINT64_MAX - 63); }},
};

std::string_view environmentValue(const char* name) {
  const char* value = std::getenv(name);
  return trim(value != nullptr ? value : "");
}

}  // namespace

bool parseSwitch(std::string_view value) {
  for (const std::string_view word : {"1", "true", "yes", "on"}) {
    if (equalsIgnoringCase(value, word)) return true;
  }
  for (const std::string_view word : {"0", "false", "no", "off"}) {
    if (equalsIgnoringCase(value, word)) return false;
  }
  fail(ncclInvalidArgument, "expected 0 or 1");
}

std::span<const SettingRow> settingRows() {
  // Never destroyed, since a communicator may be made while the process exits.
  static const auto* const table = [] {
    auto* rows = new std::vector<Row>(kRows.begin(), kRows.end());
    for (const auto part : {diagnosticRows(), networkRows(), topologyRows()}) {
      rows->insert(rows->end(), part.begin(), part.end());
    }
    return rows;
  }();
  return *table;
}

Settings loadSettings() {
  Settings settings;
  for (const Row& row : settingRows()) {
    const std::string_view given = environmentValue(row.name);
    const std::string_view value = given.empty() ? row.fallback : given;
    try {
      if (!value.empty()) row.apply(settings, value);
    } catch (const Error& error) {
      fail(error.code(), "{}={}: {}", row.name, value, error.what());
    }
  }
  log::configure(settings.diagnostics.log);
  return settings;
}

void logSettings() {
  static std::atomic_flag hasWarned;
  if (!hasWarned.test_and_set(std::memory_order_relaxed)) {
    for (const std::string& warning : misspeltSettings()) std::fprintf(stderr, "Braid: %s\n", warning.c_str());
  }
  for (const Row& row : settingRows()) {
    const std::string_view value = environmentValue(row.name);
    if (value.empty()) continue;
    log::info(log::kEnv, "{} set by environment to {}", row.name,
              row.name == std::string_view("BRAID_SECRET") ? "(hidden)" : value);
  }
}

}  // namespace braid
