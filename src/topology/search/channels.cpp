#include "topology/search/channels.hpp"

#include <algorithm>

namespace braid::topology {
namespace {

/// Intel's root complexes split a GPU's writes into small packets, whose headers cost this factor in PCIe bandwidth.
constexpr double kIntelOverhead = 1.2;
/// When a NIC writes to a GPU older than Ampere, the GPU sends back this fraction of the traffic.
constexpr double kOldGpuReplies = 1.0 / 8;

void addLoad(PathLoad& load, int edge, double weight) {
  auto found = std::ranges::find(load.edges, edge, &EdgeLoad::edge);
  if (found == load.edges.end()) found = load.edges.insert(found, {edge, 0});
  found->weight += weight;
}

/// Adds `weight` to each edge of the path. `replies` is the fraction of the traffic that the last edge also carries
/// backwards.
void addPath(PathLoad& load, const Graph& graph, const Path& path, double weight, double replies = 0) {
  load.type = std::max(load.type, path.type);
  if (path.edges.empty()) return;
  const bool fromGpu = graph.nodes[graph.edges[path.edges.front()].from].kind == NodeKind::gpu;
  const bool crossesIntel = std::ranges::any_of(
      path.edges, [&](int edge) { return graph.nodes[graph.edges[edge].to].cpu == CpuKind::intel; });
  const double overhead = path.type == PathType::phb && fromGpu && crossesIntel ? kIntelOverhead : 1;
  for (const int index : path.edges) {
    const Edge& edge = graph.edges[index];
    addLoad(load, edge.sharedWith, edge.kind == EdgeKind::pci ? weight * overhead : weight);
    double backwards = index == path.edges.back() ? replies : 0;
    if (edge.kind == EdgeKind::nvlink && graph.nodes[edge.to].cpu == CpuKind::power) backwards = 1;
    if (backwards > 0) addLoad(load, graph.find(edge.to, edge.from, edge.kind), weight * backwards);
  }
}

}  // namespace

size_t ChannelSet::period() const {
  for (size_t period = 1; period < list.size(); ++period) {
    if (list.size() % period == 0 && std::equal(list.begin() + period, list.end(), list.begin())) return period;
  }
  return list.size();
}

PathLoad LoadModel::hop(int from, int to) const {
  PathLoad load;
  addPath(load, graph, paths.between(from, to, view), 1);
  if (pattern == Pattern::tree) addPath(load, graph, paths.between(to, from, view), 1);
  return load;
}

PathLoad LoadModel::entry(int net, int gpu) const {
  // In a double binary tree, a host is a leaf of one tree and has a parent and two children in the other, so it has two
  // neighbours on average.
  const double neighbours = pattern == Pattern::tree && hosts > 2 ? 2 : 1;
  const int sm = graph.gpus[gpu].sm;
  PathLoad load;
  addPath(load, graph, paths.fromNet(net, gpu), neighbours, sm > 0 && sm < 80 ? kOldGpuReplies : 0);
  if (pattern == Pattern::tree) addPath(load, graph, paths.toNet(gpu, net, view), neighbours);
  return load;
}

PathLoad LoadModel::exit(int gpu, int net) const {
  PathLoad load;
  if (pattern == Pattern::ring) addPath(load, graph, paths.toNet(gpu, net, view), 1);
  return load;
}

std::vector<std::pair<int, int>> LoadModel::flows(const GraphChannel& channel) const {
  std::vector<std::pair<int, int>> pairs;
  const std::vector<int>& gpus = channel.gpus;
  for (size_t i = 1; i < gpus.size(); ++i) {
    pairs.emplace_back(gpus[i - 1], gpus[i]);
    if (pattern == Pattern::tree) pairs.emplace_back(gpus[i], gpus[i - 1]);
  }
  if (pattern == Pattern::ring && hosts == 1 && gpus.size() > 1) pairs.emplace_back(gpus.back(), gpus.front());
  return pairs;
}

std::vector<double> LoadModel::loads(const std::vector<GraphChannel>& channels) const {
  std::vector<double> loads(graph.edges.size());
  for (const GraphChannel& channel : channels) {
    for (const auto& [from, to] : flows(channel)) {
      PathLoad load;
      addPath(load, graph, paths.between(from, to, view), 1);
      load.addTo(loads);
    }
    if (channel.entry < 0) continue;
    entry(channel.entry, channel.gpus.front()).addTo(loads);
    exit(channel.gpus.back(), channel.exit).addTo(loads);
  }
  return loads;
}

PathType LoadModel::worstInside(const std::vector<GraphChannel>& channels) const {
  PathType worst = PathType::loc;
  for (const GraphChannel& channel : channels) {
    for (const auto& [from, to] : flows(channel)) worst = std::max(worst, paths.between(from, to, view).type);
  }
  return worst;
}

PathType LoadModel::worstToNets(const std::vector<GraphChannel>& channels) const {
  PathType worst = PathType::loc;
  for (const GraphChannel& channel : channels) {
    if (channel.entry < 0) continue;
    worst = std::max(
        {worst, entry(channel.entry, channel.gpus.front()).type, exit(channel.gpus.back(), channel.exit).type});
  }
  return worst;
}

Bottleneck findBottleneck(const Graph& graph, const std::vector<double>& loads) {
  // Rounding must not decide which of several equally loaded edges is reported.
  constexpr double kClearlyLess = 1 - 1e-9;
  Bottleneck bottleneck;
  for (int edge = 0; edge < std::ssize(loads); ++edge) {
    if (loads[edge] <= 0) continue;
    const double speed = graph.edges[edge].bandwidth / loads[edge];
    if (bottleneck.edge < 0 || speed < bottleneck.speed * kClearlyLess) bottleneck = {edge, speed};
  }
  return bottleneck;
}

}  // namespace braid::topology
