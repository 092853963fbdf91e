#include "comm/group.hpp"

#include "base/system.hpp"

namespace braid::group {
namespace {

/// One communicator's calls in the group, and the distinct streams that they name.
struct Queue {
  std::shared_ptr<Communicator> communicator;
  std::vector<Call> calls;
  std::vector<cudaStream_t> streams;
  cudaEvent_t launchEvent = nullptr;
  std::vector<OneSidedCall> oneSided;  ///< Each names its own stream.
  bool hasCallAfterSetup = false;
  bool hasRun = false;  ///< Whether the calls were given to the communicator, whatever became of them there.
  bool hasRunOneSided = false;
};

struct Group {
  int depth = 0;
  std::optional<Error> error;
  std::vector<Setup> setups;
  std::vector<Queue> queues;
  bool beginsWithCall = false;  ///< Whether a collective or a transfer came before all setups.
  bool isPrediction = false;    ///< Whether the calls are only to be timed, so that no peer expects them.
  bool hasInit = false;         ///< A refused init leaves nothing in `setups`.
  std::vector<std::shared_ptr<Communicator>> closing;
};

/// The thread's open group. It is a plain pointer, so that a lone call pays one load and calls from static destructors
/// stay safe.
thread_local Group* current = nullptr;

/// Holds all the communicators. They are locked in the order of their addresses, so that two threads cannot deadlock.
std::vector<Communicator::Lock> useAll(std::span<const Queue> queues) {
  std::vector<Communicator*> communicators(queues.size());
  std::ranges::transform(queues, communicators.begin(), [](const Queue& queue) { return queue.communicator.get(); });
  std::ranges::sort(communicators);
  std::vector<Communicator::Lock> locks(queues.size());
  std::ranges::transform(communicators, locks.begin(), &Communicator::use);
  return locks;
}

/// The NCCL_DEBUG=SYNC barrier. All of this thread's ranks must have arrived before any of them waits. Returns the
/// barriers that were passed, each with the index of its queue.
auto passSyncBarriers(std::span<const Queue> queues, const std::vector<Batch>& batches) {
  std::vector<std::pair<SyncBarrier*, size_t>> arrived;
  for (size_t i = 0; i < queues.size(); ++i) {
    SyncBarrier* barrier = queues[i].communicator->dispatcher().barrier.get();
    if (barrier != nullptr && !batches[i].schedule.collectives.empty() && barrier->arrive(batches[i].streams.front()))
      arrived.emplace_back(barrier, i);
  }
  for (const auto& [barrier, i] : arrived) barrier->wait(batches[i].schedule.collectives.front().signature);
  return arrived;
}

/// As in NCCL, a group's one-sided calls run before its other calls.
void runOneSided(std::span<Queue> queues) {
  if (std::ranges::all_of(queues, [](const Queue& queue) { return queue.oneSided.empty(); })) return;
  std::vector<OneSidedQueue> calls;
  for (const Queue& queue : queues)
    calls.push_back({queue.communicator->dispatcher().job, queue.communicator->rank(), queue.oneSided});
  for (const OneSidedRun& run : orderOneSided(std::move(calls))) {
    queues[run.queue].communicator->runOneSided(run.calls);
    queues[run.queue].hasRunOneSided = true;
  }
}

/// Runs each queue's batch of collectives and transfers.
void runBatches(std::span<const Queue> queues, std::vector<Batch>& batches) {
  const auto barriers = passSyncBarriers(queues, batches);
  std::list<Tracer::Span> spans;
  for (size_t i = 0; i < queues.size(); ++i) {
    const Schedule& schedule = batches[i].schedule;
    if (const auto& tracer = queues[i].communicator->dispatcher().tracer)
      spans.emplace_front(*tracer, schedule.collectives, schedule.transfers, batches[i].streams.front());
  }
  // One executor runs all the batches of a device, so that they progress together.
  for (size_t first = 0, last = 0; first < queues.size(); first = last) {
    const int device = queues[first].communicator->deviceOrdinal();
    while (last < queues.size() && queues[last].communicator->deviceOrdinal() == device) ++last;
    try {
      batches[first].executor->runGroup(std::span(batches).subspan(first, last - first));
    } catch (const std::exception&) {
      for (const auto& [barrier, i] : barriers) barrier->isAlreadyPassed = !batches[i].hasBegun;
      throw;
    }
  }
  for (size_t i = 0; i < queues.size(); ++i) {
    if (batches[i].gaveUp) queues[i].communicator->health().throwIfFailed();
  }
}

/// Calls `whenHeld` once the communicators' earlier work has ended.
void runQueues(std::span<Queue> queues, const std::function<void()>& whenHeld = {}) {
  const auto locks = useAll(queues);
  if (whenHeld) whenHeld();
  // GPUs come first, since their work is only enqueued while a CPU's blocks.
  const auto order = [](const Queue& queue) { return -queue.communicator->deviceOrdinal(); };
  if (!std::ranges::is_sorted(queues, {}, order)) std::ranges::stable_sort(queues, {}, order);  // Sorting allocates.
  const std::span<Queue> all = queues;
  const auto hasCalls = [](const Queue& queue) { return !queue.calls.empty(); };
  if (!std::ranges::all_of(all, hasCalls))
    queues = all.first(all.size() - std::ranges::stable_partition(all, hasCalls).size());
  std::vector<Batch> batches;
  for (Queue& queue : queues) {
    batches.push_back(queue.communicator->dispatcher().batchOf(queue.calls));
    batches.back().streams = std::move(queue.streams);
    batches.back().schedule.launchEvent = queue.launchEvent;
  }
  for (Queue& queue : all) queue.hasRun = true;
  try {
    runOneSided(all);
    runBatches(queues, batches);
  } catch (const std::exception&) {
    // A program that repeated the group would raise its signals twice, and each later wait would end a put too early.
    for (const Queue& queue : all) {
      if (queue.hasRunOneSided) queue.communicator->health().fail(currentError());
    }
    throw;
  }
}

/// `work` is no std::function, which could run out of memory before the try block.
void keepFirstError(FirstError& failure, const auto& work) {
  try {
    work();
  } catch (const std::exception&) {
    failure.set(currentError());
  }
}

/// Finishes the setups and then runs `queues`. If a setup fails, it runs only `regardless`, the part of them that needs
/// no setup, since the peers may be running their side of those calls already.
bool runAfter(SetupBatch& batch, std::span<Queue> queues, std::span<Queue> regardless) {
  FirstError failure;
  bool inProgress = false;
  keepFirstError(failure, [&] { inProgress = batch.finish(); });
  keepFirstError(failure, [&] { runQueues(failure.get() == nullptr ? queues : regardless); });
  failure.throwIfSet();
  return inProgress;
}

/// For CPU calls, which block. This thread runs the `ready` queues, and others run the setups and then the `waiting`
/// queues. A peer may need a call of either sort to end before it makes its call of the other.
bool runSideBySide(SetupBatch& batch, std::span<Queue> ready, std::span<Queue> waiting) {
  FirstError failure;
  bool inProgress = false;
  const auto rest = [&] { keepFirstError(failure, [&] { inProgress = runAfter(batch, waiting, {}); }); };
  std::thread helper;
  keepFirstError(failure, [&] {
    runQueues(ready, [&] {
      batch.start();
      if (!waiting.empty()) helper = startThread("braid-group", rest);
    });
  });
  helper.joinable() ? helper.join() : rest();  // The other ranks count on the setups, whatever became of the calls.
  failure.throwIfSet();
  return inProgress;
}

/// For GPU calls, which are only enqueued. The `ready` queues go before the setups, and the `waiting` ones after them.
bool runAround(SetupBatch& batch, std::span<Queue> ready, std::span<Queue> waiting) {
  FirstError failure;
  bool inProgress = false;
  keepFirstError(failure, [&] { runQueues(ready); });
  keepFirstError(failure, [&] { inProgress = runAfter(batch, waiting, {}); });
  failure.throwIfSet();
  return inProgress;
}

/// Runs the group's collectives and transfers, and `setups`. A peer may make the same calls one by one, and then ends
/// each before it begins the next. So a call must not wait for a setup that it does not need, nor a setup for a call.
bool runTogether(Group& group, std::span<const Setup> setups) {
  const auto isOnCpu = [](const Queue& queue) { return queue.communicator->deviceOrdinal() == Device::kCpu; };
  const auto isReady = [&](const Queue& queue) {
    Communicator& communicator = *queue.communicator;
    if (!communicator.lifeCycle().isInitialized()) return false;
    // Signals over TCP need a first window, which may be among the setups.
    const auto usesTcp = [&](const OneSidedCall& call) {
      return isOnCpu(queue) || !communicator.dispatcher().parts.team.contains(call.peer());
    };
    return std::ranges::none_of(queue.oneSided, usesTcp) || communicator.windows().hasHadOne();
  };
  const std::span<Queue> waiting = std::ranges::stable_partition(group.queues, isReady);
  const std::span<Queue> ready = std::span(group.queues).first(group.queues.size() - waiting.size());
  SetupBatch batch(setups);
  if (!ready.empty()) {
    if (std::ranges::all_of(group.queues, isOnCpu)) return runSideBySide(batch, ready, waiting);
    // On a GPU the order of the calls is enough, and no launch races with an init. But a kernel holds up its stream, so
    // a call that was made after a setup is launched together with the waiting queues.
    const bool mayLead = waiting.empty() || std::ranges::none_of(ready, &Queue::hasCallAfterSetup);
    if (std::ranges::none_of(group.queues, isOnCpu) && group.beginsWithCall && mayLead)
      return runAround(batch, ready, waiting);
  }
  return runAfter(batch, group.queues, ready);
}

/// Ends the setups that precede the calls, which must be at the front, and then runs the rest of the group. The peers
/// count on that rest, whatever became of the first stage.
bool runInTwoStages(Group& group, std::span<const Setup> setups) {
  const auto rest = std::ranges::find(setups, false, &Setup::precedesCalls);
  FirstError failure;
  bool inProgress = false;
  keepFirstError(failure, [&] { SetupBatch({setups.begin(), rest}).finish(); });
  keepFirstError(failure, [&] { inProgress = runTogether(group, {rest, setups.end()}); });
  failure.throwIfSet();
  return inProgress;
}

/// A peer runs its calls beside its setups, before it can know that this rank has dropped its own. It would wait for
/// them, and then take this rank's next calls for them. So a communicator whose calls were dropped fails on all ranks.
void failDroppedQueues(const Group& group, const Error& cause) {
  if (!group.hasInit && std::ranges::all_of(group.setups, &Setup::followsCalls)) return;
  for (const Queue& queue : group.queues) {
    Communicator& communicator = *queue.communicator;
    if (!queue.hasRun && communicator.ranks() > 1 && !communicator.isInherited()) communicator.health().fail(cause);
  }
}

/// Does the work of a group that has ended. If there is a `takeCalls`, it gets the queued calls, after the setups.
bool finish(Group& group, const std::function<void(std::vector<Queue>&)>& takeCalls = {}) {
  bool inProgress = false;
  std::span<const Setup> unstarted = group.setups;
  try {
    if (!group.error && group.setups.empty()) {
      takeCalls ? takeCalls(group.queues) : runQueues(group.queues);
    } else if (!group.error) {
      const auto late = std::ranges::stable_partition(group.setups, std::logical_not(), &Setup::followsCalls);
      const std::span<Setup> early(group.setups.begin(), late.begin());
      std::ranges::stable_partition(early, &Setup::precedesCalls);
      unstarted = late;
      inProgress = takeCalls ? SetupBatch(early).finish() : runInTwoStages(group, early);
      if (takeCalls) takeCalls(group.queues);
    }
    if (!group.error && !unstarted.empty()) inProgress |= SetupBatch(std::exchange(unstarted, {})).finish();
  } catch (const std::exception&) {
    if (!group.error) group.error = currentError();
  }
  if (group.error) {
    for (const Setup& setup : unstarted) setup.undo(*group.error, false);
    if (!group.isPrediction) failDroppedQueues(group, *group.error);
  }
  for (const auto& communicator : group.closing) {
    if (const auto loss = communicator->close(); !group.error) group.error = loss;
  }
  if (group.error) throw Error(*group.error);
  return inProgress;
}

/// A group that was open at a fork goes on in the parent. So the child neither runs nor undoes the parent's part of it.
void refuseIfInherited(Group& group) {
  const auto isInherited = [](const Queue& queue) { return queue.communicator->isInherited(); };
  if (std::erase_if(group.setups, [](const Setup& setup) { return setup.owner->isInherited(); }) > 0 ||
      std::ranges::any_of(group.queues, isInherited)) {
    group.error =
        Error(ncclInvalidUsage, "the group has calls of the parent process, which a forked child cannot make");
  }
}

/// Leaves one level of nesting. Returns the group if that level was the outermost, and null otherwise.
std::unique_ptr<Group> leave() {
  if (current == nullptr) fail(ncclInvalidUsage, "no group is open on this thread");
  if (--current->depth > 0) return nullptr;
  std::unique_ptr<Group> group(std::exchange(current, nullptr));
  refuseIfInherited(*group);
  return group;
}

/// The queue for a call that is being added to the group.
Queue& queueOf(Group& group, Communicator& communicator) {
  auto queue =
      std::ranges::find(group.queues, &communicator, [](const Queue& each) { return each.communicator.get(); });
  if (queue == group.queues.end())
    queue = group.queues.insert(queue, {.communicator = communicator.shared_from_this()});
  queue->hasCallAfterSetup |= !group.setups.empty();
  group.beginsWithCall |= group.setups.empty();
  return *queue;
}

Queue& enqueue(Group& group, Communicator& communicator, const Call& call, cudaStream_t stream) {
  Queue& queue = queueOf(group, communicator);
  queue.calls.push_back(call);
  if (std::ranges::count(queue.streams, stream) == 0) queue.streams.push_back(stream);
  return queue;
}

}  // namespace

void start() {
  if (current == nullptr) current = new Group;
  ++current->depth;
}

bool end() {
  const auto group = leave();
  return group && finish(*group);
}

double endAndPredict() {
  double longest = 0;
  const auto predict = [&](const std::vector<Queue>& queues) {
    for (const Queue& queue : queues) {
      const auto lock = queue.communicator->use();
      const Planner& planner = queue.communicator->dispatcher().planner;
      longest = std::max(longest, planner.microseconds(planner.schedule(queue.calls)));
    }
  };
  if (const auto group = leave()) {
    group->isPrediction = true;
    finish(*group, predict);
  }
  return longest;
}

void endAndTake(const std::function<void(Communicator&, std::vector<Call>)>& take) {
  if (current != nullptr && current->depth > 1) {
    --current->depth;
    fail(ncclInvalidUsage, "only the outermost group can end asynchronously");
  }
  finish(*leave(), [&](std::vector<Queue>& queues) {
    if (queues.size() > 1) fail(ncclInvalidUsage, "an asynchronous group takes the calls of one communicator");
    if (queues.empty()) return;
    if (!queues.front().oneSided.empty()) fail(ncclInvalidUsage, "an asynchronous group takes no one-sided calls");
    take(*queues.front().communicator, std::move(queues.front().calls));
    queues.front().hasRun = true;
  });
}

bool isOpen() { return current != nullptr; }

void poison(const Error& error) {
  if (current != nullptr && !current->error) current->error = error;
}

void noteInit() {
  if (current != nullptr) current->hasInit = true;
}

void submit(Communicator& communicator, const Call& call, cudaStream_t stream) {
  if (current != nullptr) {
    enqueue(*current, communicator, call, stream);
  } else if (!communicator.runAlone(call, stream)) {
    Group alone;
    enqueue(alone, communicator, call, stream);
    finish(alone);
  }
}

void submitConfigured(Communicator& communicator, const Call& call, cudaStream_t stream, cudaEvent_t launchEvent) {
  // Planning would find a bad selection too, but an asynchronous call is planned too late to be refused.
  if (communicator.lifeCycle().isInitialized()) std::ignore = communicator.dispatcher().planner.allowedFor(call);
  Group alone;
  Queue& queue = enqueue(current != nullptr ? *current : alone, communicator, call, stream);
  if (launchEvent != nullptr && std::exchange(queue.launchEvent, launchEvent) != nullptr)
    fail(ncclInvalidUsage, "a group takes one config.launchCompletionEvent for each communicator");
  if (current == nullptr) finish(alone);
}

void submit(Communicator& communicator, std::span<const OneSidedCall> calls) {
  if (current != nullptr) {
    std::ranges::copy(calls, std::back_inserter(queueOf(*current, communicator).oneSided));
    return;
  }
  const auto lock = communicator.use();
  communicator.runOneSided(calls);
}

bool submit(const Setup& setup) {
  if (current == nullptr) return SetupBatch({&setup, 1}).finish();
  try {
    return !current->setups.emplace_back(setup).blocks();
  } catch (const std::bad_alloc&) {
    setup.undo(currentError(), false);
    throw;
  }
}

void refuse(Communicator& owner, const std::function<void(const Error&)>& tellOthers, const Error& cause) {
  if (current == nullptr) return tellOthers(cause);
  current->setups.push_back({.owner = owner.shared_from_this(),
                             .run = [cause] { throw Error(cause); },
                             .undo = [tellOthers, cause](const Error&, bool) { tellOthers(cause); }});
}

void close(Communicator& communicator) {
  if (current != nullptr) {
    current->closing.push_back(communicator.shared_from_this());
  } else if (const auto loss = communicator.close()) {
    throw Error(*loss);
  }
}

}  // namespace braid::group
