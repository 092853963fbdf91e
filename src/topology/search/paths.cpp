#include "topology/search/paths.hpp"

#include <algorithm>
#include <map>
#include <tuple>

namespace braid::topology {
namespace {

/// The best paths from one node to all others, by a breadth-first search that revisits a node when it finds a better
/// path. A better path has a nearer type, then more bandwidth, then fewer edges. No path passes through a GPU.
class BestPaths {
 public:
  BestPaths(const Graph& graph, int source) : graph_(graph), labels_(graph.nodes.size()) {
    labels_[source] = {.type = PathType::loc, .bandwidth = kUnlimited};
    std::vector<int> queue{source};
    for (size_t next = 0; next < queue.size(); ++next) {
      const Label here = labels_[queue[next]];
      for (const int index : graph.nodes[queue[next]].edges) {
        const Edge& edge = graph.edges[index];
        const Label there{std::max(here.type, typeOf(edge)), std::min(here.bandwidth, edge.bandwidth), here.hops + 1,
                          index};
        if (there.order() >= labels_[edge.to].order()) continue;
        labels_[edge.to] = there;
        if (graph.nodes[edge.to].kind != NodeKind::gpu) queue.push_back(edge.to);
      }
    }
  }

  [[nodiscard]] Path to(int node) const {
    Path path{.type = labels_[node].type, .distance = labels_[node].type, .bandwidth = labels_[node].bandwidth};
    for (int edge = labels_[node].lastEdge; edge >= 0; edge = labels_[graph_.edges[edge].from].lastEdge) {
      path.edges.push_back(edge);
      path.bandwidth = std::min(path.bandwidth, graph_.edges[edge].bandwidth);
    }
    std::ranges::reverse(path.edges);
    return path;
  }

 private:
  struct Label {
    PathType type = PathType::dis;
    double bandwidth = 0;
    int hops = 0;
    int lastEdge = -1;

    [[nodiscard]] std::tuple<PathType, double, int> order() const { return {type, -bandwidth, hops}; }
  };

  [[nodiscard]] PathType typeOf(const Edge& edge) const {
    if (edge.kind == EdgeKind::nvlink) return PathType::nvl;
    if (edge.kind == EdgeKind::c2c) return PathType::c2c;
    if (edge.kind == EdgeKind::betweenCpus) return PathType::sys;
    if (edge.kind == EdgeKind::network) return PathType::loc;
    const NodeKind from = graph_.nodes[edge.from].kind;
    const NodeKind to = graph_.nodes[edge.to].kind;
    if (from == NodeKind::cpu || to == NodeKind::cpu) return PathType::phb;
    return from == NodeKind::pciSwitch && to == NodeKind::pciSwitch ? PathType::pxb : PathType::pix;
  }

  const Graph& graph_;
  std::vector<Label> labels_;
};

/// The path `first` and then `second`, which replaces `plain` and keeps its hardware distance.
Path joined(const Path& plain, const Path& first, const Path& second, PathType type) {
  Path path{.type = type,
            .distance = plain.distance,
            .bandwidth = std::min(first.bandwidth, second.bandwidth),
            .edges = first.edges};
  path.edges.insert(path.edges.end(), second.edges.begin(), second.edges.end());
  return path;
}

/// Finds paths between nodes, and keeps each source's search for later queries.
class PathFinder {
 public:
  explicit PathFinder(const Graph& graph) : graph_(graph) {}

  Path plain(int from, int to) {
    Path path = bestFrom_.try_emplace(from, graph_, from).first->second.to(to);
    const bool usesC2c =
        std::ranges::any_of(path.edges, [&](int edge) { return graph_.edges[edge].kind == EdgeKind::c2c; });
    const bool hasNet = graph_.nodes[from].kind == NodeKind::net || graph_.nodes[to].kind == NodeKind::net;
    if (path.type == PathType::phb && usesC2c && hasNet) path.type = path.distance = PathType::p2c;
    return path;
  }

  /// The plain path if its type is within `level`. Otherwise, the path through the memory of the CPU above node `gpu`.
  Path within(PathType level, int from, int to, int gpu) {
    Path direct = plain(from, to);
    if (direct.type <= level || graph_.nodes[from].host != graph_.nodes[to].host) return direct;
    const Path up = plain(from, graph_.cpuAbove(gpu));
    const Path down = plain(graph_.cpuAbove(gpu), to);
    Path viaHost = joined(direct, up, down, std::max({up.type, down.type, PathType::phb}));
    viaHost.throughHost = true;
    return viaHost;
  }

