// The entry points that make and end communicators, also for a job that a launcher has started. They check their
// arguments here, and leave the work that may wait for other ranks to a Setup (comm/init/setup.hpp).
#include <braid.h>

#include <cstring>

#include "api/guard.hpp"
#include "base/system.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/rendezvous.hpp"
#include "comm/group.hpp"
#include "comm/init/children.hpp"

namespace braid::api {
namespace {

constexpr unsigned kConfigMagic = 0xcafebeef;

/// The caller may have been compiled against any version of NCCL, so a field is read only if the caller's struct has
/// it. Both the size and the version must say so, since a newer field can lie in an older struct's padding.
std::optional<int> field(const ncclConfig_t& given, size_t offset, unsigned sinceVersion) {
  if (given.version < sinceVersion || given.size < offset + sizeof(int)) return std::nullopt;
  int value = 0;
  std::memcpy(&value, reinterpret_cast<const std::byte*>(&given) + offset, sizeof value);
  return value == NCCL_CONFIG_UNDEF_INT ? std::nullopt : std::optional(value);
}

/// A null pointer gives the defaults.
Config readConfig(const ncclConfig_t* given) {
  if (given == nullptr) return {};
  if (given->magic != kConfigMagic) fail(ncclInvalidArgument, "config was not set up with NCCL_CONFIG_INITIALIZER");
  // The other fields are hints about things that Braid does not have.
  const int blocking = field(*given, offsetof(ncclConfig_t, blocking), NCCL_VERSION(2, 14, 0)).value_or(1);
  const auto least = field(*given, offsetof(ncclConfig_t, minCTAs), NCCL_VERSION(2, 17, 0));
  const auto most = field(*given, offsetof(ncclConfig_t, maxCTAs), NCCL_VERSION(2, 17, 0));
  if (blocking != 0 && blocking != 1) fail(ncclInvalidArgument, "config.blocking is {}; it must be 0 or 1", blocking);
  if (least.value_or(1) < 1 || most.value_or(INT_MAX) < least.value_or(1)) {
    fail(ncclInvalidArgument, "config.minCTAs and config.maxCTAs must be positive and in order");
  }
  const bool hasNetName = given->version >= NCCL_VERSION(2, 17, 0) &&
                          given->size >= offsetof(ncclConfig_t, splitShare) && given->netName != nullptr;
  return {.blocking = blocking == 1,
          .minChannels = least.value_or(0),
          .maxChannels = most.value_or(0),
          .netName = hasNetName ? given->netName : "",
          .trafficClass = field(*given, offsetof(ncclConfig_t, trafficClass), NCCL_VERSION(2, 26, 0))};
}

void prepareProcess() {
  raiseOpenFileLimit();
  loadSettings();
}

/// A fault cancels the bootstrap root, so that the other ranks fail with its cause. A caller with further arguments
/// checks them in `checkMore`, so that their faults do so too. That is no std::function, which could run out of memory
/// before the try block.
template <class Check = void (*)()>
bool initRank(
    ncclComm_t* comm, int ranks, const JobIds& ids, int rank, const Placement& placement,
    const ncclConfig_t* given = nullptr, const Check& checkMore = [] {}) {
  group::noteInit();
  std::shared_ptr<Communicator> communicator;
  try {
    required(comm, "comm") = nullptr;
    checkMore();
    communicator = Communicator::create(rank, ranks, placement, readConfig(given));
  } catch (const std::exception&) {
    cancelRoot(ids, rank, ranks, currentError());
    throw;
  }
  return group::submit(initSetup(communicator, ids, comm));
}

Config childConfig(const Communicator& parent, const ncclConfig_t* given) {
  return given != nullptr ? readConfig(given) : parent.config();
}

/// Submits the split, shrink or grow that `make` returns. If that throws, the call ends on the other ranks too.
bool submitOrRefuse(Communicator& parent, const auto& make, const auto& refusal) {
  Setup setup;
  try {
    setup = make();
  } catch (const std::exception&) {
    const Error cause = currentError();  // This comes first, since it frees memory if none is left.
    group::refuse(parent, refusal(), cause);
    throw;
  }
  return group::submit(setup);
}

/// A parent whose init is still to come, in this group or in the background, is as good as one that is ready.
void refuseIfInitFailed(Communicator& parent) {
  if (!parent.lifeCycle().isInitialized()) parent.health().failure().throwIfSet();
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return guarded(__func__, [&] {
    ncclUniqueId& result = required(uniqueId, "uniqueId");
    prepareProcess();
    result = makeUniqueId().pack();
  });
}
BRAID_PNCCL_ALIAS(ncclGetUniqueId);

ncclResult_t braidGetLaunch(braidLaunch_t* launch) {
  return guarded(__func__, [&] { required(launch, "launch") = findLaunch(); });
}

ncclResult_t braidGetLaunchId(ncclUniqueId* id) {
  return guarded(__func__, [&] {
    ncclUniqueId& result = required(id, "id");
    result = nextLaunchRoot().pack();
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return guarded(__func__, [&] { return initRank(comm, nranks, UniqueId::unpack(commId), rank, {}); });
}
BRAID_PNCCL_ALIAS(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config) {
  return guarded(__func__, [&] { return initRank(comm, nranks, UniqueId::unpack(commId), rank, {}, config); });
}
BRAID_PNCCL_ALIAS(ncclCommInitRankConfig);

ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int nId, ncclUniqueId* commIds,
                                      ncclConfig_t* config) {
  return guarded(__func__, [&] {
    // Until the other ids have been checked, a fault goes straight to the first id's root.
    JobIds ids(UniqueId::unpack(required(commIds, "commIds")));
    return initRank(newcomm, nranks, ids, myrank, {}, config, [&] {
      if (nId < 1 || nId > nranks) fail(ncclInvalidArgument, "nId is {}; it must be from 1 to nranks", nId);
      ids = spreadOver({commIds, static_cast<size_t>(nId)}, myrank, nranks);
    });
  });
}
BRAID_PNCCL_ALIAS(ncclCommInitRankScalable);

ncclResult_t braidCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, braidDevice_t device) {
  return guarded(__func__, [&] {
    const auto choice = device == braidDeviceCpu ? DeviceChoice::cpu : DeviceChoice::gpu;
    return initRank(comm, nranks, UniqueId::unpack(commId), rank, {.choice = choice}, nullptr, [&] {
      if (device != braidDeviceCpu && device != braidDeviceGpu)
        fail(ncclInvalidArgument, "device is neither CPU nor GPU");
    });
  });
}

ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist) {
  return guarded(__func__, [&] {
    required(comm, "comm");
    if (ndev < 1 || ndev > kMaxRanks) fail(ncclInvalidArgument, "ndev is {}; it must be from 1 to {}", ndev, kMaxRanks);
    std::fill_n(comm, ndev, nullptr);
    prepareProcess();
    const UniqueId id = startRoot();
    group::start();
    try {
      for (int rank = 0; rank < ndev; ++rank) {
        initRank(&comm[rank], ndev, id, rank, {.gpu = devlist != nullptr ? devlist[rank] : rank});
      }
    } catch (const std::exception&) {
      group::poison(currentError());
    }
    return group::end();
  });
}
BRAID_PNCCL_ALIAS(ncclCommInitAll);

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config) {
  return guarded(__func__, [&] {
    Communicator& parent = Communicator::forUse(comm);
    const auto make = [&] {
      required(newcomm, "newcomm") = nullptr;
      return splitSetup(parent, color, key, childConfig(parent, config), newcomm);
    };
    return submitOrRefuse(parent, make, [&] { return splitRefusal(parent); });
  });
}
BRAID_PNCCL_ALIAS(ncclCommSplit);

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excludeRanksList, int excludeRanksCount, ncclComm_t* newcomm,
                            ncclConfig_t* config, int shrinkFlags) {
  return guarded(__func__, [&] {
    Communicator& parent = Communicator::forUse(comm);
    const auto keeper = parent.shared_from_this();  // Another thread may abort the parent meanwhile.
    const bool hasGoodCount = excludeRanksCount >= 1 && excludeRanksCount < parent.ranks();
    const std::span<const int> excluded(excludeRanksList,
                                        excludeRanksList != nullptr && hasGoodCount ? excludeRanksCount : 0);
    const auto make = [&] {
      required(newcomm, "newcomm") = nullptr;
      required(excludeRanksList, "excludeRanksList");
      refuseIfInitFailed(parent);
      if (!hasGoodCount) {
        fail(ncclInvalidArgument, "excludeRanksCount is {}; it must be at least 1, and less than the {} ranks",
             excludeRanksCount, parent.ranks());
      }
      if ((shrinkFlags & ~NCCL_SHRINK_ABORT) != 0)
        fail(ncclInvalidArgument, "shrinkFlags is {}, which is not defined", shrinkFlags);
      if (shrinkFlags == NCCL_SHRINK_ABORT) parent.lifeCycle().requireInitialized(parent.health().failure());
      Setup setup = shrinkSetup(parent, excluded, childConfig(parent, config), newcomm);
      if (shrinkFlags == NCCL_SHRINK_ABORT) {
        setup.run = [quiesce = parent.revoke(), run = std::move(setup.run)] {
          run();
          quiesce();
        };
      }
      return setup;
    };
    return submitOrRefuse(parent, make, [&] { return shrinkRefusal(parent, excluded); });
  });
}
BRAID_PNCCL_ALIAS(ncclCommShrink);

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* uniqueId) {
  return guarded(__func__, [&] {
    ncclUniqueId& result = required(uniqueId, "uniqueId");
    Communicator& parent = Communicator::forUse(comm);
    result = parent.asParent().idForGrowth.emplace(startRoot()).pack();
  });
}
BRAID_PNCCL_ALIAS(ncclCommGetUniqueId);

ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId* uniqueId, int rank, ncclComm_t* newcomm,
                          ncclConfig_t* config) {
  return guarded(__func__, [&] {
    if (comm == nullptr)
      return initRank(newcomm, nRanks, UniqueId::unpack(required(uniqueId, "uniqueId")), rank, {}, config);
    Communicator& parent = Communicator::forUse(comm);
    std::optional<UniqueId> id = std::exchange(parent.asParent().idForGrowth, std::nullopt);
    const auto make = [&] {
      if (newcomm != nullptr) *newcomm = nullptr;
      if (uniqueId != nullptr) id = UniqueId::unpack(*uniqueId);
      required(newcomm, "newcomm");
      refuseIfInitFailed(parent);
      if (rank != -1) fail(ncclInvalidArgument, "rank is {}; the parent's ranks keep their numbers, and pass -1", rank);
      if (nRanks <= parent.ranks() || nRanks > kMaxRanks) {
        fail(ncclInvalidArgument, "nRanks is {}; it must be more than the parent's {} and at most {}", nRanks,
             parent.ranks(), kMaxRanks);
      }
      return growSetup(parent, nRanks, id, childConfig(parent, config), newcomm);
    };
    return submitOrRefuse(parent, make, [&] { return growRefusal(parent, nRanks, id); });
  });
}
BRAID_PNCCL_ALIAS(ncclCommGrow);

ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return false;
    const auto communicator = Communicator::forUse(comm).shared_from_this();
    if (revokeFlags != NCCL_REVOKE_DEFAULT) fail(ncclInvalidArgument, "revokeFlags is {}; it must be 0", revokeFlags);
    return group::submit({communicator, communicator->revoke()});
  });
}
BRAID_PNCCL_ALIAS(ncclCommRevoke);

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return false;
    Communicator& communicator = Communicator::forUse(comm);
    const auto undo = [&communicator](const Error&, bool hasRun) {
      if (!hasRun) communicator.cancelFinalize();
    };
    return group::submit(
        {.owner = communicator.shared_from_this(), .run = communicator.finalize(), .undo = undo, .followsCalls = true});
  });
}
BRAID_PNCCL_ALIAS(ncclCommFinalize);

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm != nullptr) group::close(Communicator::from(comm));
  });
}
BRAID_PNCCL_ALIAS(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return;
    // The abort may wake an init on another thread, which then closes the communicator too, so keep it alive here.
    const auto communicator = Communicator::from(comm).shared_from_this();
    communicator->abort();
    group::close(*communicator);
  });
}
BRAID_PNCCL_ALIAS(ncclCommAbort);

}  // extern "C"
}  // namespace braid::api
