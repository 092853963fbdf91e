#include <algorithm>
#include <array>

#include "base/settings.hpp"

namespace braid {
namespace {

using Row = SettingRow;
using Value = std::string_view;

constexpr std::array<Value, 12> kPathNames{"LOC", "NVL", "NVB", "C2C", "PIX", "PXB",
                                           "P2C", "PXN", "PHB", "SYS", "NET", "DIS"};

PathType parseLevel(Value value) {
  if (const auto type = pathTypeNamed(value); type && *type <= PathType::sys) return *type;
  // NCCL's older numbers; any above these mean SYS.
  constexpr std::array kNumbered{PathType::loc, PathType::pix, PathType::pxb, PathType::phb, PathType::sys};
  size_t number = 0;
  const auto [end, problem] = std::from_chars(value.begin(), value.end(), number);
  if (problem != std::errc{} || end != value.end()) {
    fail(ncclInvalidArgument, "expected LOC, NVL, NVB, C2C, PIX, PXB, P2C, PXN, PHB, SYS or a number from 0");
  }
  return kNumbered[std::min(number, kNumbered.size() - 1)];
}

constexpr std::array kRows{
    Row{"NCCL_TOPO_FILE", "path", "", "The machine in NCCL's XML: whole, or hints that discovery completes.",
        [](Settings& s, Value value) { s.topology.file = value; }},
    Row{"NCCL_TOPO_DUMP_FILE", "path", "", "Rank 0 writes its host's topology here.",
        [](Settings& s, Value value) { s.topology.dumpFile = value; }},
    Row{"NCCL_GRAPH_FILE", "path", "", "Rings and trees in NCCL's XML, in place of the search.",
        [](Settings& s, Value value) { s.topology.graphFile = value; }},
    Row{"NCCL_GRAPH_DUMP_FILE", "path", "",
        "Rank 0 writes its host's rings and trees here; a page if it ends in .html.",
        [](Settings& s, Value value) { s.topology.graphDumpFile = value; }},
    Row{"NCCL_P2P_LEVEL", "path type", "", "The farthest that GPUs reach each other's memory; PXB on most hosts.",
        [](Settings& s, Value value) { s.topology.p2pLevel = parseLevel(value); }},
    Row{"NCCL_NET_GDR_LEVEL", "path type", "", "The farthest that a NIC reaches GPU memory; PXB on most hosts.",
        [](Settings& s, Value value) { s.topology.gdrLevel = parseLevel(value); }},
    Row{"NCCL_IGNORE_CPU_AFFINITY", "0 or 1", "0", "Let Braid's threads use cores that the caller's may not.",
        [](Settings& s, Value value) { s.topology.ignoreAffinity = parseSwitch(value); }},
    Row{"BRAID_SYSTEM_ROOT", "path", "/", "The folder whose sys and proc describe the machine.",
        [](Settings& s, Value value) { s.topology.systemRoot = value; }},
    Row{"BRAID_NVML_LIBRARY", "path", "libnvidia-ml.so.1", "The library that describes the GPUs.",
        [](Settings& s, Value value) { s.topology.nvmlLibrary = value; }},
};

}  // namespace

std::string_view nameOf(PathType type) { return kPathNames[static_cast<size_t>(type)]; }

std::optional<PathType> pathTypeNamed(std::string_view name) {
  for (size_t type = 0; type < kPathNames.size(); ++type) {
    if (equalsIgnoringCase(name, kPathNames[type])) return static_cast<PathType>(type);
  }
  return std::nullopt;
}

std::span<const SettingRow> topologyRows() { return kRows; }

}  // namespace braid
