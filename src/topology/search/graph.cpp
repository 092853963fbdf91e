#include "topology/search/graph.hpp"

#include <array>

#include "base/text.hpp"

namespace braid::topology {

int Graph::connect(int from, int to, LinkKind kind, double bandwidth) {
  int index = find(from, to, kind);
  if (index < 0) {
    index = static_cast<int>(links.size());
    links.push_back({.from = from, .to = to, .kind = kind, .bandwidth = 0, .pool = index});
    nodes[from].links.push_back(index);
  }
  links[index].bandwidth += bandwidth;
  return index;
}

int Graph::find(int from, int to, LinkKind kind) const {
  for (const int link : nodes[from].links) {
    if (links[link].to == to && links[link].kind == kind) return link;
  }
  return -1;
}

int Graph::cpuAbove(int node) const {
  while (nodes[node].parent >= 0) node = nodes[node].parent;
  return node;
}

std::string Graph::describeLink(int link) const {
  const Node& from = nodes[links[link].from];
  const Node& to = nodes[links[link].to];
  if (from.kind == NodeKind::port) return text("port {}, inwards", from.name);
  if (to.kind == NodeKind::port) return text("port {}, outwards", to.name);
  return text("{} from {} to {}", nameOf(links[link].kind), from.name, to.name);
}

Graph Graph::withGpus(const std::vector<int>& kept) const {
  Graph part = *this;
  part.gpus.clear();
  for (const int gpu : kept) part.gpus.push_back(gpus[gpu]);
  return part;
}

void Graph::assumePort() {
  const auto nic = static_cast<int>(nodes.size());
  const Port port{.node = nic + 1, .dev = 0, .bandwidth = kUnknownPortBandwidth, .gpuDirect = false};
  nodes.push_back({.kind = NodeKind::nic, .name = "virtual NIC", .parent = 0});
  nodes.push_back({.kind = NodeKind::port, .name = "assumed", .parent = nic});
  connect(0, nic, LinkKind::pci, kUnlimited);
  connect(nic, 0, LinkKind::pci, kUnlimited);
  connect(nic, port.node, LinkKind::network, port.bandwidth);
  connect(port.node, nic, LinkKind::network, port.bandwidth);
  ports.push_back(port);
  warnings.emplace_back("the machine lists no network port, so one of 10 Gb/s is assumed");
}

std::string_view nameOf(NodeKind kind) {
  return std::array{"CPU", "switch", "device", "GPU", "NIC", "port", "NVSwitch"}[static_cast<size_t>(kind)];
}

std::string_view nameOf(LinkKind kind) {
  return std::array{"PCIe", "NVLink", "C2C", "CPU link", "network"}[static_cast<size_t>(kind)];
}

}  // namespace braid::topology
