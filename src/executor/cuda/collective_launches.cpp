#include <algorithm>

#include "algorithm/algorithms.hpp"
#include "algorithm/buffers.hpp"
#include "algorithm/staging.hpp"
#include "executor/cuda/launches.hpp"

namespace braid::gpu {
namespace {

void requireSameCalls(std::span<const Participant> ranks) {
  const auto describe = [](const Participant& rank, size_t i) {
    const auto& tasks = rank.schedule->collectives;
    return text("rank {} {}", rank.resources->connections().rank,
                i < tasks.size() ? tasks[i].signature.toString() : "none");
  };
  const auto& first = ranks.front().schedule->collectives;
  for (const Participant& rank : ranks.subspan(1)) {
    const auto& other = rank.schedule->collectives;
    const auto [left, right] = std::ranges::mismatch(first, other, {}, &Task::hash, &Task::hash);
    if (left == first.end() && right == other.end()) continue;
    const size_t i = left - first.begin();
    fail(ncclInvalidUsage, "a call in the group differs: {}; {}", describe(ranks.front(), i), describe(rank, i));
  }
}

void requireQueues(std::span<const Participant> ranks) {
  const Sharing& sharing = ranks.front().resources->sharing();
  if (sharing.threads - std::ssize(ranks) < hardwareQueues()) return;
  fail(ncclInvalidUsage,
       "{} ranks of this process share a GPU with {} hardware queues, where their kernels would wait behind each other "
       "for ever. Set CUDA_DEVICE_MAX_CONNECTIONS=32, or issue the calls of all of them in one group",
       sharing.threads, hardwareQueues());
}

/// The registrations that a launch offers, which must stay until it has ended.
class Offers {
 public:
  Offer add(const Participant& rank, const Task& task) {
    const Shape& shape = task.shape;
    const GpuRegistry* registry = rank.resources->registryForCalls();
    if (registry == nullptr) return {};
    if (task.protocol != Protocol::simple || !isDirect(shape.algorithm)) return {.isAsked = task.seeksZeroCopy};
    // Peers read and write whole packs, and know nothing of this rank's factor.
    const uintptr_t bits =
        reinterpret_cast<uintptr_t>(task.input) | reinterpret_cast<uintptr_t>(task.output) | shape.bytes;
    if (bits % 16 != 0 || task.reduction.factor != Factor::none) return {.isAsked = true};

    // In place, it would overwrite blocks that peers still read.
    if (shape.collective == Collective::allToAll && task.input == task.output) return {.isAsked = true};

    const Blocks blocks = blocksOf(shape.collective, shape.ranks, shape.rank == shape.root);
    const auto input = registry->find(task.input, blocks.input * shape.bytes);
    const auto output = registry->find(task.output, blocks.output * shape.bytes);
    if ((blocks.input > 0 && !input) || (blocks.output > 0 && !output)) return {.isAsked = true};
    return {.isAsked = true, .isMade = true, .input = use(rank, input), .output = use(rank, output)};
  }

  void launched(cudaStream_t stream) const {
    for (const auto& each : eager_) check(cudaEventRecord(each->lastCall.get(), stream), "record an event");
  }

 private:
  uint16_t use(const Participant& rank, const std::shared_ptr<Registration>& registration) {
    if (!registration) return 0;
    if (rank.graph != nullptr) {
      rank.graph->keep(registration);
    } else if (std::ranges::count(eager_, registration) == 0) {
      eager_.push_back(registration);
    }
    return registration->entry;
  }

