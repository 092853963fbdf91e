#include "comm/group.hpp"

#include "base/system.hpp"
#include "comm/group_queues.hpp"

namespace braid::group {
namespace {

struct Group {
  int depth = 0;
  std::optional<Error> error;
  std::vector<Setup> setups;
  std::vector<Queue> queues;
  bool hasCallBeforeSetup = false;  ///< Leaving aside the setups that follow all calls, such as a finalize.
  bool isPrediction = false;        ///< Whether the calls are only to be timed, so that no peer expects them.
  bool hasInit = false;             ///< A refused init leaves nothing in `setups`.
  std::vector<std::shared_ptr<Communicator>> closing;
};

/// The thread's open group. It is a plain pointer, so that a lone call pays one load and calls from static destructors
/// stay safe.
thread_local Group* current = nullptr;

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

/// For a group with CPU calls, which block. This thread runs the `ready` queues, and others run the setups and then the
/// `waiting` queues. A peer may need a call of either sort to end before it makes its call of the other.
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
    const bool blocks = std::ranges::any_of(group.queues, isOnCpu);
    if (std::ranges::all_of(group.hasCallBeforeSetup && blocks ? waiting : std::span(group.queues), isOnCpu))
      return runSideBySide(batch, ready, waiting);
    // On GPUs alone the order of the calls is enough, and needs no further thread. But a kernel holds up its stream, so
    // a call that was made after a setup is launched together with the waiting queues.
    const bool mayLead = waiting.empty() || std::ranges::none_of(ready, &Queue::hasCallAfterSetup);
    if (!blocks && group.hasCallBeforeSetup && mayLead) return runAround(batch, ready, waiting);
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

/// Whether all of a group's calls came before its setups, and need none of them.
bool callsLead(const Group& group) {
  const auto leads = [](const Queue& queue) {
    return !queue.hasCallAfterSetup && queue.communicator->lifeCycle().isInitialized();
  };
  return group.hasCallBeforeSetup && std::ranges::all_of(group.queues, leads) &&
         std::ranges::none_of(group.setups, &Setup::precedesCalls);
}

/// Does the work of a group that has ended. If there is a `takeCalls`, it gets the queued calls: before the setups if
/// callsLead(), and else after them.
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
      const bool takesFirst = takeCalls && callsLead(group);
      if (takesFirst) takeCalls(group.queues);
      unstarted = late;
      inProgress = takeCalls ? SetupBatch(early).finish() : runInTwoStages(group, early);
      if (takeCalls && !takesFirst) takeCalls(group.queues);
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

void endAndTake(const std::function<void(Communicator&, std::vector<Call>, bool setupsFollow)>& take) {
  if (current != nullptr && current->depth > 1) {
    --current->depth;
    fail(ncclInvalidUsage, "only the outermost group can end asynchronously");
  }
  const auto group = leave();
  finish(*group, [&](std::vector<Queue>& queues) {
    if (queues.size() > 1) fail(ncclInvalidUsage, "an asynchronous group takes the calls of one communicator");
    if (queues.empty()) return;
    if (!queues.front().oneSided.empty()) fail(ncclInvalidUsage, "an asynchronous group takes no one-sided calls");
    take(*queues.front().communicator, std::move(queues.front().calls), callsLead(*group));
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
  current->hasCallBeforeSetup |= !current->queues.empty() && !setup.followsCalls;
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
