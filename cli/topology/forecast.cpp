#include "topology/forecast.hpp"

#include <algorithm>

#include "algorithm/buffers.hpp"
#include "plan/planner.hpp"
#include "transport/slot_sizes.hpp"
#include "transport/wire_windows.hpp"

namespace braid::cli {
namespace {

/// The GB/s at which each pair's block can move in an all-to-all, or in a gather or scatter whose root is rank 0. The
/// planner knows nothing of the hardware's edges that several ranks' sends share.
double blockSpeed(const topology::HostPlan& plan, Collective collective) {
  const topology::LoadModel model = plan.loadModel(topology::Pattern::ring, topology::PathView::asRun);
  const auto gpus = static_cast<int>(plan.graph.gpus.size());
  std::vector<double> loads(plan.graph.edges.size());
  const auto book = [&](const topology::PathLoad& load, double blocks) {
    for (const topology::EdgeLoad& use : load.edges) loads[use.edge] += blocks * use.weight;
  };
  for (int gpu = 0; gpu < (collective == Collective::allToAll ? gpus : 1); ++gpu) {
    const bool sends = collective != Collective::gather;
    for (int peer = 0; peer < gpus; ++peer) book(sends ? model.hop(gpu, peer) : model.hop(peer, gpu), 1);
    const std::vector<int> nets = plan.paths.nearestNets(gpu);
    for (const int net : nets) {
      book(sends ? model.exit(gpu, net) : model.entry(net, gpu),
           gpus * (plan.hosts - 1.0) / static_cast<double>(nets.size()));
    }
  }
  return topology::findBottleneck(plan.graph, loads).speed;
}

/// The call's one task, or of a lowered collective the send or receive that takes longest.
const Task& slowestTask(const Planner& planner, const Schedule& schedule) {
  const Task* slowest = &schedule.collectives.front();
  double longest = 0;
  for (const LoweredCollective& lowered : schedule.lowered) {
    for (const LoweredCollective::Exchange& exchange : lowered.exchanges) {
      for (const Task& task : exchange.transfers) {
        const double time = planner.predict(task).microseconds;
        if (time > longest) slowest = &task;
        longest = std::max(longest, time);
      }
    }
  }
  return *slowest;
}

}  // namespace

Forecasts forecast(const topology::HostPlan& plan, const Settings& settings) {
  constexpr uint64_t kSmallest = uint64_t{1} << 10;
  constexpr uint64_t kLargest = uint64_t{1} << 30;
  const topology::Interconnect interconnect = plan.interconnect();
  Machine machine = modelMachine(interconnect.allNvlink ? Fabric::nvlink : Fabric::pcie, plan.hosts,
                                 static_cast<int>(plan.graph.gpus.size()), interconnect,
                                 static_cast<int>(plan.rings.period()), settings);
  machine.costModel = settings.costModel;
  const Planner planner(machine, settings, 0);

  Forecasts forecasts{.channels = machine.maxChannels, .rankBytes = bytesHeldByRank(machine)};
  for (size_t kind = 0; kind < kCollectiveCount; ++kind) {
    const auto collective = static_cast<Collective>(kind);
    const Blocks blocks = blocksOf(collective, machine.ranks, true);
    const uint64_t bytesPerCount = sizeof(float) * std::max(blocks.input, blocks.output);
    const bool isExchange =
        collective == Collective::allToAll || collective == Collective::gather || collective == Collective::scatter;
    const double microsecondsPerCount = isExchange ? sizeof(float) / (1e3 * blockSpeed(plan, collective)) : 0;
    for (uint64_t bytes = kSmallest; bytes <= kLargest; bytes *= 16) {
      const Call call{.signature = {.count = bytes / bytesPerCount, .collective = collective, .type = ncclFloat32}};
      if (call.signature.count == 0) continue;
      const Schedule schedule = planner.schedule({&call, 1});
      const Task& task = slowestTask(planner, schedule);
      Prediction time = schedule.lowered.empty() ? planner.predict(task) : planner.predict(schedule.lowered.front());
      time.raiseTo({microsecondsPerCount * static_cast<double>(call.signature.count),
                    plan.hosts > 1 ? Limit::network : Limit::interconnect});
      forecasts.calls.push_back(
          {.collective = nameOf(collective),
           .bytes = bytes,
           .algorithm = algorithmNameOf(task),
           .protocol = nameOf(task.protocol),
           .channels = task.shape.channels,
           .microseconds = time.microseconds,
           .busBandwidth = busFactor(collective, machine.ranks) * static_cast<double>(bytes) / time.microseconds / 1e3,
           .limit = nameOf(time.limit)});
    }
  }
  return forecasts;
}

}  // namespace braid::cli
