#include "comm/group_queues.hpp"

#include "base/system.hpp"
#include "plan/kernel_choice.hpp"

namespace braid::group {
namespace {

bool hasFailed(const Queue& queue) { return queue.communicator->health().failure().get() != nullptr; }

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

/// The streams of each queue whose one-sided calls must be ordered against others. An executor joins a batch's streams
/// by itself.
auto streamsToJoin(std::span<const Queue> queues) {
  std::vector<std::pair<StreamControl*, std::vector<cudaStream_t>>> joins;
  for (const Queue& queue : queues) {
    StreamControl* control = queue.communicator->dispatcher().parts.streams;
    if (queue.oneSided.empty() || control == nullptr) continue;
    const auto isFirst = [&](cudaStream_t stream) { return stream == queue.oneSided.front().stream; };
    if (std::ranges::all_of(queue.streams, isFirst) &&
        std::ranges::all_of(queue.oneSided, isFirst, &OneSidedCall::stream))
      continue;
    std::vector<cudaStream_t>& streams = joins.emplace_back(control, queue.streams).second;
    for (const OneSidedCall& call : queue.oneSided) {
      if (std::ranges::count(streams, call.stream) == 0) streams.push_back(call.stream);
    }
  }
  return joins;
}

/// One executor runs all the batches of a device, so that they progress together.
void runOnDevice(std::span<Batch> batches) {
  batches.front().executor->runGroup(batches);
  for (Batch& batch : batches) batch.hasBegun = true;
}

/// Whether one GPU's launches might fill its queue behind a kernel that waits for another GPU, and so block a thread
/// that has yet to serve that one. A capture has no such queue, and another thread has another cudaStreamPerThread.
bool needsThreadForEachGpu(std::span<const Queue> queues, std::span<const Batch> batches) {
  if (queues.size() < 2) return false;
  size_t tasks = 0;
  for (const Batch& batch : batches) tasks += batch.schedule.collectives.size();
  if (tasks <= kMostCallsApart * 2) return false;
  for (size_t i = 0; i < queues.size(); ++i) {
    const StreamControl* control = queues[i].communicator->dispatcher().parts.streams;
    const auto isBound = [&](cudaStream_t stream) { return control->isBoundToThread(stream); };
    if (control != nullptr && std::ranges::any_of(batches[i].streams, isBound)) return false;
  }
  return true;
}

/// The queues are sorted by device, with the CPU last.
void runOnDevices(std::span<const Queue> queues, std::span<Batch> batches) {
  const bool usesThreads = needsThreadForEachGpu(queues, batches);
  const auto deviceOf = [&](size_t i) {
    return i < queues.size() ? queues[i].communicator->deviceOrdinal() : Device::kCpu;
  };
  FirstError failure;
  std::vector<std::thread> threads;
  keepFirstError(failure, [&] {
    threads.reserve(usesThreads ? queues.size() : 0);
    for (size_t first = 0, last = 0; first < queues.size(); first = last) {
      while (last < queues.size() && deviceOf(last) == deviceOf(first)) ++last;
      const auto run = [own = batches.subspan(first, last - first)] { runOnDevice(own); };
      if (usesThreads && deviceOf(last) != Device::kCpu) {
        threads.push_back(startThread("braid-group", [&failure, run] { keepFirstError(failure, run); }));
      } else {
        run();
      }
    }
  });
  for (std::thread& thread : threads) thread.join();
  failure.throwIfSet();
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
  try {
    runOnDevices(queues, batches);
  } catch (const std::exception&) {
    for (const auto& [barrier, i] : barriers) barrier->isAlreadyPassed = !batches[i].hasBegun;
    throw;
  }
  for (size_t i = 0; i < queues.size(); ++i) {
    if (batches[i].gaveUp) queues[i].communicator->health().throwIfFailed();
  }
}

/// Fails the communicators whose part of an interrupted group can be neither repeated nor left out. `batches` are those
/// of the first queues.
void failInterrupted(std::span<const Queue> queues, std::span<const Batch> batches, const Error& cause) {
  // A refusal is the program's to mend. A failure comes at another moment on each rank, so the peers may have gone on.
  const bool peersMayGoOn = std::ranges::any_of(queues, hasFailed);
  for (size_t i = 0; i < queues.size(); ++i) {
    Communicator& communicator = *queues[i].communicator;
    const bool wasDropped = i >= batches.size() || !batches[i].hasBegun;
    // A program that repeated the group would raise its signals twice, and each later wait would end a put too early.
    if (queues[i].hasRunOneSided || (peersMayGoOn && wasDropped && communicator.ranks() > 1))
      communicator.health().fail(cause);
  }
}

/// The caller holds the communicators.
void runHeld(std::span<Queue> queues) {
  // GPUs come first, since their work is only enqueued while a CPU's blocks.
  const auto order = [](const Queue& queue) { return -queue.communicator->deviceOrdinal(); };
  if (!std::ranges::is_sorted(queues, {}, order)) std::ranges::stable_sort(queues, {}, order);  // Sorting allocates.
  const std::span<Queue> all = queues;
  const auto hasCalls = [](const Queue& queue) { return !queue.calls.empty(); };
  if (!std::ranges::all_of(all, hasCalls))
    queues = all.first(all.size() - std::ranges::stable_partition(all, hasCalls).size());
  const auto joins = streamsToJoin(all);
  std::vector<Batch> batches;
  for (Queue& queue : queues) {
    batches.push_back(queue.communicator->dispatcher().batchOf(queue.calls));
    batches.back().streams = std::move(queue.streams);
    batches.back().schedule.launchEvent = queue.launchEvent;
  }
  for (const auto& [control, streams] : joins) control->join(streams);
  for (Queue& queue : all) queue.hasRun = true;
  try {
    runOneSided(all);
    runBatches(queues, batches);
    for (const auto& [control, streams] : joins) control->join(streams);
  } catch (const std::exception&) {
    failInterrupted(all, batches, currentError());
    throw;
  }
}

}  // namespace

void runQueues(std::span<Queue> queues, const std::function<void()>& whenHeld) {
  std::vector<Communicator::Lock> locks;
  try {
    locks = useAll(queues);
  } catch (const Error&) {
    // A peer that has yet to hear of the failure runs all its calls, and would take this rank's next ones for them.
    const std::span<Queue> healthy = std::ranges::stable_partition(queues, hasFailed);
    // An abort in this group tells the other ranks only at its end, and one of them may be among the healthy.
    for (const Queue& queue : queues.first(queues.size() - healthy.size())) {
      Health& health = queue.communicator->health();
      if (!healthy.empty() && health.ending().get() != nullptr) health.announceAbsence();
    }
    FirstError later;
    if (!healthy.empty() && healthy.size() < queues.size())
      keepFirstError(later, [&] { runQueues(healthy, whenHeld); });
    throw;
  }
  if (whenHeld) whenHeld();
  runHeld(queues);
}

}  // namespace braid::group
