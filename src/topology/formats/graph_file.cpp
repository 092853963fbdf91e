#include "topology/formats/graph_file.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "topology/formats/topology_file.hpp"
#include "topology/search/search.hpp"

namespace braid::topology {
namespace {

// NCCL's values for the `id` and `pattern` of a <graph>. In its tree pattern 3, one GPU has all of a host's NIC
// traffic.
constexpr int kRingId = 0;
constexpr int kTreeId = 1;
constexpr int kRingPattern = 4;
constexpr int kTreePattern = 3;
/// A `dev` attribute holds the device's host from this bit up.
constexpr int kHostShift = 56;

template <class Device>
int64_t idOf(const Graph& graph, const Device& device) {
  return static_cast<int64_t>(graph.nodes[device.node].host) << kHostShift | device.dev;
}

template <class Device>
int findByDev(const Graph& graph, const std::vector<Device>& devices, const XmlElement& element) {
  const auto id = element.integer("dev", 0, INT64_MAX, 16);
  if (!id) element.reject(text("<{}> needs a dev", element.name));
  const auto found = std::ranges::find(devices, *id, [&](const Device& device) { return idOf(graph, device); });
  return found == devices.end() ? -1 : static_cast<int>(found - devices.begin());
}

/// Finds the GPU that a <gpu> names: by its rank if that is known, and otherwise by its dev.
int findGpu(const Graph& graph, const XmlElement& element) {
  const int64_t rank = element.integer("rank", -1, INT32_MAX).value_or(-1);
  for (int gpu = 0; gpu < std::ssize(graph.gpus); ++gpu) {
    if (std::ranges::count(graph.gpus[gpu].ranks, rank) > 0) return gpu;
  }
  const int gpu = findByDev(graph, graph.gpus, element);
  if (gpu < 0) element.reject(text("the machine has no GPU with dev=\"{}\"", printable(element.get("dev"))));
  return gpu;
}

bool isForMoreGpus(const XmlElement& graph, size_t gpus) {
  return std::ranges::any_of(graph.children, [&](const XmlElement& channel) {
    std::set<std::string_view> devs;
    for (const XmlElement& stop : channel.children) {
      if (stop.name == "gpu") devs.insert(stop.get("dev"));
    }
    return devs.size() > gpus;
  });
}

GraphChannel readChannel(const XmlElement& element, const HostPlan& plan, Pattern pattern) {
  const Graph& graph = plan.graph;
  GraphChannel channel;
  for (const XmlElement& stop : element.children) {
    if (stop.name == "gpu") {
      const int gpu = findGpu(graph, stop);
      const bool isRepeat = std::ranges::count(channel.gpus, gpu) > 0;
      if (isRepeat && graph.gpus[gpu].ranks.size() < 2)
        stop.reject(text("the channel lists {} twice", graph.gpuNode(gpu).name));
      if (!isRepeat) channel.gpus.push_back(gpu);
    } else if (stop.name == "net" && plan.hosts > 1) {
      const int net = findByDev(graph, graph.nets, stop);
      if (net < 0) stop.reject(text("the machine has no port with dev=\"{}\"", printable(stop.get("dev"))));
      (channel.gpus.empty() ? channel.entry : channel.exit) = net;
    }
  }
  for (int gpu = 0; gpu < std::ssize(graph.gpus); ++gpu) {
    if (std::ranges::count(channel.gpus, gpu) == 0)
      element.reject(text("the channel leaves out {}", graph.gpuNode(gpu).name));
  }
  if (plan.hosts == 1) return channel;
  const auto nearest = [&](int gpu) {
    const std::vector<int> nets = plan.paths.nearestNets(gpu);
    return nets.empty() ? 0 : nets.front();
  };
  if (channel.entry < 0) channel.entry = nearest(channel.gpus.front());
  if (channel.exit < 0) channel.exit = nearest(channel.gpus.back());
  if (pattern == Pattern::tree) channel.exit = channel.entry;
  return channel;
}

std::optional<double> readSpeed(const XmlElement& graph, std::string_view key) {
  const std::string_view value = graph.get(key);
  if (value.empty()) return std::nullopt;
  const double speed = parseNumber<double>(value, std::chars_format::general).value_or(0);
  if (!(speed > 0 && speed <= 1e6)) {
    graph.reject(text("<graph> has {}=\"{}\"; expected a speed in GB/s", key, printable(value)));
  }
  return speed;
}

ChannelSet readChannels(const XmlElement& graph, const HostPlan& plan, Pattern pattern) {
  ChannelSet channels;
  for (const XmlElement& channel : graph.children) {
    if (channel.name != "channel") continue;
    if (channels.list.size() == kMaxGraphChannels) channel.reject(text("more than {} channels", kMaxGraphChannels));
    channels.list.push_back(readChannel(channel, plan, pattern));
  }
  const auto stated = static_cast<size_t>(graph.integer("nchannels", 0, INT32_MAX).value_or(std::ssize(channels.list)));
  if (stated > channels.list.size()) {
    graph.reject(text("<graph> has nchannels=\"{}\" but lists {}", stated, channels.list.size()));
  }
  channels.list.resize(stated);
  if (stated == 0) return channels;
  const double fitting = findBottleneck(plan.graph, plan.loadModel(pattern).loads(channels.list)).speed;
  channels.speed = readSpeed(graph, plan.hosts > 1 ? "speedinter" : "speedintra").value_or(fitting);
  return channels;
}

/// NCCL's file has no names for C2C and for the types beyond SYS, so those are written as PIX and SYS.
std::string spell(PathType type) {
  if (type == PathType::c2c) return "PIX";
  return std::string(nameOf(std::min(type, PathType::sys)));
}

std::string formatId(int64_t id) { return id < 10 ? std::to_string(id) : text("{:#x}", id); }

void writeChannel(const Graph& graph, const GraphChannel& channel, XmlElement& element) {
  if (channel.entry >= 0) element.add("net").set("dev", formatId(idOf(graph, graph.nets[channel.entry])));
  for (const int index : channel.gpus) {
    const GpuDevice& gpu = graph.gpus[index];
    const auto namesakes =
        std::ranges::count(graph.gpus, idOf(graph, gpu), [&](const GpuDevice& other) { return idOf(graph, other); });
    for (const int rank : gpu.ranks) {
      XmlElement& stop = element.add("gpu");
      stop.set("dev", formatId(idOf(graph, gpu)));
      // The rank is written only where the dev is ambiguous, since a rank ties the file to one launch of the job.
      if (gpu.ranks.size() > 1 || namesakes > 1) stop.set("rank", std::to_string(rank));
    }
  }
  if (channel.exit >= 0) element.add("net").set("dev", formatId(idOf(graph, graph.nets[channel.exit])));
}

void writeGraph(const HostPlan& plan, Pattern pattern, XmlElement& element) {
  const ChannelSet& channels = plan.channels(pattern);
  const LoadModel model = plan.loadModel(pattern);
  const bool isRing = pattern == Pattern::ring;
  const bool crossesRails =
      std::ranges::any_of(channels.list, [](const GraphChannel& each) { return each.entry != each.exit; });
  const bool areAlike =
      std::ranges::all_of(channels.list, [&](const GraphChannel& each) { return each.gpus == channels.list[0].gpus; });
  // The speed is rounded down, so that the channels still fit when the file is read back.
  const std::string speed = text("{}", std::floor(channels.speed * 1e6 + 1e-4) / 1e6);
  element.attributes = {{"id", std::to_string(isRing ? kRingId : kTreeId)},
                        {"pattern", std::to_string(isRing ? kRingPattern : kTreePattern)},
                        {"crossnic", crossesRails ? "1" : "0"},
                        {"nchannels", std::to_string(channels.list.size())},
                        {"speedintra", speed},
                        {"speedinter", speed},
                        {"latencyinter", "0"},
                        {"typeintra", spell(model.worstInside(channels.list))},
                        {"typeinter", spell(std::max(model.worstToNets(channels.list), PathType::pix))},
                        {"samechannels", areAlike ? "1" : "0"}};
  for (const GraphChannel& channel : channels.list) writeChannel(plan.graph, channel, element.add("channel"));
}

}  // namespace

void adoptGraphs(const XmlElement& graphs, HostPlan& plan) {
  for (const XmlElement& graph : graphs.children) {
    if (graph.name != "graph" || plan.graph.gpus.empty()) continue;
    const auto id = graph.integer("id", 0, INT32_MAX);
    if (!id) graph.reject("<graph> needs an id: 0 for rings or 1 for trees");
    if (*id != kRingId && *id != kTreeId) continue;
    if (isForMoreGpus(graph, plan.graph.gpus.size())) {
      plan.graph.warnings.push_back(
          graph.locate(text("the graph is not used, since it is for more than {} GPUs", plan.graph.gpus.size())));
    } else if (*id == kRingId) {
      plan.rings = readChannels(graph, plan, Pattern::ring);
    } else {
      plan.trees = readChannels(graph, plan, Pattern::tree);
    }
  }
}

std::string formatGraphs(const HostPlan& plan) {
  XmlElement graphs{.name = "graphs", .attributes = {{"version", "1"}}};
  for (const Pattern pattern : {Pattern::ring, Pattern::tree}) writeGraph(plan, pattern, graphs.add("graph"));
  return formatXml(graphs);
}

}  // namespace braid::topology
