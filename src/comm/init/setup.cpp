#include "comm/init/setup.hpp"

#include "base/fork.hpp"
#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"

namespace braid {
namespace {

/// Under NCCL_COMM_ID all ids are equal, so only the order of its inits tells one communicator's ranks from another's.
/// A rank's init therefore waits until its previous one with that id has met its ranks.
class PlaceAtFixedRoot {
 public:
  PlaceAtFixedRoot(const UniqueId& id, int rank) {
    if (!id.root.isFixed()) return;
    struct Latest {
      std::mutex mutex;
      std::map<std::pair<Secret, int>, std::weak_ptr<void>> places;
    };
    auto& [mutex, places] = processLocal<Latest>();
    const std::scoped_lock lock(mutex);
    std::erase_if(places, [](const auto& entry) { return entry.second.expired(); });
    own_ = std::make_shared<int>();
    previous_ = std::exchange(places[{id.secret, rank}], own_);
  }

  void await(const FirstError& cancel) const {
    while (!previous_.expired() && cancel.get() == nullptr) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  void leave() { own_.reset(); }

 private:
  std::shared_ptr<void> own_;
  std::weak_ptr<void> previous_;
};

}  // namespace

SetupBatch::SetupBatch(std::span<const Setup> setups) try {
  for (const Setup& setup : setups) {
    auto chain =
        std::ranges::find_if(chains_, [&](const Chain& each) { return each.owner == setup.owner && each.blocks; });
    if (chain == chains_.end() && !setup.blocks()) chain = std::ranges::find(chains_, setup.owner, &Chain::owner);
    if (chain == chains_.end()) chain = chains_.insert(chain, {setup.owner, setup.blocks()});
    chain->links->push_back({setup});
  }
  // A blocking chain waits for its owner's background jobs, so those start first.
  std::ranges::stable_partition(chains_, std::logical_not(), &Chain::blocks);
} catch (const std::bad_alloc&) {
  // A constructor's handler rethrows at its end.
  for (const Setup& setup : setups) setup.undo(currentError(), false);
}

void SetupBatch::Chain::run() const {
  FirstError failure;
  for (Link& link : *links) {
    try {
      link.setup.run();
    } catch (const std::exception&) {
      failure.set(currentError());
    }
    link.childOnHold.reset();
  }
  failure.throwIfSet();
}

void SetupBatch::runBlocking(const Chain& chain) {
  try {
    chain.owner->backgroundJobs().await();
    chain.run();
  } catch (const std::exception&) {
    failure_.set(currentError());
  }
}

void SetupBatch::startChains(bool useThisThread) {
  if (std::exchange(isStarted_, true)) return;
  try {
    for (const Chain& chain : chains_) {
      for (Chain::Link& link : *chain.links) {
        if (link.setup.child) link.childOnHold = link.setup.child->backgroundJobs().hold();
      }
    }
    for (Chain& chain : chains_) {
      if (!chain.blocks) {
        chain.owner->backgroundJobs().start(chain.owner, [chain] { chain.run(); });
      } else if (useThisThread && &chain == &chains_.back()) {
        runBlocking(chain);
      } else {
        threads_.reserve(chains_.size());
        threads_.push_back(startThread("braid-setup", [this, &chain] { runBlocking(chain); }));
      }
      chain.isStarted = true;
    }
  } catch (const std::exception&) {
    // A thread could not be started. Undoing the setups that are left ends the waits for them, here and on other ranks.
    const Error error = currentError();
    failure_.set(error);
    for (const Chain& chain : chains_) {
      for (Chain::Link& link : chain.isStarted ? std::span<Chain::Link>() : *chain.links) {
        if (link.setup.child) link.setup.child->abort();
        link.childOnHold.reset();
        link.setup.undo(error, false);
      }
    }
  }
}

bool SetupBatch::finish() {
  startChains(true);
  for (std::thread& thread : threads_) thread.join();
  if (const Error* error = failure_.get()) {
    for (const Chain& chain : chains_) {
      if (!chain.blocks || !chain.isStarted) continue;
      for (const Chain::Link& link : *chain.links) link.setup.undo(*error, true);
    }
    throw Error(*error);
  }
  return !std::ranges::all_of(chains_, &Chain::blocks);
}

Setup initSetup(const std::shared_ptr<Communicator>& communicator, const JobIds& ids, ncclComm_t* handle) try {
  const auto place = std::make_shared<PlaceAtFixedRoot>(ids.id, communicator->rank());
  const auto run = [communicator, ids, place] {
    place->await(communicator->health().failure());
    try {
      communicator->init(ids, [&] { place->leave(); });
    } catch (const std::exception&) {
      place->leave();
      throw;
    }
  };
  const auto undo = [communicator, ids, place, handle](const Error& cause, bool hasRun) {
    if (!hasRun) cancelRoot(ids, communicator->rank(), communicator->ranks(), cause);
    place->leave();
    *handle = nullptr;
    communicator->close();
  };
  Setup setup{communicator, run, undo};
  *handle = communicator->handle();
  return setup;
} catch (const std::bad_alloc&) {
  cancelRoot(ids, communicator->rank(), communicator->ranks(), currentError());
  communicator->close();
  throw;
}

}  // namespace braid
