#include "comm/init/setup.hpp"

#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"

namespace braid {
namespace {

/// Gives each owner a thread, the first this one. Two splits of one parent must not run side by side: their all-gathers
/// would pair up differently on different ranks. If any setup fails, all are undone.
void runBlocking(const std::vector<const Setup*>& setups) {
  FirstError failure;
  const auto attemptAllOf = [&](const Setup* first) {
    for (const Setup* setup : setups) {
      try {
        if (setup->owner == first->owner) setup->run();
      } catch (const std::exception&) {
        failure.set(currentError());
      }
    }
  };
  std::vector<std::thread> threads;
  try {
    for (const Setup* setup : std::span(setups).subspan(1)) {
      const bool isOwnersFirst = *std::ranges::find(setups, setup->owner, &Setup::owner) == setup;
      if (isOwnersFirst) threads.push_back(startThread("braid-setup", [&, setup] { attemptAllOf(setup); }));
    }
    attemptAllOf(setups.front());
  } catch (const std::exception&) {
    failure.set(currentError());
    // A thread could not be started, and those that were would wait for its rank for ever.
    for (const Setup* setup : setups) setup->owner->abort();
  }
  for (std::thread& thread : threads) thread.join();
  if (const Error* error = failure.get()) {
    for (const Setup* setup : setups) setup->undo(*error, true);
    throw Error(*error);
  }
}

}  // namespace

std::shared_ptr<Communicator> createOrCancelRoot(const UniqueId& id, int rank, int ranks,
                                                 const std::function<std::shared_ptr<Communicator>()>& create) {
  try {
    return create();
  } catch (const std::exception&) {
    cancelRoot(id, rank, ranks, currentError());
    throw;
  }
}

Setup initSetup(const std::shared_ptr<Communicator>& communicator, const UniqueId& id, ncclComm_t* handle) {
  *handle = communicator->handle();
  return {communicator, [communicator, id] { communicator->init(id); },
          [communicator, id, handle](const Error& cause, bool hasRun) {
            if (!hasRun) cancelRoot(id, communicator->rank(), communicator->ranks(), cause);
            *handle = nullptr;
            communicator->close();
          }};
}

bool runSetups(std::span<const Setup> setups) {
  std::vector<const Setup*> blocking;
  for (const Setup& setup : setups) {
    if (setup.blocks()) {
      blocking.push_back(&setup);
    } else {
      setup.owner->backgroundJobs().start(setup.owner, setup.run);
    }
  }
  if (!blocking.empty()) runBlocking(blocking);
  return blocking.size() < setups.size();
}

}  // namespace braid
