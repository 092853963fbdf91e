// What Linux tells of the machine, under /sys and /proc. A missing file gives an empty answer, never an error.
#pragma once

#include <optional>

#include "topology/formats/xml.hpp"

namespace braid::topology {

struct NetFacts {
  std::string name;
  std::optional<uint64_t> busId;
  int64_t megabits = 0;  ///< 0 if unknown.
  int number = 0;        ///< From 1 on an RDMA device, and 0 for a socket interface.
  uint64_t guid = 0;
  bool gpuDirect = false;
};

class Sysfs {
 public:
  /// `root` holds sys and proc.
  explicit Sysfs(const std::string& root);

  /// Gives a `pci` element the attributes that it lacks.
  void describePci(uint64_t busId, XmlElement& pci) const;
  /// Likewise for a `cpu` element, which must have its numaid.
  void describeCpu(XmlElement& cpu) const;

  [[nodiscard]] std::string pciAttribute(uint64_t busId, std::string_view name) const;
  /// The upstream port of the switch above a device. Nothing if a root complex is above it.
  [[nodiscard]] std::optional<uint64_t> switchAbove(uint64_t busId) const;
  /// The Broadcom switches that this one is joined to.
  [[nodiscard]] std::vector<uint64_t> joinedSwitches(uint64_t busId) const;
  [[nodiscard]] std::vector<uint64_t> nvidiaGpus() const;

  /// Those that are active.
  [[nodiscard]] std::vector<NetFacts> rdmaPorts() const;
  /// Those that are up, and have an address if that can be known.
  [[nodiscard]] std::vector<NetFacts> interfaces() const;

 private:
  [[nodiscard]] std::string read(const std::string& path) const;
  [[nodiscard]] std::vector<std::string> list(const std::string& folder) const;
  [[nodiscard]] std::optional<uint64_t> deviceBehind(const std::string& path) const;
  [[nodiscard]] bool hasGpuDirect() const;

  std::string root_;  ///< Without a final slash, so empty for the real machine.
};

}  // namespace braid::topology
