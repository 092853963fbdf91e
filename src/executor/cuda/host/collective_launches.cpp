#include <algorithm>

#include "algorithm/algorithms.hpp"
#include "algorithm/scratch.hpp"
#include "executor/cuda/host/launches.hpp"
#include "executor/cuda/host/zero_copy_launch.hpp"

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

Job jobOf(const Task& task) {
  Job job{task, task.reduction};
  if (usesScratch(task.shape.algorithm)) job.task.reduction = partialReduction(task.reduction);
  return job;
}

/// `tasksOf(rank)` gives each rank's tasks, which have one protocol.
template <class TasksOf>
CollectiveArguments argumentsFor(std::span<const Participant> ranks, TasksOf tasksOf) {
  CollectiveArguments arguments{.tasksEach = static_cast<int>(tasksOf(ranks.front()).size()),
                                .ports = ranks.front().resources->ports()};
  auto* job = arguments.jobs.begin();
  for (size_t member = 0; member < ranks.size(); ++member) {
    arguments.members[member] = ranks[member].resources->state();
    arguments.completions[member] = ranks[member].completion;
    job = std::ranges::transform(tasksOf(ranks[member]), job, jobOf).out;
  }
  return arguments;
}

void launch(std::span<const Participant> ranks, const CollectiveArguments& arguments, cudaStream_t stream) {
  Grid grid{.members = static_cast<int>(ranks.size()), .usesPdl = arguments.steps.first == 0};
  for (const Job& job : std::span(arguments.jobs).first(arguments.tasksEach))
    grid.blocks = std::max(grid.blocks, job.task.firstChannel + job.task.shape.channels);
  launchFor(ranks, ranks.front().resources->runtime().collectiveKernel(arguments.jobs.front().task.protocol), grid,
            &arguments, stream);
}

void launchFused(const Participant& rank, cudaStream_t stream) {
  const Task& task = rank.schedule->collectives.front();
  const FusedAllReduce& bundle = rank.schedule->fused.front();
  FusedArguments arguments{.rank = rank.resources->state(),
                           .bytes = static_cast<uint32_t>(task.shape.bytes),
                           .chunk = task.shape.chunk,
                           .rounds = static_cast<int>(task.shape.rounds),
                           .ranks = task.shape.ranks,
                           .completion = rank.completion,
                           .reduction = task.reduction,
                           .hash = task.hash,
                           .signature = task.signature};
  uint64_t tile = 0;
  for (const LocalCopy& call : bundle.calls) {
    arguments.firstTiles[arguments.count] = static_cast<uint16_t>(tile);
    arguments.calls[arguments.count++] = call;
    tile += ceilDiv<uint64_t>(call.bytes, kFusedAlignment);
  }
  const auto warps = 1 + task.shape.chunk / kFusedAlignment;
  launchFor({&rank, 1}, rank.resources->runtime().fusedKernel(),
            {.blocks = task.shape.channels, .threads = kWarp * warps}, &arguments, stream);
}

/// A step of a direct algorithm needs only the peers' earlier steps.
bool isTimeSliced(const Participant& rank, const Task& task) {
  return rank.resources->streamBarrier() != nullptr && isDirect(task.shape.algorithm);
}

void launchTimeSliced(const Participant& rank, const Task& task, cudaStream_t stream) {
  const Runtime& runtime = rank.resources->runtime();
  CollectiveArguments arguments = argumentsFor({&rank, 1}, [&](const Participant&) { return std::span(&task, 1); });
  const uint64_t steps = stepCount(task.shape);
  for (uint64_t step = 0; step < steps; ++step) {
    if (step > 0) rank.resources->streamBarrier()->pass(runtime, rank.resources->state(), stream);
    arguments.steps = {step, step + 1 < steps ? step + 1 : StepRange{}.end};
    launch({&rank, 1}, arguments, stream);
  }
}

/// `taskOf(rank)` gives each rank's task, as a span of one.
template <class TaskOf>
void launchAlone(std::span<const Participant> ranks, TaskOf taskOf, cudaStream_t stream) {
  const Task& task = taskOf(ranks.front()).front();
  if (isTimeSliced(ranks.front(), task)) return launchTimeSliced(ranks.front(), task, stream);
  ZeroCopyLaunch offers;
  for (const Participant& rank : ranks) offers.add(rank, taskOf(rank).front());
  offers.launch(ranks, task, stream);
  if (ranks.size() == 1 && task.isAlone && hasLoneKernel(task)) {
    launchLoneCall(ranks.front(), task, offers.mode(), stream);
  } else {
    CollectiveArguments arguments = argumentsFor(ranks, taskOf);
    arguments.zeroCopy = offers.mode();
    launch(ranks, arguments, stream);
  }
  offers.markUse(stream);
}

/// Launches the tasks from `first` on that fit one kernel, and returns the index of the next.
size_t launchSome(std::span<const Participant> ranks, size_t first, cudaStream_t stream) {
  const Participant& leader = ranks.front();
  const auto rest = std::span(leader.schedule->collectives).subspan(first);
  const bool hasOwnLaunch = ranks.size() == 1 && leader.resources->streamBarrier() == nullptr;
  const size_t fewest = first < kMostCallsApart ? 1 : DirectGroupArguments::kMaxCalls;
  if (const size_t count = hasOwnLaunch ? directCallsSideBySide(rest) : 0; count >= fewest) {
    launchDirectGroup(leader, rest.first(count), stream);
    return first + count;
  }
  const auto sharesLaunch = [&](const Task& task) {
    return !task.isAlone && !isTimeSliced(leader, task) && task.protocol == rest.front().protocol;
  };
  const size_t most =
      sharesLaunch(rest.front()) ? std::min(rest.size(), CollectiveArguments::kMaxTasks / ranks.size()) : 1;
  size_t count = 1;
  while (count < most && sharesLaunch(rest[count])) ++count;
  const auto tasksOf = [&](const Participant& rank) {
    return std::span(rank.schedule->collectives).subspan(first, count);
  };
  count == 1 ? launchAlone(ranks, tasksOf, stream) : launch(ranks, argumentsFor(ranks, tasksOf), stream);
  return first + count;
}

}  // namespace

void launchCollective(const Participant& rank, const Task& task, cudaStream_t stream) {
  requireQueues({&rank, 1});
  launchAlone({&rank, 1}, [&](const Participant&) { return std::span(&task, 1); }, stream);
}

void launchCollectives(std::span<const Participant> ranks, cudaStream_t stream) {
  if (ranks.size() > kMaxMembers) {
    fail(ncclInvalidUsage, "one thread can drive at most {} ranks on a GPU", kMaxMembers);
  }
  requireQueues(ranks);
  requireSameCalls(ranks);
  if (ranks.front().schedule->fusesWithoutStaging) return launchFused(ranks.front(), stream);
  launchCopiesBefore(ranks, stream);
  for (size_t next = 0; next < ranks.front().schedule->collectives.size();) next = launchSome(ranks, next, stream);
}

}  // namespace braid::gpu