 private:
  const Graph& graph_;
  std::map<int, BestPaths> bestFrom_;
};

PathType defaultP2pLevel(const Graph& graph) {
  const bool isAmd = !graph.nodes.empty() && graph.nodes.front().cpu == CpuKind::amd;
  return isAmd && graph.gpus.size() <= 2 ? PathType::sys : PathType::pxb;
}

/// Whether a path to a net device uses GPUDirect RDMA and stays below the root complex, or crosses it by C2C.
bool isNear(const Path& path) { return !path.throughHost && path.type <= PathType::p2c; }

}  // namespace

Paths::Paths(const Graph& graph, const PathRules& rules) {
  const PathType p2pLevel = rules.p2pLevel.value_or(rules.needsDirect ? PathType::sys : defaultP2pLevel(graph));
  const bool hasRdma = std::ranges::any_of(graph.nets, [](const NetDevice& net) { return net.isRdma == true; });
  for (const NetDevice& net : graph.nets) usable_.push_back(!hasRdma || net.isRdma != false);

  PathFinder finder(graph);
  for (const GpuDevice& gpu : graph.gpus) {
    auto& peers = asRunBetween_.emplace_back();
    for (const GpuDevice& peer : graph.gpus) peers.push_back(finder.within(p2pLevel, gpu.node, peer.node, peer.node));
    auto& outwards = asRunToNet_.emplace_back();
    auto& inwards = fromNet_.emplace_back();
    for (const NetDevice& net : graph.nets) {
      const PathType level = gpu.gpuDirect && net.gpuDirect ? rules.gdrLevel.value_or(PathType::p2c) : PathType::loc;
      outwards.push_back(finder.within(level, gpu.node, net.node, gpu.node));
      inwards.push_back(finder.within(level, net.node, gpu.node, gpu.node));
    }
  }
  between_ = asRunBetween_;
  toNet_ = asRunToNet_;
  addRelaysBetweenGpus(p2pLevel);
  addRelaysToNets();
  if (!rules.needsDirect) preferFasterNetwork();
}

void Paths::addRelaysBetweenGpus(PathType p2pLevel) {
  if (p2pLevel < PathType::nvb) return;
  const auto isOneNvlink = [](const Path& path) { return path.type == PathType::nvl && path.edges.size() == 1; };
  for (size_t from = 0; from < between_.size(); ++from) {
    for (size_t relay = 0; relay < between_.size(); ++relay) {
      const Path& first = asRunBetween_[from][relay];
      for (size_t to = 0; to < between_.size() && isOneNvlink(first); ++to) {
        const Path& second = asRunBetween_[relay][to];
        Path& path = between_[from][to];
        const bool isWider = path.type == PathType::nvb && std::min(first.bandwidth, second.bandwidth) > path.bandwidth;
        if (isOneNvlink(second) && (path.type > PathType::nvb || isWider))
          path = joined(path, first, second, PathType::nvb);
      }
    }
  }
}

void Paths::addRelaysToNets() {
  for (size_t gpu = 0; gpu < between_.size(); ++gpu) {
    for (size_t relay = 0; relay < between_.size(); ++relay) {
      const Path& first = asRunBetween_[gpu][relay];
      for (size_t net = 0; net < usable_.size() && first.type == PathType::nvl; ++net) {
        const Path& second = asRunToNet_[relay][net];
        Path& path = toNet_[gpu][net];
        if (!isNear(second) || asRunToNet_[gpu][net].type == PathType::dis) continue;
        if (path.type > PathType::pxn || std::min(first.bandwidth, second.bandwidth) > path.bandwidth) {
          path = joined(path, first, second, PathType::pxn);
        }
      }
    }
  }
}

void Paths::preferFasterNetwork() {
  std::vector<int> nets;
  for (int gpu = 0; gpu < std::ssize(between_); ++gpu) {
    const std::vector<int> nearest = nearestNets(gpu);
    const int net = nearest.empty() ? -1 : nearest[gpu % nearest.size()];
    nets.push_back(net >= 0 && isNear(asRunToNet_[gpu][net]) ? net : -1);
  }
  for (size_t left = 0; left < nets.size(); ++left) {
    for (size_t right = 0; right < left; ++right) {
      Path& there = asRunBetween_[left][right];
      Path& back = asRunBetween_[right][left];
      if (nets[left] < 0 || nets[right] < 0 || std::min(there.type, back.type) <= PathType::nvl) continue;
      Path outwards = joined(there, asRunToNet_[left][nets[left]], fromNet_[right][nets[right]], PathType::net);
      if (outwards.bandwidth <= std::max(there.bandwidth, back.bandwidth)) continue;
      back = joined(back, asRunToNet_[right][nets[right]], fromNet_[left][nets[left]], PathType::net);
      there = std::move(outwards);
    }
  }
}

Medium Paths::medium(int left, int right) const {
  const Path& there = asRunBetween_[left][right];
  if (there.type >= PathType::net) return Medium::network;
  return there.throughHost || asRunBetween_[right][left].throughHost ? Medium::hostMemory : Medium::peerMemory;
}

std::vector<int> Paths::nearestNets(int gpu) const {
  const auto order = [&](int net) {
    const Path& path = asRunToNet_[gpu][net];
    return std::tuple(-path.bandwidth, path.type, path.distance);
  };
  std::vector<int> nearest;
  for (int net = 0; net < std::ssize(usable_); ++net) {
    if (!usable_[net] || asRunToNet_[gpu][net].type == PathType::dis) continue;
    if (!nearest.empty() && order(net) < order(nearest.front())) nearest.clear();
    if (nearest.empty() || order(net) == order(nearest.front())) nearest.push_back(net);
  }
  return nearest;
}

}  // namespace braid::topology
