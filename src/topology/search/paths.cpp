#include "topology/search/paths.hpp"

#include <algorithm>
#include <map>
#include <tuple>

namespace braid::topology {
namespace {

/// The best ways from one node to all others that pass through no GPU.
class Reach {
 public:
  Reach(const Graph& graph, int source) : graph_(graph), labels_(graph.nodes.size()) {
    labels_[source] = {.type = PathType::loc, .bandwidth = kUnlimited};
    std::vector<int> queue{source};
    for (size_t next = 0; next < queue.size(); ++next) {
      const Label here = labels_[queue[next]];
      for (const int index : graph.nodes[queue[next]].links) {
        const Link& link = graph.links[index];
        const Label there{std::max(here.type, typeOf(link)), std::min(here.bandwidth, link.bandwidth), here.hops + 1,
                          index};
        if (there.order() >= labels_[link.to].order()) continue;
        labels_[link.to] = there;
        if (graph.nodes[link.to].kind != NodeKind::gpu) queue.push_back(link.to);
      }
    }
  }

  [[nodiscard]] Path to(int node) const {
    Path path{.type = labels_[node].type, .distance = labels_[node].type, .bandwidth = labels_[node].bandwidth};
    for (int link = labels_[node].lastLink; link >= 0; link = labels_[graph_.links[link].from].lastLink) {
      path.links.push_back(link);
      path.bandwidth = std::min(path.bandwidth, graph_.links[link].bandwidth);
    }
    std::ranges::reverse(path.links);
    return path;
  }

 private:
  struct Label {
    PathType type = PathType::dis;
    double bandwidth = 0;
    int hops = 0;
    int lastLink = -1;

    [[nodiscard]] std::tuple<PathType, double, int> order() const { return {type, -bandwidth, hops}; }
  };

  [[nodiscard]] PathType typeOf(const Link& link) const {
    if (link.kind == LinkKind::nvlink) return PathType::nvl;
    if (link.kind == LinkKind::c2c) return PathType::c2c;
    if (link.kind == LinkKind::betweenCpus) return PathType::sys;
    if (link.kind == LinkKind::network) return PathType::loc;
    const NodeKind from = graph_.nodes[link.from].kind;
    const NodeKind to = graph_.nodes[link.to].kind;
    if (from == NodeKind::cpu || to == NodeKind::cpu) return PathType::phb;
    return from == NodeKind::pciSwitch && to == NodeKind::pciSwitch ? PathType::pxb : PathType::pix;
  }

  const Graph& graph_;
  std::vector<Label> labels_;
};

/// `first` and then `second`, in place of `plain`.
Path joined(const Path& plain, const Path& first, const Path& second, PathType type) {
  Path path{.type = type,
            .distance = plain.distance,
            .bandwidth = std::min(first.bandwidth, second.bandwidth),
            .links = first.links};
  path.links.insert(path.links.end(), second.links.begin(), second.links.end());
  return path;
}

class Finder {
 public:
  explicit Finder(const Graph& graph) : graph_(graph) {}

  Path plain(int from, int to) {
    Path path = reaches_.try_emplace(from, graph_, from).first->second.to(to);
    const bool usesC2c =
        std::ranges::any_of(path.links, [&](int link) { return graph_.links[link].kind == LinkKind::c2c; });
    const bool hasPort = graph_.nodes[from].kind == NodeKind::port || graph_.nodes[to].kind == NodeKind::port;
    if (path.type == PathType::phb && usesC2c && hasPort) path.type = path.distance = PathType::p2c;
    return path;
  }

  /// The plain path if it is within `level`, and else the one through the memory of the CPU above `gpu`.
  Path within(PathType level, int from, int to, int gpu) {
    Path direct = plain(from, to);
    if (direct.type <= level || graph_.nodes[from].host != graph_.nodes[to].host) return direct;
    const Path up = plain(from, graph_.cpuAbove(gpu));
    const Path down = plain(graph_.cpuAbove(gpu), to);
    Path staged = joined(direct, up, down, std::max({up.type, down.type, PathType::phb}));
    staged.throughHost = true;
    return staged;
  }