  std::vector<std::shared_ptr<Registration>> eager_;
};

Job jobOf(const Task& task, Offer offer = {}) {
  Job job{task, task.reduction, offer};
  if (isStaged(task.shape.algorithm)) job.task.reduction = partialReduction(task.reduction);
  return job;
}

CollectiveArguments argumentsFor(const Participant& rank, const Job& job) {
  return {.members = {rank.resources->state()},
          .retirements = {rank.retirement},
          .tasksEach = 1,
          .ports = rank.resources->ports(),

          .jobs = {job}};
}

void launchGathered(const Participant& rank, cudaStream_t stream) {
  const Task& task = rank.schedule->collectives.front();
  const Bundle& bundle = rank.schedule->bundles.front();
  BundleArguments arguments{.rank = rank.resources->state(),
                            .bytes = static_cast<uint32_t>(task.shape.bytes),
                            .chunk = task.shape.chunk,
                            .rounds = static_cast<int>(task.shape.rounds),
                            .ranks = task.shape.ranks,
                            .retirement = rank.retirement,
                            .reduction = task.reduction,
                            .hash = task.hash,
                            .signature = task.signature};
  uint64_t tile = 0;
  for (const LocalCopy& call : bundle.calls) {
    arguments.firstTiles[arguments.count] = static_cast<uint16_t>(tile);
    arguments.calls[arguments.count++] = call;
    tile += ceilDiv<uint64_t>(call.bytes, kGatheredAlignment);
  }
  const auto warps = 1 + task.shape.chunk / kGatheredAlignment;
  launchFor({&rank, 1}, rank.resources->runtime().bundleKernel(),
            {.blocks = task.shape.channels, .threads = kWarp * warps}, &arguments, stream);
}

/// A step of a direct algorithm needs only the peers' earlier steps.
bool takesTurns(const Participant& rank, const Task& task) {
  return rank.resources->turnstile() != nullptr && isDirect(task.shape.algorithm);
}

void launchInTurns(const Participant& rank, const Task& task, cudaStream_t stream) {
  const Runtime& runtime = rank.resources->runtime();
  CollectiveArguments arguments = argumentsFor(rank, jobOf(task));
  const uint64_t steps = stepCount(task.shape);
  for (uint64_t step = 0; step < steps; ++step) {
    if (step > 0) rank.resources->turnstile()->pass(runtime, rank.resources->state(), stream);
    arguments.steps = {step, step + 1 < steps ? step + 1 : StepRange{}.end};
    launchFor({&rank, 1}, runtime.collectiveKernel(task.protocol),
              {.blocks = task.firstChannel + task.shape.channels, .startsEarly = step == 0}, &arguments, stream);
  }
}

/// The same call under a direct algorithm, as far as zero copy needs it.
Task asDirect(Task task) {
  const Collective kind = task.shape.collective;
  task.shape.algorithm = TwoShot::serves(kind) ? Algorithm::twoShot : Algorithm::oneShot;
  task.protocol = Protocol::simple;
  if (task.signature.op == Operator::average) {
    task.reduction.factor = Factor::none;
    task.reduction.divisor = task.shape.ranks;
  }
  return task;
}

/// The kernels for lone calls have no code for zero copy, so an offer takes a launch of its own.
Stance offerFirst(const Participant& rank, const Task& task, cudaStream_t stream) {
  if (!task.seeksZeroCopy) return Stance::none;
  const Task direct = asDirect(task);
  Offers offers;
  Offer offer = offers.add(rank, direct);
  if (!offer.isMade) return offer.isAsked ? Stance::refuses : Stance::none;
  offer.isAll = true;
  const CollectiveArguments arguments = argumentsFor(rank, jobOf(direct, offer));
  launchFor({&rank, 1}, rank.resources->runtime().collectiveKernel(Protocol::simple), {.blocks = task.shape.channels},
            &arguments, stream);
  offers.launched(stream);
  return Stance::hasOffered;
}

/// Launches the tasks from `first` on that fit one kernel, and returns the index of the next.
size_t launchSome(std::span<const Participant> ranks, size_t first, cudaStream_t stream) {
  const auto& tasks = ranks.front().schedule->collectives;
  const Protocol protocol = tasks[first].protocol;
  const size_t end = std::min(tasks.size(), first + CollectiveArguments::kMaxTasks / ranks.size());
  size_t last = first;
  int blocks = 0;
  for (; last < end && tasks[last].protocol == protocol && !takesTurns(ranks.front(), tasks[last]); ++last) {
    blocks = std::max(blocks, tasks[last].firstChannel + tasks[last].shape.channels);
  }
  CollectiveArguments arguments{.tasksEach = static_cast<int>(last - first), .ports = ranks.front().resources->ports()};
  Offers offers;
  for (size_t member = 0, place = 0; member < ranks.size(); ++member) {
    arguments.members[member] = ranks[member].resources->state();
    arguments.retirements[member] = ranks[member].retirement;
    for (size_t i = first; i < last; ++i, ++place) {
      const Task& task = ranks[member].schedule->collectives[i];
      arguments.jobs[place] = jobOf(task, offers.add(ranks[member], task));
    }
  }
  launchFor(ranks, ranks.front().resources->runtime().collectiveKernel(protocol),
            {.blocks = blocks, .members = static_cast<int>(ranks.size())}, &arguments, stream);
  offers.launched(stream);
  return last;
}

}  // namespace

void launchCollective(const Participant& rank, const Task& task, cudaStream_t stream) {
  requireQueues({&rank, 1});
  if (takesTurns(rank, task)) return launchInTurns(rank, task, stream);
  if (hasLoneKernel(task)) return launchLoneCall(rank, task, offerFirst(rank, task, stream), stream);
  Offers offers;
  const CollectiveArguments arguments = argumentsFor(rank, jobOf(task, offers.add(rank, task)));
  launchFor({&rank, 1}, rank.resources->runtime().collectiveKernel(task.protocol), {.blocks = task.shape.channels},
            &arguments, stream);
  offers.launched(stream);
}

void launchCollectives(std::span<const Participant> ranks, cudaStream_t stream) {
  if (ranks.size() > CollectiveArguments::kMaxMembers) {
    fail(ncclInvalidUsage, "one thread can drive at most {} ranks on a GPU", CollectiveArguments::kMaxMembers);
  }
  requireQueues(ranks);
  requireSameCalls(ranks);
  if (ranks.front().schedule->isGathered) return launchGathered(ranks.front(), stream);
  launchCopiesBefore(ranks, stream);
  const auto& tasks = ranks.front().schedule->collectives;
  if (ranks.size() == 1 && tasks.size() == 1) return launchCollective(ranks.front(), tasks.front(), stream);
  for (size_t next = 0; next < tasks.size();) {
    if (takesTurns(ranks.front(), tasks[next])) {
      launchInTurns(ranks.front(), tasks[next++], stream);
    } else {
      next = launchSome(ranks, next, stream);
    }
  }
}

}  // namespace braid::gpu
