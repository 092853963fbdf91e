#include "comm/group.hpp"

#include "base/system.hpp"

namespace braid::group {
namespace {

struct Queue {
  std::shared_ptr<Communicator> communicator;
  std::vector<Call> calls;
  std::vector<cudaStream_t> streams;
};

struct Init {
  std::shared_ptr<Communicator> communicator;
  ncclComm_t* handle;
};

struct Group {
  int depth = 0;
  std::optional<Error> error;
  std::vector<Init> inits;
  std::vector<Queue> queues;
  std::vector<std::shared_ptr<Communicator>> closing;
};

/// A plain pointer, so that a lone call pays one load and calls from static destructors stay safe.
thread_local Group* current = nullptr;

void runInits(const std::vector<Init>& inits, FirstError& failure) {
  const auto attempt = [&](const Init& init) {
    try {
      init.communicator->init();
    } catch (const std::exception&) {
      failure.set(currentError());
    }
  };
  std::vector<std::thread> threads;
  try {
    for (size_t i = 1; i < inits.size(); ++i)
      threads.push_back(startThread("braid-init", [&, i] { attempt(inits[i]); }));
    attempt(inits.front());
  } catch (const std::exception&) {
    failure.set(currentError());
    for (const Init& init : inits) init.communicator->abort();
  }
  for (std::thread& thread : threads) thread.join();
}

/// Locks in one order, whatever the order of the calls.
std::vector<std::unique_lock<std::mutex>> useAll(const std::vector<Queue>& queues) {
  std::vector<Communicator*> communicators(queues.size());
  std::ranges::transform(queues, communicators.begin(), [](const Queue& queue) { return queue.communicator.get(); });
  std::ranges::sort(communicators);
  std::vector<std::unique_lock<std::mutex>> locks(queues.size());
  std::ranges::transform(communicators, locks.begin(), &Communicator::use);
  return locks;
}

void runQueues(std::vector<Queue>& queues) {
  const auto locks = useAll(queues);
  // GPUs come first, since their work is only enqueued while a CPU's blocks.
  std::ranges::stable_sort(queues, {}, [](const Queue& queue) { return -queue.communicator->deviceOrdinal(); });
  std::vector<Batch> batches;
  for (Queue& queue : queues) {
    batches.push_back(queue.communicator->batchOf(queue.calls));
    batches.back().streams = std::move(queue.streams);
  }
  for (size_t first = 0, last = 0; first < queues.size(); first = last) {
    const int device = queues[first].communicator->deviceOrdinal();
    while (last < queues.size() && queues[last].communicator->deviceOrdinal() == device) ++last;
    batches[first].executor->runGroup(std::span(batches).subspan(first, last - first));
  }
  for (size_t i = 0; i < queues.size(); ++i) {
    if (batches[i].gaveUp) queues[i].communicator->health().throwIfFailed();
  }
}

void finish(Group& group) {
  FirstError failure;
  if (group.error) failure.set(*group.error);
  if (!group.inits.empty()) {
    if (group.error) {
      for (const Init& init : group.inits) init.communicator->withdraw(*group.error);
    } else {
      runInits(group.inits, failure);
    }
  }
  if (failure.get() != nullptr) {
    for (const Init& init : group.inits) {
      *init.handle = nullptr;
      init.communicator->close();
    }
  } else {
    try {
      runQueues(group.queues);
    } catch (const std::exception&) {
      failure.set(currentError());
    }
  }
  for (const auto& communicator : group.closing) communicator->close();
  failure.throwIfSet();
}

void enqueue(Group& group, Communicator& communicator, const Call& call, cudaStream_t stream) {
  auto queue =
      std::ranges::find(group.queues, &communicator, [](const Queue& each) { return each.communicator.get(); });
  if (queue == group.queues.end())
    queue = group.queues.insert(queue, {.communicator = communicator.shared_from_this()});
  queue->calls.push_back(call);
  if (std::ranges::count(queue->streams, stream) == 0) queue->streams.push_back(stream);
}

}  // namespace

void start() {
  if (current == nullptr) current = new Group;
  ++current->depth;
}

void end() {
  if (current == nullptr) fail(ncclInvalidUsage, "no group is open on this thread");
  if (--current->depth > 0) return;
  const std::unique_ptr<Group> group(std::exchange(current, nullptr));
  finish(*group);
}

void poison(const Error& error) {
  if (current != nullptr && !current->error) current->error = error;
}

void submit(Communicator& communicator, const Call& call, cudaStream_t stream) {
  if (current != nullptr) {
    enqueue(*current, communicator, call, stream);
  } else if (communicator.isOneTask(call)) {
    communicator.run(call, stream);
  } else {
    Group alone;
    enqueue(alone, communicator, call, stream);
    finish(alone);
  }
}

void init(const std::shared_ptr<Communicator>& communicator, ncclComm_t* handle) {
  *handle = communicator->handle();
  Group alone;
  (current != nullptr ? *current : alone).inits.push_back({communicator, handle});
  finish(alone);
}

void close(Communicator& communicator) {
  if (current != nullptr) {
    current->closing.push_back(communicator.shared_from_this());
  } else {
    communicator.close();
  }
}

}  // namespace braid::group