 private:
  const Graph& graph_;
  std::map<int, Reach> reaches_;
};

PathType defaultP2pLevel(const Graph& graph) {
  const bool isAmd = !graph.nodes.empty() && graph.nodes.front().cpu == CpuKind::amd;
  return isAmd && graph.gpus.size() <= 2 ? PathType::sys : PathType::pxb;
}

bool isNear(const Path& path) { return !path.throughHost && path.type <= PathType::p2c; }

}  // namespace

Paths::Paths(const Graph& graph, const PathRules& rules) {
  const PathType p2pLevel = rules.p2pLevel.value_or(rules.needsDirect ? PathType::sys : defaultP2pLevel(graph));
  const bool hasRdma = std::ranges::any_of(graph.ports, [](const Port& port) { return port.isRdma == true; });
  for (const Port& port : graph.ports) usable_.push_back(!hasRdma || port.isRdma != false);

  Finder finder(graph);
  for (const Gpu& gpu : graph.gpus) {
    auto& peers = takenBetween_.emplace_back();
    for (const Gpu& peer : graph.gpus) peers.push_back(finder.within(p2pLevel, gpu.node, peer.node, peer.node));
    auto& outwards = takenToPort_.emplace_back();
    auto& inwards = fromPort_.emplace_back();
    for (const Port& port : graph.ports) {
      const PathType level = gpu.gpuDirect && port.gpuDirect ? rules.gdrLevel.value_or(PathType::p2c) : PathType::loc;
      outwards.push_back(finder.within(level, gpu.node, port.node, gpu.node));
      inwards.push_back(finder.within(level, port.node, gpu.node, gpu.node));
    }
  }
  between_ = takenBetween_;
  toPort_ = takenToPort_;
  addRelaysBetweenGpus(p2pLevel);
  addRelaysToPorts();
  if (!rules.needsDirect) preferFasterNetwork();
}

void Paths::addRelaysBetweenGpus(PathType p2pLevel) {
  if (p2pLevel < PathType::nvb) return;
  const auto isOneNvlink = [](const Path& path) { return path.type == PathType::nvl && path.links.size() == 1; };
  for (size_t from = 0; from < between_.size(); ++from) {
    for (size_t relay = 0; relay < between_.size(); ++relay) {
      const Path& first = takenBetween_[from][relay];
      for (size_t to = 0; to < between_.size() && isOneNvlink(first); ++to) {
        const Path& second = takenBetween_[relay][to];
        Path& path = between_[from][to];
        const bool isWider = path.type == PathType::nvb && std::min(first.bandwidth, second.bandwidth) > path.bandwidth;
        if (isOneNvlink(second) && (path.type > PathType::nvb || isWider))
          path = joined(path, first, second, PathType::nvb);
      }
    }
  }
}

void Paths::addRelaysToPorts() {
  for (size_t gpu = 0; gpu < between_.size(); ++gpu) {
    for (size_t relay = 0; relay < between_.size(); ++relay) {
      const Path& first = takenBetween_[gpu][relay];
      for (size_t port = 0; port < usable_.size() && first.type == PathType::nvl; ++port) {
        const Path& second = takenToPort_[relay][port];
        Path& path = toPort_[gpu][port];
        if (!isNear(second) || takenToPort_[gpu][port].type == PathType::dis) continue;
        if (path.type > PathType::pxn || std::min(first.bandwidth, second.bandwidth) > path.bandwidth) {
          path = joined(path, first, second, PathType::pxn);
        }
      }
    }
  }
}

void Paths::preferFasterNetwork() {
  std::vector<int> ports;
  for (int gpu = 0; gpu < std::ssize(between_); ++gpu) {
    const std::vector<int> nearest = nearestPorts(gpu);
    const int port = nearest.empty() ? -1 : nearest[gpu % nearest.size()];
    ports.push_back(port >= 0 && isNear(takenToPort_[gpu][port]) ? port : -1);
  }
  for (size_t left = 0; left < ports.size(); ++left) {
    for (size_t right = 0; right < left; ++right) {
      Path& there = takenBetween_[left][right];
      Path& back = takenBetween_[right][left];
      if (ports[left] < 0 || ports[right] < 0 || std::min(there.type, back.type) <= PathType::nvl) continue;
      Path outwards = joined(there, takenToPort_[left][ports[left]], fromPort_[right][ports[right]], PathType::net);
      if (outwards.bandwidth <= std::max(there.bandwidth, back.bandwidth)) continue;
      back = joined(back, takenToPort_[right][ports[right]], fromPort_[left][ports[left]], PathType::net);
      there = std::move(outwards);
    }
  }
}

Medium Paths::medium(int left, int right) const {
  const Path& there = takenBetween_[left][right];
  if (there.type >= PathType::net) return Medium::network;
  return there.throughHost || takenBetween_[right][left].throughHost ? Medium::hostMemory : Medium::peerMemory;
}

std::vector<int> Paths::nearestPorts(int gpu) const {
  const auto order = [&](int port) {
    const Path& path = takenToPort_[gpu][port];
    return std::tuple(-path.bandwidth, path.type, path.distance);
  };
  std::vector<int> nearest;
  for (int port = 0; port < std::ssize(usable_); ++port) {
    if (!usable_[port] || takenToPort_[gpu][port].type == PathType::dis) continue;
    if (!nearest.empty() && order(port) < order(nearest.front())) nearest.clear();
    if (nearest.empty() || order(port) == order(nearest.front())) nearest.push_back(port);
  }
  return nearest;
}

}  // namespace braid::topology
