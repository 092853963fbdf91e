// The settings for the machine's topology.
#pragma once

#include <optional>
#include <string>

#include "base/settings/row.hpp"

namespace braid {

/// NCCL's kinds of path, best first.
enum class PathType : uint8_t { loc, nvl, nvb, c2c, pix, pxb, p2c, pxn, phb, sys, net, dis };

std::string_view nameOf(PathType type);
/// In any letter case.
std::optional<PathType> pathTypeNamed(std::string_view name);

struct TopologySettings {
  std::string file;
  std::string dumpFile;
  std::string graphFile;
  std::string graphDumpFile;
  std::optional<PathType> p2pLevel;
  std::optional<PathType> gdrLevel;
  bool ignoreAffinity = false;
  std::string systemRoot;
  std::string nvmlLibrary;

  /// Whether even CPU ranks, and ranks on one GPU, must look at the topology.
  [[nodiscard]] bool namesFile() const {
    return !file.empty() || !dumpFile.empty() || !graphFile.empty() || !graphDumpFile.empty();
  }
};

std::span<const SettingRow> topologyRows();

}  // namespace braid
