#include "topology/search/channels.hpp"

#include <algorithm>

namespace braid::topology {
namespace {

/// Intel's root complexes cut a GPU's writes into small packets.
constexpr double kIntelOverhead = 1.2;
/// GPUs before Ampere answer what a NIC writes to them with traffic of their own.
constexpr double kOldGpuReplies = 1.0 / 8;

void addUse(Leg& leg, int link, double weight) {
  const auto found = std::ranges::find(leg.uses, link, &Use::link);
  if (found == leg.uses.end()) {
    leg.uses.push_back({link, weight});
  } else {
    found->weight += weight;
  }
}

/// `replies` is the share of the traffic that the last link also carries backwards.
void addPath(Leg& leg, const Graph& graph, const Path& path, double weight, double replies = 0) {
  leg.type = std::max(leg.type, path.type);
  if (path.links.empty()) return;
  const bool fromGpu = graph.nodes[graph.links[path.links.front()].from].kind == NodeKind::gpu;
  const bool crossesIntel = std::ranges::any_of(
      path.links, [&](int link) { return graph.nodes[graph.links[link].to].cpu == CpuKind::intel; });
  const double overhead = path.type == PathType::phb && fromGpu && crossesIntel ? kIntelOverhead : 1;
  for (const int index : path.links) {
    const Link& link = graph.links[index];
    addUse(leg, link.pool, link.kind == LinkKind::pci ? weight * overhead : weight);
    double backwards = index == path.links.back() ? replies : 0;
    if (link.kind == LinkKind::nvlink && graph.nodes[link.to].cpu == CpuKind::power) backwards = 1;
    if (backwards > 0) addUse(leg, graph.find(link.to, link.from, link.kind), weight * backwards);
  }
}

}  // namespace

size_t Channels::period() const {
  for (size_t period = 1; period < list.size(); ++period) {
    if (list.size() % period == 0 && std::equal(list.begin() + period, list.end(), list.begin())) return period;
  }
  return list.size();
}

Leg Demand::hop(int from, int to) const {
  Leg leg;
  addPath(leg, graph, paths.between(from, to, view), 1);
  if (pattern == Pattern::tree) addPath(leg, graph, paths.between(to, from, view), 1);
  return leg;
}

Leg Demand::entry(int port, int gpu) const {
  // Among many hosts, each is a leaf of one tree and has a parent and two children in the other.
  const double neighbours = pattern == Pattern::tree && hosts > 2 ? 2 : 1;
  const int sm = graph.gpus[gpu].sm;
  Leg leg;
  addPath(leg, graph, paths.fromPort(port, gpu), neighbours, sm > 0 && sm < 80 ? kOldGpuReplies : 0);
  if (pattern == Pattern::tree) addPath(leg, graph, paths.toPort(gpu, port, view), neighbours);
  return leg;
}

Leg Demand::exit(int gpu, int port) const {
  Leg leg;
  if (pattern == Pattern::ring) addPath(leg, graph, paths.toPort(gpu, port, view), 1);
  return leg;
}

std::vector<std::pair<int, int>> Demand::flows(const Channel& channel) const {
  std::vector<std::pair<int, int>> pairs;
  const std::vector<int>& gpus = channel.gpus;
  for (size_t i = 1; i < gpus.size(); ++i) {
    pairs.emplace_back(gpus[i - 1], gpus[i]);
    if (pattern == Pattern::tree) pairs.emplace_back(gpus[i], gpus[i - 1]);
  }
  if (pattern == Pattern::ring && hosts == 1 && gpus.size() > 1) pairs.emplace_back(gpus.back(), gpus.front());
  return pairs;
}

std::vector<double> Demand::loads(const std::vector<Channel>& channels) const {
  std::vector<double> loads(graph.links.size());
  const auto book = [&](const Leg& leg) {
    for (const Use& use : leg.uses) loads[use.link] += use.weight;
  };
  for (const Channel& channel : channels) {
    for (const auto& [from, to] : flows(channel)) {
      Leg leg;
      addPath(leg, graph, paths.between(from, to, view), 1);
      book(leg);
    }
    if (channel.entry < 0) continue;
    book(entry(channel.entry, channel.gpus.front()));
    book(exit(channel.gpus.back(), channel.exit));
  }
  return loads;
}

PathType Demand::worstInside(const std::vector<Channel>& channels) const {
  PathType worst = PathType::loc;
  for (const Channel& channel : channels) {
    for (const auto& [from, to] : flows(channel)) worst = std::max(worst, paths.between(from, to, view).type);
  }
  return worst;
}

PathType Demand::worstToPorts(const std::vector<Channel>& channels) const {
  PathType worst = PathType::loc;
  for (const Channel& channel : channels) {
    if (channel.entry < 0) continue;
    worst = std::max(
        {worst, entry(channel.entry, channel.gpus.front()).type, exit(channel.gpus.back(), channel.exit).type});
  }
  return worst;
}

Limit findLimit(const Graph& graph, const std::vector<double>& loads) {
  // Rounding must not decide which of several equally full links is named.
  constexpr double kClearlyLess = 1 - 1e-9;
  Limit limit;
  for (int link = 0; link < std::ssize(loads); ++link) {
    if (loads[link] <= 0) continue;
    const double speed = graph.links[link].bandwidth / loads[link];
    if (limit.link < 0 || speed < limit.speed * kClearlyLess) limit = {link, speed};
  }
  return limit;
}

}  // namespace braid::topology
