#include "plan/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "plan/fabric_constants.hpp"
#include "plan/kernel_choice.hpp"
#include "plan/nvls_model.hpp"

namespace braid {
namespace {

constexpr double kBytesPerMicrosecondPerGbps = 1e3;

/// On a CPU, the scratch and network links' slots stay in a core's own cache, where a byte costs this much of one that
/// ranks share.
constexpr double kUnsharedCost = 0.45;
/// A shared GPU's L2 starts to write slots back to memory once those of all ranks have this many bytes.
constexpr uint64_t kSpillingSlotBytes = 18 * kMiB;
/// The microseconds that a step of the Collective kernel adds to its bytes' time, where a link has slots enough for the
/// control warps to work ahead. Measured on one H200, from calls of 64 MiB on 2 blocks with slots of 128 and 256 KiB.
constexpr double kExposedStep = 1.3;
/// A step of the SendRecv kernels under Simple has one move and one link, and so costs this much of the Collective
/// kernel's. Fitted on one H200, to sends of 64 MiB with delays of 2 and 10 microseconds.
constexpr double kTransferStepShare = 0.6;
/// The microseconds by which a header of the Ring kernel under Simple follows its step, since its fence overlaps the
/// next one. Fitted on one H200, to all-reduces of 64 MiB with delays of 1 to 10 microseconds.
constexpr double kRingHeaderLag = 2.3;
/// On one H200, reads of the same few slots by all ranks added no time. They count as free only from this size and so
/// many ranks on, since below that a chain was faster, and its estimate is too high as well.
constexpr uint64_t kLeastSharedReadBytes = 8 * kMiB + 1;
constexpr int kLeastSharingRanks = 6;

/// Whether a broadcast over all rails but one outruns one whose root also serves a rail. Such a root sends the other
/// rails' share of the bytes twice over within its host; see hierarchical.hpp.
bool gainsBySparingRoot(const Machine& machine, const CommSize& commSize) {
  if (machine.network != Network::rdma || commSize.rails == 1) return false;
  const topology::Interconnect& wires = machine.interconnect;
  const double others = (commSize.rails - 1.0) / commSize.rails;
  return std::min(wires.directBandwidth, wires.networkBandwidth * others) >
         std::min(wires.directBandwidth / (2 * others), wires.networkBandwidth);
}

}  // namespace

bool canRun(const Machine& machine, Algorithm algorithm) {
  if (isDirect(algorithm)) return machine.allowsDirect();
  if (algorithm == MeshPair::kId && machine.allowsDirect()) return false;
  // Inside one well connected host, a direct algorithm gives the same bits as those with a scratch, and sooner.
  const bool isOutdone = usesScratch(algorithm) && machine.network == Network::none && machine.allowsDirect();
  return machine.has(routeOf(algorithm)) && !isOutdone;
}

CostModel::CostModel(const Machine& machine) : machine_(machine) {
  setConstants(withOverrides(kFabricConstants[indexOf(machine.fabric)], machine.costModel));
  machine_.hostOfRank.resize(machine.ranks);
  const std::vector<Wiring::Host> hosts = Wiring::hostsOf(machine_.hostOfRank);
  const Wiring wiring(hosts, !machine.interconnect.allowsDirect);
  commSize_ = wiring.commSize();
  commSize_.sparesRoot = gainsBySparingRoot(machine, commSize_);
  // Three ranks, or three hosts, have among them a tree's root, leaf and inner node, and a chain's ends and middle.
  constexpr size_t kSamples = 3;
  for (const Wiring::Host& host : std::span(hosts).first(std::min(hosts.size(), kSamples))) {
    std::vector<int32_t>& ranks = sampledHosts_.emplace_back(host.rings.front());
    const size_t most = hosts.size() == 1 ? kSamples : kMaxDirectGpuRanks;
    if (hosts.size() > 1 && ranks.size() > most) ranks[most - 1] = ranks.back();
    ranks.resize(std::min(ranks.size(), most));
  }
  for (size_t row = 0; row < profiles_.size(); ++row) {
    const auto algorithm = static_cast<Algorithm>(row);
    for (size_t column = 0; column < profiles_[row].size() && canRun(machine, algorithm); ++column) {
      const auto kind = static_cast<Collective>(std::min(column, kCollectiveCount));
      if (serves(algorithm, kind))
        profiles_[row][column] = measure(wiring, algorithm, kind, kDistances[column - indexOf(kind)]);
    }
  }
}

void CostModel::setConstants(const FabricConstants& constants) {
  constants_ = std::make_shared<FabricConstants>(constants);
}

double CostModel::launchMicroseconds() const { return constants_->start; }

Shape CostModel::outline(Collective kind, Algorithm algorithm) const {
  return {.rounds = 1,
          .ranks = machine_.ranks,
          .channels = 1,
          .lag = 1,
          .collective = kind,
          .algorithm = algorithm,
          .domains = static_cast<uint16_t>(commSize_.domains),
          .rails = static_cast<uint8_t>(commSize_.rails),
          .layers = static_cast<uint8_t>(commSize_.layers),
          .sparesRoot = commSize_.sparesRoot};
}

double CostModel::touched(const Traffic& traffic, Protocol protocol) const {
  const double inflation = constants_->inflation[indexOf(protocol)];
  return traffic.user + inflation * (traffic.received + traffic.stored[indexOf(protocol)]);
}

/// The bound that the memory sets where all ranks share it, as on one GPU.
double CostModel::movingInSharedMemory(const Candidate& call) const {
  const auto& [round, shape, choice, kernel, isSpecialised, ownSize] = call;
  const FabricConstants& fabric = *constants_;
  const size_t protocol = indexOf(choice.protocol);
  const double sharers = double(machine_.ranks) / commSize_.hosts * choice.concurrent;
  const double size = sharers * static_cast<double>(shape.bytes) / kBytesPerMicrosecondPerGbps;
  // A direct broadcast's receivers all read the same few slots.
  const bool sharesReads = machine_.fabric == Fabric::sharedGpu && shape.collective == Collective::broadcast &&
                           isDirect(choice.algorithm) && choice.protocol == Protocol::simple &&
                           shape.bytes >= kLeastSharedReadBytes && machine_.ranks >= kLeastSharingRanks;
  const double traffic = touched(round.mean, choice.protocol) - (sharesReads ? round.mean.received : 0);
  const double bandwidth = fabric.memoryBandwidth[protocol];
  const double cached = bandwidth > 0 ? size * traffic / bandwidth : 0;
  if (fabric.spillBandwidth == 0) return cached;

  // The users' buffers always go to memory, and the slots do once those in use outgrow the cache.
  const double links = round.mean.stored[protocol] * round.parts / round.busySteps;
  const double slots = std::min<double>(static_cast<double>(shape.rounds) * round.busySteps, round.slots);
  const double filled = sharers * shape.channels * links * slots * shape.chunk * fabric.inflation[protocol];
  return std::max(cached, size * (filled > kSpillingSlotBytes ? traffic : round.mean.user) / fabric.spillBandwidth);
}

/// The bound that the busiest rank's channels set.
double CostModel::movingOnChannels(const Candidate& call) const {
  const auto& [round, shape, choice, kernel, isSpecialised, size] = call;
  const FabricConstants& fabric = *constants_;
  const size_t protocol = indexOf(choice.protocol);
  // One thread serves all the channels of a CPU rank.
  const int workers = machine_.fabric == Fabric::cpu ? 1 : choice.channels;
  const double specialised = isDirectKernel(kernel) ? fabric.directBandwidth : fabric.ringBandwidth[protocol];
  const double each = isSpecialised && specialised > 0 ? specialised : fabric.channelBandwidth[protocol];
  double moving = size * touched(round.busiest, choice.protocol) / (workers * each);
  if (machine_.fabric == Fabric::cpu && (usesScratch(choice.algorithm) || round.rankAway > 0)) {
    // Only a ring's two ends in a host use network links, and the ranks between them set its pace.
    const double away = std::min(round.rankAway, 2 * round.hostAway * commSize_.hosts / machine_.ranks);
    const double networkShare = away / std::max(round.busiest.sent + round.busiest.received, round.rankAway);
    moving *= usesScratch(choice.algorithm) ? kUnsharedCost : 1 - networkShare * (1 - kUnsharedCost);
  }
  return moving;
}

/// The bound that the busiest rank's NVLinks or PCIe link set.
double CostModel::movingOverInterconnect(const Candidate& call) const {
  const auto& [round, shape, choice, kernel, isSpecialised, size] = call;
  const FabricConstants& fabric = *constants_;
  if (fabric.linkBandwidth == 0) return 0;
  const topology::Interconnect& interconnect = machine_.interconnect;
  // An exchange within hosts leaves out what its ranks send through their NICs. In a ring other ranks send that
  // instead.
  const bool leavesOutNetwork = patternOf(choice.algorithm) == TrafficPattern::allPairs || isTransfer(shape.collective);
  const double sent = leavesOutNetwork ? round.withinHost : std::max(round.busiest.sent, round.busiest.received);
  // A send may use all of its rank's links, also where a host's rings are bound by its NICs.
  const bool isLocalSend = isTransfer(shape.collective) && interconnect.allNvlink && interconnect.directBandwidth > 0;
  const TrafficPattern pattern = isLocalSend ? TrafficPattern::allPairs : patternOf(choice.algorithm);
  double bandwidth = pattern == TrafficPattern::ring ? interconnect.ringBandwidth : interconnect.directBandwidth;
  // A tree's bandwidth is that of each of its edges, and a rank's bytes are spread over them.
  if (pattern == TrafficPattern::tree) bandwidth = interconnect.treeBandwidth * std::max(sent, 1.0);
  if (bandwidth == 0)
    bandwidth = fabric.linkBandwidth / (pattern == TrafficPattern::allPairs ? fabric.directPenalty : 1);
  return size * sent * fabric.inflation[indexOf(choice.protocol)] / bandwidth;
}

/// The bound that the busiest rank's and the busiest host's network traffic set.
double CostModel::movingBetweenHosts(const Candidate& call) const {
  const auto& [round, shape, choice, kernel, isSpecialised, size] = call;
  const NetworkConstants& network = kNetworkConstants[indexOf(machine_.network)];
  // Each of a topology's rings and trees leaves the host through another rank.
  const bool rotatesExits = patternOf(choice.algorithm) != TrafficPattern::allPairs && !isTransfer(shape.collective);
  const int exits = rotatesExits ? std::min<int>(choice.channels, machine_.channelMultiple) : 1;
  const double given = machine_.interconnect.networkBandwidth;
  const double hostBandwidth = given > 0 ? given : network.hostBandwidth;
  double rankBandwidth = network.rankBandwidth;
  if (!network.takesProcessor && given > 0) {
    if (rotatesExits) return size * round.hostAway / (given * exits / machine_.channelMultiple);
    return size * std::max(round.oneWayAway / machine_.interconnect.nicBandwidth(), round.hostAway / given);
  }
  if (!network.takesProcessor) {
    rankBandwidth = std::max(rankBandwidth, 2 * hostBandwidth / commSize_.rails);
  } else if (machine_.fabric != Fabric::cpu) {
    rankBandwidth *= kProxyConstants.threadShare * std::min<int>(choice.channels, kProxyConstants.threads);
  }
  return size *
         std::max(round.rankAway / (exits * rankBandwidth), hostBandwidth > 0 ? round.hostAway / hostBandwidth : 0);
}

CostModel::Parts CostModel::insideHosts(const Candidate& call) const {
  const FabricConstants& fabric = *constants_;
  const size_t protocol = indexOf(call.choice.protocol);
  const int hops = call.round.hops.all;
  const bool inRingKernel = call.isSpecialised && call.kernel == Kernel::ring;
  Parts parts{.start = inRingKernel ? fabric.ringStart : fabric.start,
              .step = (inRingKernel ? fabric.ringStep : fabric.step)[protocol],
              .latency = hops * (inRingKernel ? fabric.ringHop : fabric.hop)[protocol] +
                         (hops - (commSize_.hosts > 1 ? call.round.hops.betweenHosts : 0)) * machine_.localDelay,
              .moving = std::max(movingOnChannels(call), movingInSharedMemory(call))};
  if (const double wire = movingOverInterconnect(call); wire > parts.moving) {
    parts.moving = wire;
    parts.limit = Limit::interconnect;
  }
  if (isDirect(call.choice.algorithm) && call.choice.protocol == Protocol::simple)
    parts.latency += hops * fabric.peerHop * (machine_.ranks - 1);
  return parts;
}

/// The bound that a GPU's channels set where they reach the slots of network links over PCIe.
double CostModel::movingThroughPinnedMemory(const Candidate& call) const {
  const bool hasGpuDirect = machine_.hasKnownWires() && machine_.network == Network::rdma &&
                            !machine_.interconnect.lacksGpuDirect && call.choice.protocol == Protocol::simple;
  if (hasGpuDirect) return 0;
  return call.size * call.round.rankAway /
         (call.choice.channels * kProxyConstants.channelBandwidth[indexOf(call.choice.protocol)]);
}

/// How many slots the busiest proxy thread sends.
double CostModel::proxyMessages(const Candidate& call) const {
  const int channels = call.choice.channels;
  const bool rotatesExits =
      patternOf(call.choice.algorithm) != TrafficPattern::allPairs && !isTransfer(call.shape.collective);
  const int ofRank = ceilDiv(channels, rotatesExits ? std::max(machine_.interconnect.exitGpus, 1) : 1);
  const bool hasThreads = machine_.fabric != Fabric::cpu && kNetworkConstants[indexOf(machine_.network)].takesProcessor;
  return static_cast<double>(call.shape.rounds) * call.round.messages * ofRank /
         (hasThreads ? std::min(ofRank, kProxyConstants.threads) : 1);
}

void CostModel::addNetwork(const Candidate& call, Parts& parts) const {
  const auto& [round, shape, choice, kernel, isSpecialised, size] = call;
  const NetworkConstants& network = kNetworkConstants[indexOf(machine_.network)];
  const auto rounds = static_cast<double>(shape.rounds);
  const double away = movingBetweenHosts(call);
  parts.latency += round.hops.betweenHosts * (network.latency + machine_.networkDelay);
  if (machine_.fabric != Fabric::cpu) {
    const ProxyConstants& proxy = kProxyConstants;
    parts.moving = std::max(parts.moving, movingThroughPinnedMemory(call));
    parts.latency += round.hops.betweenHosts * proxy.latency + (choice.channels - 1) * proxy.channel;
    // The constant was fitted where nearly all steps use the network. On larger hosts many do not.
    parts.step += proxy.step * (machine_.isWired() ? std::min(round.stepsAway / round.stepsPerRound, 1.0) : 1);
  }
  if (away > parts.moving) parts.limit = Limit::network;
  // Moving inside and between hosts overlap from the second round on, unless one thread does both, or they are the
  // levels of a column.
  const bool takeTurns =
      (machine_.fabric == Fabric::cpu && network.takesProcessor) || hasColumns(shape.algorithm, shape.collective);
  parts.moving = std::max(parts.moving, away) + std::min(parts.moving, away) / (takeTurns ? 1 : rounds);
  // Messages that follow each other across ranks cost as much as those that one rank sends.
  parts.messages = std::max<double>(proxyMessages(call), round.hops.betweenHosts) * network.message;
}

double CostModel::overhead(const Candidate& call, const Parts& parts) const {
  const FabricConstants& fabric = *constants_;
  const double steps = static_cast<double>(call.shape.rounds) * call.round.busySteps;
  double time = parts.start + steps * parts.step;
  if (isDirectKernel(call.kernel) && (call.isSpecialised || call.shape.rounds == 1))
    time = call.kernel == Kernel::directTiny ? fabric.tinyStart : fabric.shortStart;
  time += fabric.rankStart * (double(machine_.ranks) / commSize_.hosts - 1);
  if (machine_.launching != Launching::timeSliced) return time;
  // A stream-wait barrier costs a switch between processes, and a kernel that spins costs its whole time slice.
  constexpr double kContextSwitch = 200;
  constexpr double kTimeSlice = 2000;
  return time + (isDirect(call.choice.algorithm) ? kContextSwitch * static_cast<double>(stepCount(call.shape))
                                                 : kTimeSlice * (steps + call.round.hops.all));
}

CostModel::Profile CostModel::withPieces(Profile round, const Shape& shape) {
  const auto steps = static_cast<int>(ColumnHalving::stepsPerRound(shape));
  const auto piecesAway = static_cast<int>(round.oneWayAway * ColumnHalving::width(shape) / shape.chunk);
  // Only `lag` pieces are in flight at once, so every so many of them wait for a further hop.
  round.hops.all += (steps - round.busySteps) / shape.lag;
  round.hops.betweenHosts += piecesAway / shape.lag;
  round.messages += piecesAway;
  round.busySteps = steps;
  return round;
}

CostModel::Profile CostModel::throughSwitch(Profile round, Collective kind) const {
  const bool sums = reduces(kind);
  const bool broadcasts = kind != Collective::reduceScatter;
  const double places = commSize_.rails;
  // What a rank exchanges with one neighbour, for the sums or for the results.
  const double piece = round.withinHost / (sums && broadcasts ? 2 : 1) / (places - 1);
  if (sums) round.busiest.received -= piece * (places - 2);
  if (broadcasts) round.busiest.stored[indexOf(Protocol::simple)] -= piece * (places - 2);
  // As in NvlsModel::predict().
  round.withinHost = piece * (places + (sums && broadcasts ? 1 : 0)) / nvlsEfficiency(machine_);
  return round;
}

double CostModel::microseconds(Collective kind, uint64_t bytes, const Choice& choice) const {
  return predict(cut(kind, bytes, choice), choice).microseconds;
}

Prediction CostModel::predict(Shape shape, const Choice& choice) const {
  // All ranks must reach the same estimate, so it leaves out what may differ between them. Time slices are in
  // overhead().
  shape.rank = shape.root = 0;
  const Kernel kernel = chooseKernel(shape, choice.protocol, {.isAlone = choice.isAlone});
  const bool isSpecialised = machine_.fabric != Fabric::cpu && machine_.launching == Launching::alone &&
                             (isDirectKernel(kernel) || kernel == Kernel::ring);
  const double size = static_cast<double>(shape.bytes) / kBytesPerMicrosecondPerGbps;
  const Profile& round = profile(shape.collective, choice);
  if (shape.usesPool != 0) {
    const uint64_t beforeGrant = (round.rankAway > 0 ? round.networkSlots : round.slots) + 1;
    const uint32_t chunks = chunksInPooledSlot(shape, choice);
    shape.rounds = beforeGrant + ceilDiv<uint64_t>(shape.rounds - beforeGrant, chunks);
    shape.chunk *= chunks;
  }
  if (hasColumns(shape.algorithm, shape.collective))
    return asSum({withPieces(round, shape), shape, choice, kernel, isSpecialised, size});
  if (choice.usesSwitch) {
    Prediction time = asPipeline({throughSwitch(round, shape.collective), shape, choice, kernel, isSpecialised, size});
    time.microseconds += kNvlsLatency;
    return time;
  }
  const Candidate call{round, shape, choice, kernel, isSpecialised, size};
  // A Direct kernel ends each round before it begins the next. CPUs and the Collective kernel overlap them.
  const bool takesRoundsInTurn = isDirectKernel(kernel) && (isSpecialised || shape.rounds == 1);
  const bool isPipelined = machine_.hasLongHops() && machine_.launching != Launching::timeSliced &&
                           round.hops.all > 0 && !usesScratch(choice.algorithm) && !takesRoundsInTurn;
  return isPipelined ? asPipeline(call) : asSum(call);
}

Prediction CostModel::asSum(const Candidate& call) const {
  const auto& [round, shape, choice, kernel, isSpecialised, size] = call;
  const auto rounds = static_cast<double>(shape.rounds);
  Parts parts = insideHosts(call);
  if (machine_.network != Network::none && commSize_.hosts > 1) addNetwork(call, parts);

  // These two do not pipeline their rounds, so each round pays the latency.
  if (usesScratch(choice.algorithm) || (isSpecialised && isDirectKernel(kernel))) parts.latency *= rounds;
  // A chain or tree is not full until the first chunk has reached its end.
  const int fillingSteps = isDirect(choice.algorithm) ? 0 : std::max(round.hops.all - round.busySteps, 0);
  double filling = parts.latency + fillingSteps * parts.moving / (rounds * round.busySteps);
  if (isSpecialised && kernel == Kernel::ring && hasRoot(shape.collective) && commSize_.hosts == 1)
    filling *= constants_->ringFilling;
  const double time = overhead(call, parts) + filling + parts.messages + parts.moving;
  return {time, 2 * parts.moving > time ? parts.limit : Limit::latency};
}

double CostModel::addNetwork(const Candidate& call, Pipeline& pipeline) const {
  const NetworkConstants& network = kNetworkConstants[indexOf(machine_.network)];
  const double nic = machine_.interconnect.nicBandwidth();
  // A slot is sent only once it is full, and handed on only once it has all arrived.
  const double crossing = network.latency + network.message + machine_.networkDelay +
                          (nic > 0 ? call.shape.chunk / kBytesPerMicrosecondPerGbps / nic : 0);
  const Prediction wire{movingBetweenHosts(call), Limit::network};
  const Prediction messages{proxyMessages(call) * network.message, Limit::proxy};
  if (machine_.fabric == Fabric::cpu) {
    // The rank's one thread does it all, for all channels.
    pipeline.moving += wire.microseconds + messages.microseconds;
    return crossing;
  }
  pipeline.eachStep += kProxyConstants.step;
  pipeline.moving = std::max(pipeline.moving, movingThroughPinnedMemory(call));
  pipeline.wire.raiseTo(wire);
  pipeline.wire.raiseTo(messages);
  return crossing + kProxyConstants.latency;
}

Prediction CostModel::asPipeline(const Candidate& call) const {
  const auto& [round, shape, choice, kernel, isSpecialised, size] = call;
  Parts parts = insideHosts(call);
  const double localHop = parts.latency / round.hops.all;
  const bool isGpuTransfer =
      isTransfer(shape.collective) && machine_.fabric != Fabric::cpu && choice.protocol == Protocol::simple;
  Pipeline pipeline{
      .steps = static_cast<double>(shape.rounds) * round.stepsPerRound,
      .slots = static_cast<double>(shape.rounds) * std::min(round.stepsPerRound, round.hops.all),
      .eachStep = parts.step * (isGpuTransfer ? kTransferStepShare : 1),
      .moving = movingOnChannels(call),
      .eachHop = localHop,
      .lag = double(shape.lag),
      .networkSlots = double(round.networkSlots),
      .eachExposedStep =
          call.kernel == Kernel::collective && shape.lag > 1 && machine_.fabric != Fabric::cpu ? kExposedStep : 0,
      .wire = {std::max(movingOverInterconnect(call), movingInSharedMemory(call)), Limit::interconnect}};
  if (machine_.network != Network::none && round.rankAway > 0) {
    const double crossing = addNetwork(call, pipeline);
    pipeline.eachFarHop = localHop + crossing;
    pipeline.eachHop += crossing * round.hops.betweenHosts / round.hops.all;
    if (machine_.fabric != Fabric::cpu) parts.start += (choice.channels - 1) * kProxyConstants.channel;
  }
  // Along a send, a chain or a tree no rank's slots depend on what it has sent itself, so only credits hold it back.
  const bool isOneWay = isTransfer(shape.collective) || patternOf(choice.algorithm) == TrafficPattern::tree ||
                        (hasRoot(shape.collective) && !isDirect(choice.algorithm));
  pipeline.eachBlockingHop = isOneWay ? localHop : pipeline.eachHop;
  if (isSpecialised && kernel == Kernel::ring && choice.protocol == Protocol::simple)
    pipeline.eachBlockingHop += kRingHeaderLag;
  Prediction running = pipeline.predict();
  // Ranks that share their memory wait in step, so no other rank's traffic fills a delay.
  if (const double shared = movingInSharedMemory(call); shared > 0)
    running.raiseTo({shared + pipeline.slots * machine_.localDelay / pipeline.lag, Limit::window});

  // A chain or tree is not full until the first chunk has reached its end. A direct algorithm waits for its second hop
  // too, but `running` has the time of that hop's bytes.
  const double eachMove = std::max(pipeline.moving, pipeline.wire.microseconds) / pipeline.steps;
  const double filling = std::max(round.hops.all - round.stepsPerRound, 0) *
                         (pipeline.eachHop + (isDirect(choice.algorithm) ? 0 : parts.step + eachMove));
  const double time = parts.start + filling + running.microseconds;
  const double moving = std::max(pipeline.moving, pipeline.wire.microseconds);
  // A call whose rounds are all in flight at once never waits for a window, only for its hops.
  const bool isMostlyHops = shape.rounds <= shape.lag && 2 * moving < time;
  return {time, isMostlyHops || 2 * running.microseconds < time ? Limit::latency : running.limit};
}

}  // namespace braid
