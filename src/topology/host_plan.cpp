#include "topology/host_plan.hpp"

#include <algorithm>
#include <cstring>

#include "base/settings.hpp"
#include "topology/search/search.hpp"

namespace braid::topology {
namespace {

Graph withPort(Graph graph, int hosts) {
  if (hosts > 1 && graph.ports.empty() && !graph.gpus.empty()) graph.assumePort();
  return graph;
}

}  // namespace

PathRules rulesOf(const Settings& settings) {
  const bool namesDirect =
      settings.algorithms.find('^') == std::string::npos && strcasestr(settings.algorithms.c_str(), "shot") != nullptr;
  return {.p2pLevel = settings.p2pDisabled ? PathType::loc : settings.topology.p2pLevel,
          .gdrLevel = settings.topology.gdrLevel,
          .needsDirect = settings.deterministic || namesDirect};
}

HostPlan::HostPlan(Graph machine, const PathRules& rules, int hostCount)
    : graph(withPort(std::move(machine), hostCount)),
      paths(graph, rules),
      hosts(hostCount),
      needsDirect(rules.needsDirect) {}

void HostPlan::search() {
  if (rings.list.empty()) rings = searchChannels(demand(Pattern::ring));
  if (trees.list.empty()) trees = searchChannels(demand(Pattern::tree));
}

void HostPlan::mirrorRings() {
  Channels mirrored = rings;
  for (Channel& ring : mirrored.list) {
    if (ring.entry == ring.exit) continue;
    std::ranges::reverse(ring.gpus);
    std::swap(ring.entry, ring.exit);
  }
  const double speed = findLimit(graph, demand(Pattern::ring, View::taken).loads(mirrored.list)).speed;
  if (speed >= limit(Pattern::ring, View::taken).speed * (1 - 1e-9)) rings = std::move(mirrored);
}

Limit HostPlan::limit(Pattern pattern, View view) const {
  return findLimit(graph, demand(pattern, view).loads(channels(pattern).list));
}

double HostPlan::takenBandwidth(Pattern pattern) const {
  const Limit taken = limit(pattern, View::taken);
  return taken.link < 0 ? 0 : taken.speed * static_cast<double>(channels(pattern).list.size());
}

std::vector<std::vector<double>> HostPlan::traffic(Pattern pattern) const {
  std::vector<std::vector<double>> table(graph.gpus.size(), std::vector<double>(graph.gpus.size()));
  for (const Channel& channel : channels(pattern).list) {
    for (const auto& [from, to] : demand(pattern).flows(channel)) table[from][to] += channels(pattern).speed;
  }
  return table;
}

Interconnect HostPlan::interconnect() const {
  const auto gpus = static_cast<int>(graph.gpus.size());
  const Demand taken = demand(Pattern::ring, View::taken);

  Interconnect result{.ringBandwidth = takenBandwidth(Pattern::ring), .treeBandwidth = takenBandwidth(Pattern::tree)};
  std::vector<double> loads(graph.links.size());
  PathType worst = PathType::loc;
  for (int from = 0; from < gpus; ++from) {
    for (int to = 0; to < gpus; ++to) {
      const Leg leg = taken.hop(from, to);
      worst = std::max(worst, leg.type);
      for (const Use& use : leg.uses) loads[use.link] += use.weight;
    }
  }
  // Two GPUs have only one path, which a ring would take too.
  result.allowsDirect = worst <= PathType::nvl || (gpus == 2 && worst < PathType::net) || needsDirect;
  result.allNvlink = worst <= PathType::nvl;
  if (gpus > 1) result.directBandwidth = findLimit(graph, loads).speed * (gpus - 1);
  if (hosts > 1) result.networkBandwidth = result.ringBandwidth;
  return result;
}

std::vector<int> HostPlan::portsOf(int gpu) const {
  const std::vector<int> nearest = paths.nearestPorts(gpu);
  std::vector<int> ports;
  for (const Channel& ring : rings.list) {
    if (ring.exit >= 0 && ring.gpus.back() == gpu) {
      ports.push_back(ring.exit);
    } else if (ring.entry >= 0 && ring.gpus.front() == gpu) {
      ports.push_back(ring.entry);
    } else if (!nearest.empty()) {
      ports.push_back(nearest[(gpu + ports.size()) % nearest.size()]);
    }
  }
  return ports;
}

std::string HostPlan::describe(const Channel& channel, Pattern pattern) const {
  std::vector<std::string> stops;
  if (channel.entry >= 0) stops.push_back(graph.portNode(channel.entry).name);
  for (const int gpu : channel.gpus) {
    std::string name = graph.gpuNode(gpu).name;
    stops.push_back(name.erase(name.find("GPU "), 4));
  }
  if (pattern == Pattern::ring && channel.exit >= 0) stops.push_back(graph.portNode(channel.exit).name);
  return join(stops, pattern == Pattern::ring ? " > " : " - ");
}

}  // namespace braid::topology
