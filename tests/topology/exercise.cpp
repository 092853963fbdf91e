#include "topology/exercise.hpp"

#include <algorithm>
#include <stdexcept>

#include "topology/formats/graph_builder.hpp"
#include "topology/formats/graph_file.hpp"
#include "topology/formats/html_report.hpp"
#include "topology/formats/topology_file.hpp"
#include "topology/search/search.hpp"

namespace braid::test {
namespace {

using namespace topology;

void expect(bool holds, const std::string& property) {
  if (!holds) throw std::logic_error(property);
}

void checkPlan(const Graph& graph, int hosts) {
  constexpr double kEffort = 0.005;
  HostPlan plan(graph, {}, hosts);
  plan.rings = searchChannels(plan.loadModel(Pattern::ring), kEffort);
  plan.trees = searchChannels(plan.loadModel(Pattern::tree), kEffort);
  for (const Pattern pattern : {Pattern::ring, Pattern::tree}) {
    const ChannelSet& channels = plan.channels(pattern);
    expect(channels.list.empty() == graph.gpus.empty(), "there are channels");
    expect(channels.speed <= plan.bottleneck(pattern).speed * (1 + 1e-6), "no edge is overloaded");
    for (GraphChannel channel : channels.list) {
      std::ranges::sort(channel.gpus);
      const bool isDistinct = std::ranges::adjacent_find(channel.gpus) == channel.gpus.end();
      expect(isDistinct && channel.gpus.size() == graph.gpus.size(), "a channel visits each GPU once");
    }
  }
  expect(plan.interconnect().ringBandwidth >= 0, "the bandwidth is a number");
  expect(formatHtmlReport(plan, "<script>").find("<script") == std::string::npos, "names stay text");
}

void checkDump(const XmlElement& system) {
  std::vector<std::string> warnings;
  const std::string dump = formatTopology(system);
  expect(dump.find("<?") == std::string::npos && dump.find('\t') == std::string::npos, "NCCL can read the dump");
  expect(parseTopology(dump, "dump", warnings).children.size() == system.children.size(), "the dump reads back");
}

}  // namespace

bool exercise(const std::string& input) {
  const size_t end = input.find('\f');
  XmlElement system;
  Graph graph;
  try {
    std::vector<std::string> warnings;
    system = parseTopology(input.substr(0, end), "input", warnings);
    graph = buildGraph(system);
    for (int hosts = 1; hosts <= 2 && end != std::string::npos; ++hosts) {
      HostPlan plan(graph, {}, hosts);
      adoptGraphs(parseXml(input.substr(end + 1), "input", "graphs"), plan);
      expect(plan.interconnect().ringBandwidth >= 0 && !formatGraphs(plan).empty(),
             "a graph that was read can be used");
    }
  } catch (const Error& error) {
    expect(error.code() == ncclInvalidArgument && std::string_view(error.what()).starts_with("input:"), error.what());
    return false;
  }
  checkDump(system);
  checkPlan(graph, 1);
  checkPlan(graph, 3);
  return true;
}

}  // namespace braid::test

/// The entry point of the topology_fuzzer target.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {  // NOLINT(readability-identifier-naming)
  braid::test::exercise({data, size});
  return 0;
}
