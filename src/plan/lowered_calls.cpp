// The planner's part for the collectives that run as sends and receives (algorithm/transfers.hpp).
#include <algorithm>

#include "algorithm/transfers.hpp"
#include "plan/fabric_constants.hpp"
#include "plan/planner.hpp"

namespace braid {

LoweredCollective Planner::lower(const Call& call) const {
  const Signature& whole = call.signature;
  const Shape shape{.bytes = whole.bytes(),
                    .rank = rank_,
                    .ranks = machine_.ranks,
                    .root = whole.root,
                    .collective = whole.collective,
                    .domains = static_cast<uint16_t>(keepsToRails(whole) ? machine_.hostsOnRails : 1)};
  LoweredCollective lowered{.place = whole.place};
  for (const Exchange& exchange : resolveToTransfers(shape, distanceOf(call.input, call.output))) {
    auto& [transfers, copies] = lowered.exchanges.emplace_back();
    for (const BlockTransfer& block : exchange) {
      const bool sends = block.input != kNowhere;
      Call part{whole, sends ? (block.forwards ? call.output : call.input) + block.input : nullptr,
                block.output != kNowhere ? call.output + block.output : nullptr, Factor::none, block.isSwap};
      part.signature.collective = sends ? Collective::send : Collective::receive;
      part.signature.root = block.peer;
      part.signature.count *= block.blocks;
      if (block.peer == rank_) {
        copies.push_back({part.input, part.output, shape.bytes});
      } else {
        const Row& row = loweredRows_[indexOf(machine_.distanceBetween(rank_, block.peer))];
        transfers.emplace_back(build(part, lookUp(row, part.signature.bytes()))).continuesCall = true;
      }
    }
    sortIntoQueues(transfers);
  }
  return lowered;
}

bool Planner::keepsToRails(const Signature& call) const {
  // CPUs gain only by sending fewer messages, which for larger blocks does not pay for the further hop's copies.
  constexpr uint64_t kLargestCpuBlock = 16 * kKiB;
  return machine_.hostsOnRails > 1 && (machine_.fabric != Fabric::cpu || call.bytes() <= kLargestCpuBlock);
}

Prediction Planner::predictQueues(std::span<const Task> transfers) const {
  Prediction slowest;
  forEachQueue(transfers, [&](std::span<const Task> queue) {
    Prediction time = predict(queue.front());
    // Each prediction includes a launch, but the queue needs only one.
    for (const Task& task : queue.subspan(1))
      time.microseconds += predict(task).microseconds - model_.launchMicroseconds();
    slowest.raiseTo(time);
  });
  return slowest;
}

/// The cost model times each transfer alone, but those of an exchange share the rank's NVLinks, its NIC and its proxy.
Prediction Planner::predictExchange(std::span<const Task> transfers) const {
  struct Traffic {
    double insideHost = 0;
    double betweenHosts = 0;
    double networkSlots = 0;
  };
  std::array<Traffic, 2> directions;
  for (const Task& task : transfers) {
    const Shape& shape = task.shape;
    Traffic& traffic = directions[shape.collective == Collective::send ? 0 : 1];
    const bool leavesHost =
        !machine_.hostOfRank.empty() && machine_.hostOfRank[shape.root] != machine_.hostOfRank[rank_];
    (leavesHost ? traffic.betweenHosts : traffic.insideHost) += static_cast<double>(shape.bytes);
    if (leavesHost) traffic.networkSlots += static_cast<double>(shape.rounds * shape.channels);
  }
  Prediction time = predictQueues(transfers);
  const auto microsecondsFor = [](double bytes, double gigabytesPerSecond) {
    return gigabytesPerSecond > 0 ? bytes / (1e3 * gigabytesPerSecond) : 0;
  };
  for (const Traffic& traffic : directions) {
    time.raiseTo({traffic.networkSlots * kNetworkConstants[indexOf(machine_.network)].message, Limit::proxy});
    if (!machine_.hasKnownWires()) continue;
    time.raiseTo({microsecondsFor(traffic.insideHost, machine_.interconnect.directBandwidth), Limit::interconnect});
    time.raiseTo({microsecondsFor(traffic.betweenHosts, machine_.interconnect.nicBandwidth()), Limit::network});
  }
  return time;
}

Prediction Planner::predict(const LoweredCollective& lowered) const {
  Prediction slowest;
  double sum = 0;
  for (const LoweredCollective::Exchange& exchange : lowered.exchanges) {
    const Prediction time = predictExchange(exchange.transfers);
    slowest.raiseTo(time);
    sum += time.microseconds;
  }
  return {sum, slowest.limit};
}

}  // namespace braid
