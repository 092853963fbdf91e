// The launches of collectives, and the arguments of the Collective kernel.
#include <algorithm>

#include "algorithm/algorithms.hpp"
#include "algorithm/scratch.hpp"
#include "executor/cuda/host/launches.hpp"
#include "executor/cuda/host/zero_copy_launch.hpp"
#include "plan/call_config.hpp"

namespace braid::gpu {
namespace {

/// The members of a launch run one list of tasks, so their calls are compared here and not by their headers.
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

/// The Collective kernel's arguments. `tasksOf(rank)` gives each rank's tasks, which have one protocol.
template <class TasksOf>
CollectiveArguments argumentsFor(std::span<const Participant> ranks, TasksOf tasksOf) {
  CollectiveArguments arguments{.tasksEach = static_cast<int>(tasksOf(ranks.front()).size()),
                                .ports = ranks.front().resources->ports()};
  auto* entry = arguments.tasks.begin();
  for (size_t member = 0; member < ranks.size(); ++member) {
    arguments.members[member] = ranks[member].resources->state();
    arguments.completions[member] = ranks[member].completion;
    for (const Task& task : tasksOf(ranks[member])) *entry++ = entryOf(task);
  }
  return arguments;
}

void launchCollectiveKernel(std::span<const Participant> ranks, CollectiveArguments& arguments, cudaStream_t stream) {
  // A launch that follows a stream barrier must not start before it.
  Grid grid{.members = static_cast<int>(ranks.size()), .usesPdl = arguments.steps.first == 0};
  for (const auto& [task, whole] : std::span(arguments.tasks).first(arguments.tasksEach))
    grid.blocks = std::max(grid.blocks, task.firstChannel + task.shape.channels);
  arguments.admission = ranks.front().resources->admission(grid.blocks);
  KernelId kernel = under(arguments.tasks.front().task.protocol, KernelId::Collective_LL);
  if (kernel == KernelId::Collective_Simple && !arguments.admission.isExempt)
    kernel = KernelId::CollectiveAdmitted_Simple;
  launchFor(ranks, kernel, grid, &arguments, stream);
}

void launchByStep(const Participant& rank, CollectiveArguments arguments, cudaStream_t stream) {
  const Resources& own = *rank.resources;
  const uint64_t steps = stepCount(arguments.tasks.front().task.shape);
  for (uint64_t step = 0; step < steps; ++step) {
    if (step > 0) own.streamBarrier()->pass(rank.waiterOn(stream), own.state());
    arguments.steps = {step, step + 1 < steps ? step + 1 : StepRange{}.end};
    launchCollectiveKernel({&rank, 1}, arguments, stream);
  }
}

/// Makes one of the plan's launches, after the ZeroCopy kernel if that may run the call instead. `tasksOf(rank)` gives
/// each rank's tasks in it.
template <class TasksOf>
void launchKernel(Kernel kernel, std::span<const Participant> ranks, TasksOf tasksOf, cudaStream_t stream) {
  const Participant& first = ranks.front();
  const Task& task = tasksOf(first).front();
  ZeroCopyLaunch zeroCopy;
  for (const Participant& rank : ranks) zeroCopy.add(ranks, rank, tasksOf(rank).front(), stream);
  if (isDirectKernel(kernel)) {
    launchDirect(first, task, zeroCopy.mode(), stream);
  } else if (kernel == Kernel::ring) {
    launchRing(first, task, zeroCopy.mode(), stream);
  } else if (kernel == Kernel::nvls) {
    launchNvls(first, task, stream);
  } else if (kernel == Kernel::directGroup) {
    launchDirectGroup(first, tasksOf(first), stream);
  } else if (kernel == Kernel::fused) {
    launchFused(first, task, stream);
  } else if (kernel == Kernel::norm) {
    launchNorm(first, task, stream);
  } else {
    CollectiveArguments arguments = argumentsFor(ranks, tasksOf);
    arguments.zeroCopy = zeroCopy.mode();
    kernel == Kernel::collectiveByStep ? launchByStep(first, arguments, stream)
                                       : launchCollectiveKernel(ranks, arguments, stream);
  }
  zeroCopy.markUse(stream);
}

/// Launches the tasks from `first` up to `end`, which lie in one phase on each of the ranks.
void launchPhase(std::span<const Participant> ranks, size_t first, size_t end, cudaStream_t stream) {
  while (first < end) {
    const Launch next = nextLaunch(std::span(ranks.front().schedule->collectives).first(end), first, ranks.size());
    const auto tasksOf = [&](const Participant& rank) {
      return std::span(rank.schedule->collectives).subspan(first, next.tasks);
    };
    launchKernel(next.kernel, ranks, tasksOf, stream);
    first += next.tasks;
  }
}

/// Launches the one task of a phase that has a launch completion event. A launch can record only one, so the events of
/// further ranks that share it are recorded just before it, as NCCL does with all where CUDA lacks such events.
void launchWithEvents(std::span<const Participant> ranks, size_t index, cudaStream_t stream) {
  for (const Participant& rank : ranks.subspan(1))
    check(driver().cudaEventRecord(rank.schedule->launchEvent, stream), "record the launch completion event");
  std::vector<Participant> marked(ranks.begin(), ranks.end());
  cudaEvent_t event = marked.front().schedule->launchEvent;
  marked.front().launchEvent = &event;
  launchPhase(marked, index, index + 1, stream);
}

}  // namespace

CollectiveArguments::Entry entryOf(const Task& task) {
  CollectiveArguments::Entry entry{task, task.reduction};
  if (usesScratch(task.shape.algorithm)) entry.task.reduction = partialReduction(task.reduction);
  return entry;
}

void requireQueues(std::span<const Participant> ranks, std::string_view otherRemedy) {
  const Sharing& sharing = ranks.front().resources->sharing();
  if (sharing.threads - std::ssize(ranks) < hardwareQueues()) return;
  fail(ncclInvalidUsage,
       "{} ranks of this process share a GPU with {} hardware queues, where their kernels would wait behind each other "
       "for ever. Set CUDA_DEVICE_MAX_CONNECTIONS=32, or {}",
       sharing.threads, hardwareQueues(), otherRemedy);
}

void launchCollective(const Participant& rank, const Task& task, cudaStream_t stream) {
  requireQueues({&rank, 1});
  launchKernel(task.kernel, {&rank, 1}, [&](const Participant&) { return std::span(&task, 1); }, stream);
}

void launchCollectives(std::span<const Participant> ranks, cudaStream_t stream) {
  if (ranks.size() > kMaxMembers) {
    fail(ncclInvalidUsage, "one thread can drive at most {} ranks on a GPU", kMaxMembers);
  }
  requireQueues(ranks);
  requireSameCalls(ranks);
  const Schedule& schedule = *ranks.front().schedule;
  for (size_t first = 0, end = 0; first < schedule.collectives.size(); first = end) {
    end = schedule.endOfPhase(first);
    for (const Participant& rank : ranks.subspan(1)) end = std::min(end, rank.schedule->endOfPhase(first));
    if (schedule.stagedOf(schedule.collectives[first]) != nullptr) {
      const StagedLaunch staged(ranks, first, stream);
      launchPhase(ranks, first, end, stream);
      staged.unstage();
      continue;
    }
    const bool hasEvent = CallConfig::of(schedule.collectives[first].signature).hasEvent != 0;
    hasEvent ? launchWithEvents(ranks, first, stream) : launchPhase(ranks, first, end, stream);
    if (schedule.loweredOf(schedule.collectives[first]) != nullptr) launchLowered(ranks, first, stream);
    if (const Task& task = schedule.collectives[first]; task.signature.isNormed() && task.kernel != Kernel::norm) {
      for (const Participant& rank : ranks) launchNormRows(rank, rank.schedule->collectives[first], stream);
    }
  }
}

}  // namespace braid::gpu
