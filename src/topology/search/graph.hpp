// A host as devices and one-way links, with NCCL's figures for their bandwidth, in GB/s.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "topology/affinity.hpp"

namespace braid::topology {

struct XmlElement;

constexpr int kMaxGpus = 128;
constexpr int kMaxNets = 256;
constexpr int kMaxCpus = 128;
constexpr int kMaxNodes = 4096;

/// Stands for a link that never limits anything.
constexpr double kUnlimited = 5000;
constexpr double kUnknownNetBandwidth = 1.25;

enum class NodeKind : uint8_t { cpu, pciSwitch, pciDevice, gpu, nic, net, nvSwitch };
enum class EdgeKind : uint8_t { pci, nvlink, c2c, betweenCpus, network };
enum class CpuKind : uint8_t { other, intel, amd, zhaoxin, power, arm };

struct Node {
  NodeKind kind;
  std::string name;  ///< Printable, as in "GPU 3" or "mlx5_0".
  int parent = -1;   ///< In the PCI tree.
  int host = 0;      ///< A file may describe several hosts that share an NVLink domain.
  std::optional<uint64_t> busId;
  uint64_t model = 0;        ///< Vendor, device, subsystem vendor and subsystem device, 16 bits each.
  double gigatransfers = 0;  ///< Of the PCIe link above; 0 if unknown, as is the width.
  int width = 0;
  CpuKind cpu = CpuKind::other;
  Cores cores;
  std::vector<int> edges;  ///< Those that leave it.
};

struct Edge {
  int from;
  int to;
  EdgeKind kind;
  double bandwidth;
  int count = 0;       ///< How many NVLinks it stands for.
  int sharedWith = 0;  ///< The link whose bandwidth it uses: itself, unless two ports are names for one.
};

struct GpuDevice {
  int node;
  int dev;
  int sm;  ///< 0 if the file only hints at this GPU.
  bool gpuDirect = true;
  std::vector<int> ranks;
  int nvlinks = 0;                      ///< All that the file lists, wherever they lead.
  int selfLinks = 0;                    ///< Those of them that lead back to this GPU, and so carry nothing.
  const XmlElement* element = nullptr;  ///< Valid only while the file's elements live.
};

struct NetDevice {
  int node;
  int dev;
  double bandwidth;
  bool gpuDirect = true;
  std::optional<bool> isRdma;
};

struct Graph {
  std::vector<Node> nodes;
  std::vector<Edge> edges;
  std::vector<GpuDevice> gpus;  ///< By host and device number, as are the ports.
  std::vector<NetDevice> nets;
  std::vector<std::string> warnings;

  /// Adds to the link of that kind, if there is one already. Returns its index.
  int connect(int from, int to, EdgeKind kind, double bandwidth);
  /// The index of the link, or -1.
  [[nodiscard]] int find(int from, int to, EdgeKind kind) const;
  [[nodiscard]] int cpuAbove(int node) const;
  [[nodiscard]] const Node& gpuNode(int gpu) const { return nodes[gpus[gpu].node]; }
  [[nodiscard]] const Node& netNode(int net) const { return nodes[nets[net].node]; }
  /// As in "PCIe from GPU 0 to CPU 1".
  [[nodiscard]] std::string describeEdge(int edge) const;

  /// The same machine, for a job on only these GPUs.
  [[nodiscard]] Graph withGpus(const std::vector<int>& kept) const;
  /// Gives a host that lists no port the one that NCCL assumes of an unknown interface.
  void assumeNet();
};

std::string_view nameOf(NodeKind kind);
std::string_view nameOf(EdgeKind kind);

}  // namespace braid::topology
