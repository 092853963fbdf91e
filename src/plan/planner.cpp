#include "plan/planner.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <tuple>

#include "algorithm/buffers.hpp"
#include "algorithm/scratch.hpp"
#include "base/error.hpp"
#include "plan/footprint.hpp"
#include "plan/kernel_choice.hpp"
#include "plan/norm_plan.hpp"

namespace braid {
namespace {

/// A call in a group gets a channel for every so many bytes, even beyond its fair share, since it keeps those busy.
constexpr uint64_t kBytesThatFillAChannel = kMiB;

/// Buckets end at 5, 6, 7 and 8 times each power of two.
size_t bucketOf(uint64_t bytes) {
  const uint64_t last = std::max<uint64_t>(bytes, 5) - 1;
  const size_t octave = std::bit_width(last) - 3;
  return 4 * octave + (last >> octave) - 4;
}

uint64_t largestIn(size_t bucket) { return (5 + bucket % 4) << (bucket / 4); }

size_t rowOf(Collective kind) { return std::min(indexOf(kind), kCollectiveCount); }

Reduction reductionFor(const Call& call, Algorithm algorithm, int ranks) {
  if (usesScratch(algorithm) && !reduces(call.signature.collective)) return {};  // Its loads and stores copy bytes.
  const TypeFacts& type = kTypes[call.signature.type];
  const Operator op = call.signature.op;
  Reduction how{.factorBits = call.factorBits,
                .type = call.signature.type,
                .factor = call.factor,
                .wantsMax = op == Operator::max,
                .isSigned = type.isSignedInteger};
  if (op == Operator::product) how.fold = Fold::product;
  if (op == Operator::max || op == Operator::min) how.fold = Fold::extremum;
  if (op == Operator::bitAnd) how.fold = Fold::bitAnd;
  if (op == Operator::bitOr) how.fold = Fold::bitOr;
  if (op == Operator::bitXor) how.fold = Fold::bitXor;
  if (op != Operator::average || ranks == 1) return how;
  if (isExact(algorithm) || !type.isFloat) {
    how.divisor = ranks;
    return how;
  }
  // Partial sums travel in the element type here, and could overflow it unless they are scaled first.
  how.factor = Factor::immediate;
  how.factorBits = withElement(call.signature.dataType(), [&]<class Element>(Element) -> uint64_t {
    return Element::narrow(static_cast<typename Element::Wide>(1.0 / ranks));
  });
  return how;
}

/// Turns a rank's sends to itself and their receives into local copies, pairing them in order.
void matchOwnTransfers(const std::vector<Call>& sends, const std::vector<Call>& receives, Schedule& schedule) {
  if (sends.size() != receives.size()) {
    fail(ncclInvalidUsage, "a rank's sends to itself need their receives in the same group: it has {} and {}",
         sends.size(), receives.size());
  }
  for (size_t i = 0; i < sends.size(); ++i) {
    const uint64_t bytes = sends[i].signature.bytes();
    if (bytes != receives[i].signature.bytes()) {
      fail(ncclInvalidUsage, "a rank's send to itself has {} bytes and its receive {}", bytes,
           receives[i].signature.bytes());
    }
    if (bytes > 0 && sends[i].input != receives[i].output) {
      schedule.copies.push_back({sends[i].input, receives[i].output, bytes});
    }
  }
}

}  // namespace

Planner::Planner(const Machine& machine, const Settings& settings, int rank, bool isTimeSliced)
    : machine_(machine),
      rank_(rank),
      hasStreamBarrier_(isTimeSliced && machine.network == Network::none),
      model_(machine),
      enabled_(enabledAlgorithms(machine, settings)) {
  for (size_t row = 0; row < kCollectiveCount; ++row) {
    const auto kind = static_cast<Collective>(row);
    table_[row] = tabulate(kind, optionsFor(kind));
    if (reduces(kind)) exactTable_[row] = tabulateExact(kind);
  }
  for (const Distance distance : std::span(kDistances).first(machine.placeOfRank.empty() ? 1 : kDistances.size())) {
    Options options = optionsFor(Collective::send);
    options.distance = distance;
    table_[kCollectiveCount + indexOf(distance)] = tabulate(Collective::send, options);
    options.algorithms = {&MeshPair::kId, 1};
    if (canRun(machine, MeshPair::kId)) loweredRows_[indexOf(distance)] = tabulate(Collective::send, options);
  }
  for (size_t kind = 0; kind < kCollectiveCount; ++kind)
    latencyBound_[kind] = largestBoundByLatency(static_cast<Collective>(kind));
  for (size_t kind = 0; kind < kCollectiveCount; ++kind)
    nvlsFrom_[kind] = smallestForNvls(static_cast<Collective>(kind));
  // Fusion adds two copies through the staging buffer, which pays while a call's time is mostly latency. It also pays
  // only for more calls than there are channels, since calls that each get a channel run side by side anyway, unless
  // the ranks are time-sliced.
  const int smallCallChannels = std::min(
      model_.channelsFor(Collective::allReduce, table_[indexOf(Collective::allReduce)][0]), machine.maxChannels);
  fusion_ = {.callBytes = latencyBound_[indexOf(Collective::allReduce)],
             .fusedBytes = settings.fusionDisabled ? 0 : settings.fusionBytes,
             .fewestCalls = machine.launching == Launching::timeSliced ? 2 : size_t(smallCallChannels) + 1,
             .mostCalls = machine.fabric == Fabric::cpu ? SIZE_MAX : kMaxStagedCalls};
  // The Fused kernel cannot serve several ranks in one launch, nor wait between launches as time-sliced ranks do.
  const size_t row = indexOf(Collective::allReduce);
  if (machine.fabric != Fabric::cpu && machine.network == Network::none && machine.launching == Launching::alone &&
      machine.ranks > 1 && machine.ranks <= kMaxFusedRanks && table_[row][0].algorithm == Algorithm::oneShot &&
      table_[row][0].protocol == Protocol::ll) {
    fusedChunk_ = std::min(machine.routes[indexOf(Route::fan)].slotPayload[indexOf(Protocol::ll)], kMaxFusedChunk);
  }
}

uint64_t Planner::largestBoundByLatency(Collective kind) const {
  if (machine_.ranks == 1 || enabled_.algorithms[indexOf(kind)].empty()) return 0;
  const auto timeOf = [&](size_t bucket) {
    return model_.microseconds(kind, largestIn(bucket), table_[rowOf(kind)][bucket]);
  };
  // A call counts as bound by latency until it takes this many times as long as the smallest.
  constexpr double kLatencies = 3;
  size_t bucket = 0;
  while (bucket + 1 < kBuckets && timeOf(bucket + 1) < kLatencies * timeOf(0)) ++bucket;
  return largestIn(bucket);
}

Planner::Options Planner::optionsFor(Collective kind) const {
  if (!isTransfer(kind))
    return {enabled_.algorithms[indexOf(kind)], enabled_.protocols[indexOf(kind)], machine_.maxChannels};
  return {{&Pair::kId, 1}, enabled_.protocols[indexOf(Collective::allToAll)], machine_.maxChannels};
}

Planner::Row Planner::tabulate(Collective kind, const Options& options) const {
  Row row;
  for (size_t bucket = 0; bucket < kBuckets; ++bucket) row[bucket] = choose(kind, largestIn(bucket), options, 1);
  return row;
}

Planner::Row Planner::tabulateExact(Collective kind) const {
  Options options = optionsFor(kind);
  options.algorithms = enabled_.exact[indexOf(kind)];
  Row row = table_[indexOf(kind)];
  for (size_t bucket = 0; bucket < kBuckets; ++bucket) {
    if (!isExact(row[bucket].algorithm)) row[bucket] = choose(kind, largestIn(bucket), options, 1);
  }
  return row;
}

Choice Planner::choose(Collective kind, uint64_t bytes, const Options& options, int groupSize) const {
  // As many calls run at once as fit the channels.
  const auto concurrent = static_cast<uint8_t>(std::min(groupSize, machine_.maxChannels / options.channels));
  Choice best{.isAlone = groupSize == 1};
  double least = std::numeric_limits<double>::infinity();
  for (const Algorithm algorithm : options.algorithms) {
    for (const Protocol protocol : options.protocols) {
      const Choice tried{.algorithm = algorithm,
                         .protocol = protocol,
                         .isAlone = groupSize == 1,
                         .concurrent = concurrent,
                         .distance = options.distance};
      const Choice choice = model_.withChannels(kind, bytes, tried, options.channels);
      if (const double time = model_.microseconds(kind, bytes, choice); time < least) {
        least = time;
        best = choice;
      }
    }
  }
  return best;
}

Task Planner::build(const Call& call, const Choice& choice) const {
  const Signature& signature = call.signature;
  if (!isTransfer(signature.collective) && !isOneTask(signature)) {
    // Sends and receives move its data. A task with no steps still numbers it and logs it.
    return {.shape = {.channels = 1, .collective = signature.collective, .algorithm = MeshPair::kId},
            .signature = signature,
            .hash = signature.hash(),
            .isAlone = false};
  }
  if (choice.isAlone && choosesNvls(signature)) return planForNvls(call, nvls_);
  const bool widens = usesScratch(choice.algorithm) && reduces(signature.collective);
  Task task{.shape = model_.cut(signature.collective, signature.bytes(), choice,
                                widens ? wideningOf(signature.dataType()) : 1),
            .input = call.input,
            .output = call.output,
            .reduction = reductionFor(call, choice.algorithm, machine_.ranks),
            .signature = signature,
            .hash = signature.hash(),
            .protocol = choice.protocol,
            .isAlone = choice.isAlone,
            .isSwap = call.isSwap};
  task.shape.rank = rank_;
  task.shape.root = signature.collective == Collective::allReduce ? 0 : signature.root;  // See Signature::root.
  task.kernel =
      chooseKernel(task.shape, task.protocol, {task.isAlone, task.reduction.factor != Factor::none, hasStreamBarrier_});
  task.seeksZeroCopy = seeksZeroCopy(signature, choice);
  return task;
}

Task Planner::plan(const Call& call) const { return build(call, loneChoice(call.signature)); }

bool Planner::seeksZeroCopy(const Signature& call, const Choice& choice) const {
  if (!choice.isAlone || isTransfer(call.collective) || call.isFused()) return false;
  // Zero copy is a direct algorithm under Simple without its copies, so it always beats that plan.
  if (choice.protocol == Protocol::simple && isDirect(choice.algorithm)) return true;
  // Zero copy costs two barriers, which pay only once a call is bound by bandwidth. Over PCIe the bus sets the pace,
  // and a ring loads it best. A user who has ruled out the direct algorithms or Simple has ruled out zero copy too.
  const size_t kind = indexOf(call.collective);
  return call.bytes() > latencyBound_[kind] && machine_.fabric != Fabric::pcie &&
         std::ranges::any_of(enabled_.algorithms[kind], isDirect) &&
         std::ranges::count(enabled_.protocols[kind], Protocol::simple) > 0;
}

/// A replay keeps the carrier's algorithm, so that it obeys the same settings. A GPU has a kernel for it only under
/// Simple.
Task Planner::planReplay(const FusedAllReduce& fused, const Task& carrier) const {
  Call largest{carrier.signature};
  largest.signature.count =
      std::ranges::max(fused.calls, {}, &FusedCall::bytes).bytes / kTypes[carrier.signature.type].bytes;
  Task replay = build(largest, {carrier.shape.algorithm, Protocol::simple, /*channels=*/1});
  replay.continuesCall = true;
  return replay;
}

Schedule Planner::schedule(std::span<const Call> calls) const {
  Schedule schedule;
  std::vector<Call> collectives;
  const auto isCollective = [](const Call& call) { return !isTransfer(call.signature.collective); };
  collectives.reserve(std::ranges::count_if(calls, isCollective));
  std::ranges::copy_if(calls, std::back_inserter(collectives), isCollective);
  if (collectives.size() < calls.size()) planTransfers(calls, schedule);
  if (!collectives.empty() && !planForFusedKernel(collectives, schedule)) {
    schedule.fused = fuse(collectives, fusion_, machine_.ranks);
    planCollectives(std::move(collectives), schedule);
  }
  return schedule;
}

bool Planner::planForFusedKernel(std::vector<Call>& calls, Schedule& schedule) const {
  if (fusedChunk_ == 0 || calls.size() < 2) return false;
  const uint64_t most = std::min(fusion_.fusedBytes, uint64_t{fusedChunk_} * kMaxFusedRounds * machine_.maxChannels);
  const FusionLimits limits{.callBytes = most,
                            .fusedBytes = most,
                            .mostCalls = kMaxFusedCalls,
                            .alignment = kLlTilePayload,
                            .isStaged = false};
  if (fusableRun(calls, limits, machine_.ranks) < calls.size()) return false;
  schedule.fused = fuse(calls, limits, machine_.ranks);

  const uint64_t bytes = schedule.fused.front().bytes;
  Choice choice = model_.withChannels(Collective::allReduce, bytes,
                                      {.algorithm = Algorithm::oneShot, .protocol = Protocol::ll, .isAlone = false},
                                      machine_.maxChannels);
  choice.channels = static_cast<uint8_t>(
      std::clamp<uint64_t>(ceilDiv<uint64_t>(bytes, fusedChunk_), choice.channels, machine_.maxChannels));
  Task& task = schedule.collectives.emplace_back(build(calls.front(), choice));
  Shape& shape = task.shape;
  shape.rounds = ceilDiv(bytes, uint64_t{fusedChunk_} * shape.channels);
  shape.chunk = roundUp<uint64_t>(ceilDiv(bytes, shape.rounds * shape.channels), kLlTilePayload);
  task.kernel = Kernel::fused;
  return true;
}

const Choice& Planner::loneChoice(const Signature& call) const {
  const size_t far = isTransfer(call.collective) ? indexOf(machine_.distanceBetween(rank_, call.root)) : 0;
  const Row& row =
      enabled_.needsExact(call) ? exactTable_[indexOf(call.collective)] : table_[rowOf(call.collective) + far];
  return lookUp(row, call.bytes());
}

const Choice& Planner::lookUp(const Row& row, uint64_t bytes) { return row[std::min(bucketOf(bytes), kBuckets - 1)]; }

Choice Planner::chooseInGroup(const Signature& call, double groupBytes, bool mayRunAlone, const Task* before) const {
  const uint64_t bytes = call.bytes();
  const int channels = machine_.maxChannels;
  const auto fairShare = static_cast<uint64_t>(channels * static_cast<double>(bytes) / groupBytes);
  const auto limit =
      static_cast<int>(std::clamp<uint64_t>(std::max(fairShare, bytes / kBytesThatFillAChannel), 1, channels));
  Options options = optionsFor(call.collective);
  options.channels = limit;
  if (enabled_.needsExact(call)) options.algorithms = enabled_.exact[indexOf(call.collective)];
  const auto timeOf = [&](const Choice& choice) { return model_.microseconds(call.collective, bytes, choice); };
  Choice shared = choose(call.collective, bytes, options, static_cast<int>(call.groupSize));
  // A kernel has one protocol, so a call that changes it starts a launch, and waits for the one before. That costs
  // about as much as two of the smallest calls.
  const auto kept = before != nullptr && before->protocol != shared.protocol
                        ? std::ranges::find(options.protocols, before->protocol)
                        : options.protocols.end();
  if (kept != options.protocols.end()) {
    options.protocols = {&*kept, 1};
    const Choice alike = choose(call.collective, bytes, options, static_cast<int>(call.groupSize));
    const double launch = 2 * model_.microseconds(call.collective, largestIn(0), table_[rowOf(call.collective)][0]);
    if (timeOf(alike) <= timeOf(shared) + launch) shared = alike;
  }
  if (!mayRunAlone || bytes <= latencyBound_[indexOf(call.collective)]) return shared;
  // A lone call gets all channels and on a GPU a faster kernel. That wins if the calls that would have run side by side
  // take less time one after another.
  const Choice& lone = loneChoice(call);
  return limit == channels || timeOf(lone) * shared.concurrent <= timeOf(shared) ? lone : shared;
}

void Planner::planCollectives(std::vector<Call> calls, Schedule& schedule) const {
  const auto isOwnPhase = [&](const Signature& call) {
    return call.isFused() || call.isConfigured() || call.isNormed() || !isOneTask(call);
  };
  double total = 0;
  for (const Call& call : calls) total += isOwnPhase(call.signature) ? 0 : static_cast<double>(call.signature.bytes());
  std::vector<Task>& tasks = schedule.collectives;
  tasks.reserve(calls.size());
  const bool onGpu = machine_.fabric != Fabric::cpu;
  size_t mayRunAlone = onGpu ? kMostCallsApart : 0;
  Footprint earlier(rank_, machine_.ranks);
  Choice choice;
  int nextChannel = 0;
  for (size_t i = 0; i < calls.size(); ++i) {
    Signature& signature = calls[i].signature;
    signature.place = i;
    if (!signature.isConfigured()) signature.groupSize = calls.size();
    const bool startsPhase = i == 0 || isOwnPhase(signature) || isOwnPhase(tasks.back().signature);
    // Other ranks may make a group's only call outside any group, and must plan alike.
    if (calls.size() == 1 || isOwnPhase(signature)) {
      choice = loneChoice(signature);
    } else if (startsPhase || choice.isAlone || signature.collective != tasks.back().signature.collective ||
               signature.bytes() != tasks.back().signature.bytes() ||
               enabled_.needsExact(signature) != enabled_.needsExact(tasks.back().signature)) {
      const bool mayShareLaunch = onGpu && !startsPhase && !choice.isAlone;
      choice = chooseInGroup(signature, total, mayRunAlone > 0, mayShareLaunch ? &tasks.back() : nullptr);
      if (choice.isAlone) --mayRunAlone;
    }
    if (signature.isNormed()) requireExactAlgorithm(enabled_);
    Task& task = tasks.emplace_back(signature.isConfigured() ? planConfigured(calls[i]) : build(calls[i], choice));
    if (const auto& norm = calls[i].norm) {
      planNorm(task, *norm, machine_, enabled_);
      schedule.norms.push_back({signature.place, *norm});
    }
    const int channels = std::min(model_.channelsFor(signature.collective, choice), machine_.maxChannels);
    if (startsPhase || task.isAlone || nextChannel + task.shape.channels > channels) nextChannel = 0;
    task.firstChannel = static_cast<uint8_t>(nextChannel);
    nextChannel += task.shape.channels;

    if (startsPhase) earlier.clear();
    const bool conflicts = calls.size() > 1 && !isOwnPhase(signature) && earlier.addAfterConflicts(calls[i]);
    task.waitsForEarlier = startsPhase || conflicts;
    if (!isOneTask(signature)) schedule.lowered.push_back(lower(calls[i]));
  }
  for (FusedAllReduce& fused : schedule.fused) fused.replay = planReplay(fused, tasks[fused.place]);
}

/// `calls` are all of the group's.
void Planner::planTransfers(std::span<const Call> calls, Schedule& schedule) const {
  Footprint collectives(rank_, machine_.ranks);
  for (const Call& call : calls) {
    if (!isTransfer(call.signature.collective)) collectives.add(call);
  }
  std::vector<Call> ownSends;
  std::vector<Call> ownReceives;
  schedule.transfers.reserve(calls.size());
  for (const Call& call : calls) {
    if (!isTransfer(call.signature.collective)) continue;
    if (call.signature.root != rank_) {
      schedule.transfers.emplace_back(plan(call)).waitsForEarlier = collectives.conflictsWith(call);
    } else {
      (call.signature.collective == Collective::send ? ownSends : ownReceives).push_back(call);
    }
  }
  matchOwnTransfers(ownSends, ownReceives, schedule);
  sortIntoQueues(schedule.transfers);
  // If this rank both sends and receives, the others usually do too. On a shared GPU all their pools together would
  // outgrow L2, so such a group does without.
  std::vector<Task>& tasks = schedule.transfers;
  if (machine_.isWired() || machine_.network != Network::none || tasks.empty()) return;
  if (tasks.front().shape.collective == tasks.back().shape.collective) return;
  for (Task& task : tasks) task.shape.usesPool = 0;
}

/// Each rank starts with its own neighbour, so that no rank is everyone's target at once.
void Planner::sortIntoQueues(std::vector<Task>& transfers) const {
  const auto order = [&](const Task& task) {
    const int ahead = task.shape.root - rank_;
    const bool sends = task.shape.collective == Collective::send;
    return std::tuple(!sends, ((sends ? ahead : -ahead) + machine_.ranks) % machine_.ranks);
  };
  // A stable sort allocates even if it has nothing to move, which shows in a small group's time.
  if (!std::ranges::is_sorted(transfers, {}, order)) std::ranges::stable_sort(transfers, {}, order);
}

Prediction Planner::predict(const Task& task) const {
  const Shape& shape = task.shape;
  if (shape.rounds == 0) return {};
  if (task.kernel == Kernel::nvls) return predictNvls(shape);
  Choice choice{shape.algorithm, task.protocol, shape.channels, task.isAlone};
  if (isTransfer(shape.collective)) choice.distance = machine_.distanceBetween(rank_, shape.root);
  return model_.predict(shape, choice);
}

double Planner::microseconds(const Schedule& schedule) const {
  std::array<double, kMaxChannels> busy{};
  for (const Task& task : schedule.collectives) {
    if (task.waitsForEarlier) busy.fill(std::ranges::max(busy));
    const LoweredCollective* lowered = schedule.loweredOf(task);
    const double time = (lowered != nullptr ? predict(*lowered) : predict(task)).microseconds;
    const auto channels = std::span(busy).subspan(task.firstChannel, task.shape.channels);
    std::ranges::fill(channels, std::ranges::max(channels) + time);
  }
  return std::ranges::max(busy) + predictQueues(schedule.transfers).microseconds;
}

std::string Planner::describe(Collective kind, ncclDataType_t type) const {
  if (!isTransfer(kind) && enabled_.algorithms[indexOf(kind)].empty()) return "as sends and receives";
  const Signature sum{.collective = kind, .type = static_cast<uint8_t>(type)};
  const Row& row = enabled_.needsExact(sum) ? exactTable_[indexOf(kind)] : table_[rowOf(kind)];
  std::vector<std::string> ranges;
  for (size_t bucket = 0; bucket < kBuckets; ++bucket) {
    const Choice& here = row[bucket];
    const bool isLast = bucket + 1 == kBuckets;
    if (!isLast && here.algorithm == row[bucket + 1].algorithm && here.protocol == row[bucket + 1].protocol) continue;
    ranges.push_back(text("{}/{} on up to {} channel{}{}", nameOf(here.algorithm), nameOf(here.protocol), here.channels,
                          here.channels == 1 ? "" : "s", isLast ? "" : " to " + formatBytes(largestIn(bucket))));
  }
  return join(ranges, ", then ") + describeNvls(sum);
}

}  // namespace braid
