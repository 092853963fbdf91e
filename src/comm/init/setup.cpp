#include "comm/init/setup.hpp"

#include <tuple>

#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"

namespace braid {
namespace {

struct Wish {
  int color;
  int key;
};

/// The parent's ranks that share this one's colour, in the child's order.
std::vector<int> siblingsOf(int rank, const std::vector<Wish>& wishes) {
  std::vector<int> siblings;
  for (int other = 0; other < std::ssize(wishes); ++other) {
    if (wishes[other].color == wishes[rank].color) siblings.push_back(other);
  }
  std::ranges::sort(siblings, {}, [&](int other) { return std::tuple(wishes[other].key, other); });
  return siblings;
}

std::shared_ptr<Communicator> makeChild(Communicator& parent, const Wish& wish, const Config& config) {
  const std::vector<int> siblings = siblingsOf(parent.rank(), parent.allGather(wish));
  const bool joins = wish.color != NCCL_SPLIT_NOCOLOR;
  const auto ids = parent.allGather(joins && siblings.front() == parent.rank() ? startRoot() : UniqueId{});
  if (!joins) return nullptr;
  const UniqueId& id = ids[siblings.front()];
  const auto ranks = static_cast<int>(siblings.size());
  const auto rank = static_cast<int>(std::ranges::find(siblings, parent.rank()) - siblings.begin());
  auto child =
      createOrCallOff(id, rank, ranks, [&] { return Communicator::create(rank, ranks, parent.placement(), config); });
  RankMask members;
  for (const int sibling : siblings) members.set(sibling);
  try {
    initChild(parent, *child, members, [&] { return id; });
  } catch (const std::exception&) {
    child->close();
    throw;
  }
  return child;
}

void closeAndClear(ncclComm_t* handle) {
  if (ncclComm_t made = std::exchange(*handle, nullptr)) Communicator::from(made).close();
}

void runBlocking(const std::vector<const Setup*>& setups) {
  FirstError failure;
  const auto attempt = [&](const Setup* setup) {
    try {
      setup->run();
    } catch (const std::exception&) {
      failure.set(currentError());
    }
  };
  std::vector<std::thread> threads;
  try {
    for (size_t i = 1; i < setups.size(); ++i)
      threads.push_back(startThread("braid-setup", [&, i] { attempt(setups[i]); }));
    attempt(setups.front());
  } catch (const std::exception&) {
    failure.set(currentError());
    for (const Setup* setup : setups) setup->owner->abort();
  }
  for (std::thread& thread : threads) thread.join();
  if (const Error* error = failure.get()) {
    for (const Setup* setup : setups) setup->undo(*error, true);
    throw Error(*error);
  }
}

}  // namespace

std::shared_ptr<Communicator> createOrCallOff(const UniqueId& id, int rank, int ranks,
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

Setup splitSetup(Communicator& parent, int color, int key, const Config& config, ncclComm_t* handle) {
  *handle = nullptr;
  const auto run = [&parent, wish = Wish{color, key}, config, handle] {
    const std::shared_ptr<Communicator> child = makeChild(parent, wish, config);
    if (!child) return;
    try {
      // Once the parent has been aborted, the caller's variable may be gone.
      const auto lock = parent.holdEvenIfFailed();
      storeRelease(*handle, child->handle());
    } catch (const std::exception&) {
      child->close();
      throw;
    }
  };
  return {parent.shared_from_this(), run, [handle](const Error&, bool) { closeAndClear(handle); }};
}

Setup finalizeSetup(Communicator& communicator) {
  return {communicator.shared_from_this(), [&communicator] { communicator.finalize(); }, [](const Error&, bool) {}};
}

Setup quiesceSetup(Communicator& communicator) {
  return {communicator.shared_from_this(), [&communicator] { communicator.quiesce(); }, [](const Error&, bool) {}};
}

void initChild(Communicator& parent, Communicator& child, const RankMask& members,
               const std::function<UniqueId()>& agree) {
  Health::Dependence dependence(parent.health(), child.health(), members);
  bool hasMet = false;
  try {
    child.init(agree(), [&] {
      hasMet = true;
      dependence.forgetRanks();
    });
  } catch (const std::exception&) {
    // The meeting knows only that a rank has not stayed.
    const Error met = currentError();
    const Error error = hasMet || met.code() != ncclRemoteError
                            ? met
                            : parent.health().lossAmong(members, DepartureKind::died).value_or(met);
    child.health().stop(error);
    throw Error(error);
  }
}

bool runSetups(const std::vector<Setup>& setups) {
  std::vector<const Setup*> blocking;
  for (const Setup& setup : setups) {
    if (setup.blocks()) {
      blocking.push_back(&setup);
    } else {
      setup.owner->runInBackground(setup.run);
    }
  }
  if (!blocking.empty()) runBlocking(blocking);
  return blocking.size() < setups.size();
}

}  // namespace braid
