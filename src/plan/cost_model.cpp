#include "plan/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "algorithm/wiring.hpp"
#include "plan/call_class.hpp"
#include "plan/fabric_constants.hpp"

namespace braid {
namespace {

constexpr double kBytesPerMicrosecondPerGbps = 1e3;

int linkCount(const Ports& ports, int rank) {
  const bool hasOwn = portsAreRanks(ports.route) && rank >= ports.first && rank < ports.first + ports.count;
  return ports.count - (hasOwn ? 1 : 0);
}

/// Chunks are whole vectors, and whole cache lines once that costs little balance.
uint64_t alignChunk(uint64_t bytes) { return roundUp<uint64_t>(bytes, bytes > kKiB ? 128 : 16); }

}  // namespace

CostModel::CostModel(const Machine& machine) : machine_(machine) {
  for (size_t algorithm = 0; algorithm < profiles_.size(); ++algorithm) {
    for (size_t kind = 0; kind < profiles_[algorithm].size(); ++kind) {
      if (!serves(static_cast<Algorithm>(algorithm), static_cast<Collective>(kind))) continue;
      profiles_[algorithm][kind] = measure(static_cast<Algorithm>(algorithm), static_cast<Collective>(kind));
    }
  }
}

CostModel::Profile CostModel::measure(Algorithm algorithm, Collective kind) const {
  const int ranks = machine_.ranks;
  Profile result{.parts = partsPerRound(algorithm, kind, ranks), .hops = hopCount(algorithm, kind, ranks), .slots = 64};
  // A lone rank may use no link, yet executors size their own buffers by the slots.
  for (const RouteCapacity& route : machine_.routes) {
    std::ranges::transform(result.slotPayload, route.slotPayload, result.slotPayload.begin(), std::ranges::max);
  }
  const Wiring wiring(ranks);
  const double share = 1.0 / result.parts;

  const auto count = [&](Traffic& traffic, const Ports& ports, int rank, Direction direction) {
    if (ports.count == 0) return 0;
    const RouteCapacity& route = machine_.routes[indexOf(ports.route)];
    const int links = linkCount(ports, rank);
    (direction == Direction::in ? traffic.received : traffic.sent) += share * links;
    result.slots = std::min(result.slots, route.slots);
    for (size_t protocol = 0; protocol < kProtocolCount; ++protocol) {
      result.slotPayload[protocol] = std::min(result.slotPayload[protocol], route.slotPayload[protocol]);
      if (direction == Direction::out) traffic.stored[protocol] += share * (route.storedOnce[protocol] ? 1 : links);
    }
    return links;
  };

  // The root, a leaf and an inner node of the tree, and both ends and the middle of a chain, stand for all ranks.
  const int sampled = std::min(ranks, 3);
  for (int rank = 0; rank < sampled; ++rank) {
    const Shape shape{.bytes = uint64_t(result.parts),
                      .rounds = 1,
                      .chunk = 1,
                      .rank = rank,
                      .ranks = ranks,
                      .channels = 1,
                      .lag = 1,
                      .collective = kind,
                      .algorithm = algorithm};
    Traffic traffic;
    const uint64_t steps = stepCount(shape);
    for (uint64_t i = 0; i < steps * laneCount(algorithm); ++i) {
      const Step step = stepAt(shape, wiring.seat(rank, 0), {0, static_cast<int>(i / steps), i % steps});
      const int spread = count(traffic, step.spread.ports, rank, Direction::out);
      const int collected = count(traffic, step.collect.ports, rank, Direction::in);
      count(traffic, step.combine.from, rank, Direction::in);
      count(traffic, step.combine.to, rank, Direction::out);
      traffic.user += share * ((step.spread.stride == 0 ? std::min(spread, 1) : spread) + collected +
                               (step.combine.input != kNowhere ? 1 : 0) + (step.combine.output != kNowhere ? 1 : 0));
    }
    result.busySteps = isDirect(algorithm) ? 1 : static_cast<int>(steps);
    if (touched(traffic, Protocol::simple) > touched(result.busiest, Protocol::simple)) result.busiest = traffic;
    result.busiest.sent = std::max(result.busiest.sent, traffic.sent);
    const double weight = (rank == 0 ? 1.0 : (ranks - 1.0) / (sampled - 1)) / ranks;
    result.mean.user += weight * traffic.user;
    result.mean.received += weight * traffic.received;
    for (size_t protocol = 0; protocol < kProtocolCount; ++protocol) {
      result.mean.stored[protocol] += weight * traffic.stored[protocol];
    }
  }
  return result;
}

double CostModel::touched(const Traffic& traffic, Protocol protocol) const {
  const double inflation = kFabricConstants[indexOf(machine_.fabric)].inflation[indexOf(protocol)];
  return traffic.user + inflation * (traffic.received + traffic.stored[indexOf(protocol)]);
}

Choice CostModel::withChannels(Collective kind, uint64_t bytes, Choice choice, int limit) const {
  const double traffic = static_cast<double>(bytes) * touched(profile(choice.algorithm, kind).busiest, choice.protocol);
  const double worthwhile =
      std::ceil(traffic / kFabricConstants[indexOf(machine_.fabric)].bytesPerChannel[indexOf(choice.protocol)]);
  const int least = isTransfer(kind) ? 1 : machine_.minChannels;
  choice.channels = static_cast<uint8_t>(std::clamp<double>(worthwhile, least, std::max(least, limit)));
  return choice;
}

Shape CostModel::cut(Collective kind, uint64_t bytes, const Choice& choice) const {
  const Profile& round = profile(choice.algorithm, kind);
  const uint64_t capacity = round.slotPayload[indexOf(choice.protocol)];
  const uint64_t chunksPerRound = uint64_t{choice.channels} * round.parts;
  // An empty send still takes a slot, so that its receive can be checked against it.
  const uint64_t share = std::max<uint64_t>(chunksPerRound == 1 ? bytes : ceilDiv(bytes, chunksPerRound), 1);
  uint64_t rounds = 1;
  uint64_t chunk = std::min(alignChunk(share), capacity);
  if (share > capacity) {
    chunk = std::min(alignChunk(ceilDiv(share, ceilDiv(share, capacity))), capacity);
    rounds = ceilDiv(share, chunk);
  }
  return {.bytes = bytes,
          .rounds = rounds,
          .chunk = static_cast<uint32_t>(chunk),
          .ranks = machine_.ranks,
          .channels = choice.channels,
          .lag = static_cast<uint8_t>(std::min<uint64_t>(round.slots / 2, rounds)),
          .collective = kind,
          .algorithm = choice.algorithm};
}

double CostModel::microseconds(Collective kind, uint64_t bytes, const Choice& choice) const {
  const FabricConstants& fabric = kFabricConstants[indexOf(machine_.fabric)];
  const Profile& round = profile(choice.algorithm, kind);
  const Shape shape = cut(kind, bytes, choice);
  const size_t protocol = indexOf(choice.protocol);
  const auto rounds = static_cast<double>(shape.rounds);
  const double size = static_cast<double>(bytes) / kBytesPerMicrosecondPerGbps;

  // One thread serves all the channels of a CPU rank.
  const int workers = machine_.fabric == Fabric::cpu ? 1 : choice.channels;
  double moving = size * touched(round.busiest, choice.protocol) / (workers * fabric.channelBandwidth[protocol]);
  if (fabric.memoryBandwidth > 0) {
    moving = std::max(moving, size * machine_.ranks * touched(round.mean, choice.protocol) / fabric.memoryBandwidth);
  }
  if (fabric.linkBandwidth > 0) {
    const double wire = std::max(round.busiest.sent, round.busiest.received) * fabric.inflation[protocol];
    moving =
        std::max(moving, size * wire * (isDirect(choice.algorithm) ? fabric.directPenalty : 1) / fabric.linkBandwidth);
  }
  // A chain or tree is not full until the first chunk has reached its end.
  const int fillingSteps = isDirect(choice.algorithm) ? 0 : std::max(round.hops - round.busySteps, 0);
  const double filling = fillingSteps * moving / (rounds * round.busySteps);

  double start = fabric.start + rounds * round.busySteps * fabric.step[protocol];
  if (isShort(shape, choice.protocol)) start = fabric.shortStart;
  if (isTiny(shape, choice.protocol)) start = fabric.tinyStart;
  return start + round.hops * fabric.hop[protocol] + filling + moving;
}

}  // namespace braid
