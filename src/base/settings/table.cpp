// The settings table: a row for each environment variable, with its type, default, help text and parser. A parser that
// rejects a value throws an error that says what it expected, and loadSettings() adds the variable's name.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <climits>

#include "base/fork.hpp"
#include "base/portable.hpp"
#include "base/settings.hpp"

namespace braid {
namespace {

using Row = SettingRow;
using Value = std::string_view;

constexpr Value kUsualSubsystems = "INIT,BOOTSTRAP,ENV";
constexpr double kForEver = 1e9;
constexpr uint64_t kMostFusedBytes = uint64_t{1} << 30;

DeviceChoice parseDevice(Value value) {
  if (equalsIgnoringCase(value, "auto")) return DeviceChoice::automatic;
  if (equalsIgnoringCase(value, "cpu")) return DeviceChoice::cpu;
  if (equalsIgnoringCase(value, "gpu")) return DeviceChoice::gpu;
  fail(ncclInvalidArgument, "expected auto, cpu or gpu");
}

void applyMinChannels(Settings& settings, Value value) { settings.minChannels = parseNumber(value, 0, INT_MAX); }

void applyMaxChannels(Settings& settings, Value value) { settings.maxChannels = parseNumber(value, 0, INT_MAX); }

void applySubsystems(Settings& settings, Value value) {
  log::Subsystems& shown = settings.diagnostics.log.subsystems;
  // Subsystems named in NCCL_DEBUG replace the default list, but are added to any other list.
  if (shown == 0 || value != kUsualSubsystems) shown |= log::parseSubsystems(value);
}

double parseLimit(Value value) { return equalsIgnoringCase(value, "off") ? 0 : parseNumber(value, 0.0, kForEver); }

PathType parseLevel(Value value) {
  for (size_t index = 0; index <= indexOf(PathType::sys); ++index) {
    if (const auto type = static_cast<PathType>(index); equalsIgnoringCase(value, nameOf(type))) return type;
  }
  // NCCL also accepts its older numeric levels, where any number above 4 means SYS.
  constexpr std::array kNumbered{PathType::loc, PathType::pix, PathType::pxb, PathType::phb, PathType::sys};
  size_t number = 0;
  const auto [end, problem] = std::from_chars(value.begin(), value.end(), number);
  if (problem != std::errc{} || end != value.end()) {
    fail(ncclInvalidArgument, "expected LOC, NVL, NVB, C2C, PIX, PXB, P2C, PXN, PHB, SYS or a number from 0");
  }
  return kNumbered[std::min(number, kNumbered.size() - 1)];
}

/// Images and launch scripts name files that only some of their machines have, and NCCL runs on without a topology.
std::string parseInputFile(Value value) {
  std::string path(value);
  struct stat facts{};
  if (stat(path.c_str(), &facts) != 0 || access(path.c_str(), R_OK) != 0) {
    fail(ncclInvalidArgument, "cannot read it: {}", explainErrno(errno));
  }
  if (S_ISDIR(facts.st_mode)) fail(ncclInvalidArgument, "it is a folder");
  if (facts.st_size == 0 && !S_ISFIFO(facts.st_mode)) fail(ncclInvalidArgument, "it is empty");
  return path;
}

// Rows apply in order, so a variable's newer name follows the older name that it overrides.
constexpr std::array kRows{
    // This variable is read before the table is, in sources.cpp.
    Row{"NCCL_CONF_FILE", "path", "", "The configuration file that is read in place of ~/.nccl.conf.",
        [](Settings&, Value) {}},
    Row{"NCCL_NO_CACHE", "list", "", "Variables to read again for each communicator, as Braid does with all of them.",
        [](Settings&, Value) {}},

    // Devices, algorithms and communicators
    Row{"BRAID_DEVICE", "auto, cpu or gpu", "auto", "Where buffers live; auto takes the GPU if there is one.",
        [](Settings& s, Value value) { s.device = parseDevice(value); }},
    Row{"NCCL_ALGO", "list", "",
        "Allowed algorithms: OneShot, TwoShot, Ring, Tree, Hierarchical, Doubling, Halving, Knomial, NVLS; ^ excludes.",
        [](Settings& s, Value value) { s.algorithms = value; }},
    Row{"NCCL_PROTO", "list", "", "Allowed protocols: LL, LL128, Simple; ^ excludes.",
        [](Settings& s, Value value) { s.protocols = value; }},
    Row{"BRAID_COST_MODEL", "name=value,...", "", "Constants for the choice of algorithm, as `braid tune` prints them.",
        [](Settings& s, Value value) { s.costModel = value; }},
    Row{"NCCL_MIN_NCHANNELS", "number", "", "The older name of NCCL_MIN_CTAS.", applyMinChannels},
    Row{"NCCL_MAX_NCHANNELS", "number", "", "The older name of NCCL_MAX_CTAS.", applyMaxChannels},
    Row{"NCCL_MIN_CTAS", "number", "", "The fewest channels that a collective is split over.", applyMinChannels},
    Row{"NCCL_MAX_CTAS", "number", "", "The most channels, and so GPU blocks, that a rank uses.", applyMaxChannels},
    Row{"NCCL_BUFFSIZE", "bytes", "", "The size of a link's buffer, as far as a rank's limit on memory allows.",
        [](Settings& s, Value value) { s.linkBytes = parseNumber<uint64_t>(value, 4096, 1 << 30); }},
    Row{"NCCL_P2P_NET_CHUNKSIZE", "bytes", "", "The most that a send to another host moves in one message.",
        [](Settings& s, Value value) {
          s.network.transferChunkBytes = std::bit_floor(parseNumber<uint32_t>(value, 512, 1 << 26));
        }},
    Row{"BRAID_DETERMINISTIC", "0 or 1", "0", "Allow only algorithms whose sums have the same bits at every size.",
        [](Settings& s, Value value) { s.deterministic = parseSwitch(value); }},
    Row{"NCCL_AGG_CHANNEL_SIZE", "bytes", "4194304", "The most that a group's small all-reduces are fused into.",
        [](Settings& s, Value value) { s.fusionBytes = parseNumber<uint64_t>(value, 0, kMostFusedBytes); }},
    Row{"NCCL_AGG_CHANNEL_TIME", "microseconds", "2000",
        "How long an asynchronous CPU call waits for others to fuse with.",
        [](Settings& s, Value value) { s.fusionMicroseconds = parseNumber<uint64_t>(value, 0, 60'000'000); }},
    Row{"NCCL_FLUSH_ENABLE", "0 or 1", "0", "Fuse nothing, for debugging.",
        [](Settings& s, Value value) { s.fusionDisabled = parseSwitch(value); }},
    Row{"BRAID_SINGLE_COPY", "0 or 1", "0", "Let two CPU ranks read each other's buffers through the kernel.",
        [](Settings& s, Value value) { s.singleCopy = parseSwitch(value); }},
    Row{"NCCL_P2P_DISABLE", "0 or 1", "0", "Connect GPUs through shared host memory, not each other's memory.",
        [](Settings& s, Value value) { s.p2pDisabled = parseSwitch(value); }},
    Row{"NCCL_NVLS_ENABLE", "0, 1 or 2", "2", "Let NVSwitches sum and copy data (NVLS), unless this is 0.",
        [](Settings& s, Value value) { s.nvlsDisabled = parseNumber(value, 0, 2) == 0; }},
    Row{"NCCL_MULTI_RANK_GPU_ENABLE", "0 or 1", "",
        "Whether ranks may share a GPU; if unset, only while no visible one is unused.",
        [](Settings& s, Value value) { s.gpuSharing = parseSwitch(value); }},
    Row{"NCCL_GRAPH_MIXING_SUPPORT", "0 or 1", "1", "Order graph replays against calls on other streams.",
        [](Settings& s, Value value) { s.graphMixing = parseSwitch(value); }},
    Row{"BRAID_KERNEL_ONLY_GRAPHS", "0 or 1", "0", "Treat every captured graph as a conditional node's body.",
        [](Settings& s, Value value) { s.kernelOnlyGraphs = parseSwitch(value); }},
    Row{"NCCL_LEGACY_CUDA_REGISTER", "0 or 1", "0",
        "Let ncclCommRegister take cudaMalloc memory; deregistering then waits.",
        [](Settings& s, Value value) { s.registersLegacyMemory = parseSwitch(value); }},
    Row{"NCCL_COMM_BLOCKING", "0 or 1", "", "Overrides ncclConfig_t: whether init, split and finalize wait.",
        [](Settings& s, Value value) { s.blocking = parseSwitch(value); }},
    Row{"BRAID_NETWORK_DELAY", "microseconds", "0",
        "For tests: how long each slot and credit from another host is held back.",
        [](Settings& s, Value value) { s.network.delayMicroseconds = parseNumber(value, 0.0, 1e6); }},
    Row{"BRAID_LOCAL_DELAY", "microseconds", "0",
        "For tests: how long each slot and credit between a host's GPU ranks is held back.",
        [](Settings& s, Value value) { s.localDelayMicroseconds = parseNumber(value, 0.0, 1e6); }},
    Row{"BRAID_FIRST_SEQUENCE", "number", "0", "For tests: where link counters start, to reach their wrap-around.",
        [](Settings& s, Value value) { s.firstSequence = parseNumber<uint64_t>(value, 0, UINT64_MAX - 63); }},
    Row{"BRAID_REPLACE_GLOO", "0 or 1", "0", "PyTorch jobs that ask for Gloo get Braid; `braid run --gloo` sets it.",
        [](Settings&, Value value) { parseSwitch(value); }},  // The Python package obeys it.
    Row{"BRAID_VIRTUAL_GPUS", "count,GPU,GPU", "", "Set by `braid run --gpus`, for the library that it preloads.",
        [](Settings&, Value) {}},

    // The log and timeouts
    Row{"NCCL_DEBUG", "NONE, VERSION, WARN, INFO, TRACE, or subsystems", "NONE", "How much to log.",
        [](Settings& s, Value value) { s.diagnostics.log = log::parseDebug(value); }},
    Row{"NCCL_DEBUG_SUBSYS", "list", kUsualSubsystems, "The subsystems that INFO shows; ^ excludes.", applySubsystems},
    Row{"NCCL_DEBUG_FILE", "path", "", "Append the log to this file; %h is the host and %p the process id.",
        [](Settings& s, Value value) { s.diagnostics.log.file = value; }},
    Row{"BRAID_INIT_TIMEOUT", "seconds", "600", "How long an init waits for the other ranks.",
        [](Settings& s, Value value) { s.diagnostics.initTimeout = parseNumber(value, 0.001, kForEver); }},
    Row{"BRAID_PEER_TIMEOUT", "seconds", "60", "How long a peer's host may be silent before it counts as dead.",
        [](Settings& s, Value value) { s.diagnostics.peerTimeout = parseNumber(value, 0.001, kForEver); }},
    Row{"BRAID_STALL_WARN", "seconds or off", "60", "How long a call waits before a report says for whom.",
        [](Settings& s, Value value) { s.diagnostics.stallWarning = parseLimit(value); }},
    Row{"BRAID_TIMEOUT", "seconds or off", "off", "How long a call waits before the communicator fails.",
        [](Settings& s, Value value) { s.diagnostics.callTimeout = parseLimit(value); }},
    Row{"BRAID_TRACE", "path", "", "Add every call to this timeline, for Perfetto; %h and %p as in NCCL_DEBUG_FILE.",
        [](Settings& s, Value value) { s.diagnostics.traceFile = value; }},

    // Topology
    Row{"NCCL_TOPO_FILE", "path", "", "The machine in NCCL's XML: whole, or hints that discovery completes.",
        [](Settings& s, Value value) { s.topology.file = parseInputFile(value); }},
    Row{"NCCL_TOPO_DUMP_FILE", "path", "", "Rank 0 writes its host's topology here.",
        [](Settings& s, Value value) { s.topology.dumpFile = value; }},
    Row{"NCCL_GRAPH_FILE", "path", "", "Rings and trees in NCCL's XML, in place of the search.",
        [](Settings& s, Value value) { s.topology.graphFile = parseInputFile(value); }},
    Row{"NCCL_GRAPH_DUMP_FILE", "path", "",
        "Rank 0 writes its host's rings and trees here; a page if it ends in .html.",
        [](Settings& s, Value value) { s.topology.graphDumpFile = value; }},
    Row{"NCCL_P2P_LEVEL", "path type", "", "The farthest that GPUs reach each other's memory; PXB on most hosts.",
        [](Settings& s, Value value) { s.topology.p2pLevel = parseLevel(value); }},
    Row{"NCCL_NET_GDR_LEVEL", "path type", "", "The farthest that a NIC reaches GPU memory; PXB on most hosts.",
        [](Settings& s, Value value) { s.topology.gdrLevel = parseLevel(value); }},
    Row{"NCCL_MNNVL_ENABLE", "0, 1 or 2", "2", "Use NVLink between the hosts of an NVLink domain, unless this is 0.",
        [](Settings& s, Value value) { s.topology.joinsHosts = parseNumber(value, 0, 2) != 0; }},
    Row{"NCCL_IGNORE_CPU_AFFINITY", "0 or 1", "0", "Let Braid's threads use cores that the caller's may not.",
        [](Settings& s, Value value) { s.topology.ignoreAffinity = parseSwitch(value); }},
    Row{"BRAID_SYSTEM_ROOT", "path", "/", "The folder whose sys and proc describe the machine.",
        [](Settings& s, Value value) { s.topology.systemRoot = value; }},
    Row{"BRAID_NVML_LIBRARY", "path", "libnvidia-ml.so.1", "The library that describes the GPUs.",
        [](Settings& s, Value value) { s.topology.nvmlLibrary = value; }},
};

}  // namespace

std::span<const SettingRow> settingRows() {
  struct Table {
    Table() {
      for (const auto part : {std::span<const Row>(kRows), socketRows(), networkChoiceRows(), rdmaRows()}) {
        rows.insert(rows.end(), part.begin(), part.end());
      }
    }
    std::vector<SettingRow> rows;
  };
  return processLocal<Table>().rows;
}

}  // namespace braid
