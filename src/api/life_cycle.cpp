// Making and ending communicators.
#include <braid.h>

#include "api/config.hpp"
#include "api/guard.hpp"
#include "api/pnccl_aliases.hpp"
#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"
#include "comm/group.hpp"
#include "comm/init/children.hpp"

namespace braid::api {
namespace {

void prepareProcess() {
  raiseOpenFileLimit();
  loadSettings();
}

bool initRank(ncclComm_t* comm, int ranks, const UniqueId& id, int rank, const Placement& placement,
              const ncclConfig_t* given = nullptr) {
  const auto communicator = createOrCallOff(id, rank, ranks, [&] {
    required(comm, "comm") = nullptr;
    return Communicator::create(rank, ranks, placement, readConfig(given));
  });
  return group::submit(initSetup(communicator, id, comm));
}

bool initAll(ncclComm_t* comms, int count, const int* devices) {
  required(comms, "comm");
  if (count < 1 || count > kMaxRanks)
    fail(ncclInvalidArgument, "ndev is {}; it must be from 1 to {}", count, kMaxRanks);
  std::fill_n(comms, count, nullptr);
  prepareProcess();
  const UniqueId id = startRoot();
  group::start();
  try {
    for (int rank = 0; rank < count; ++rank) {
      initRank(&comms[rank], count, id, rank, {.gpu = devices != nullptr ? devices[rank] : rank});
    }
  } catch (const std::exception&) {
    group::poison(currentError());
  }
  return group::end();
}

bool initScalable(ncclComm_t* comm, int ranks, int rank, int idCount, const ncclUniqueId* ids,
                  const ncclConfig_t* given) {
  required(ids, "commIds");
  if (idCount < 1 || idCount > ranks) fail(ncclInvalidArgument, "nId is {}; it must be from 1 to nranks", idCount);
  // One meeting serves all the ranks of a host. The others would keep their makers listening.
  if (rank > 0 && rank < idCount) cancelRoot(UniqueId::unpack(ids[rank]), 0, 1, {ncclInvalidUsage, "the id was spare"});
  return initRank(comm, ranks, UniqueId::unpack(ids[0]), rank, {}, given);
}

Config childConfig(const Communicator& parent, const ncclConfig_t* given) {
  return given != nullptr ? readConfig(given) : parent.config();
}

bool shrink(Communicator& parent, const int* excluded, int count, ncclComm_t* child, const ncclConfig_t* given,
            int flags) {
  required(child, "newcomm") = nullptr;
  required(excluded, "excludeRanksList");
  parent.lifeCycle().requireInitialized(parent.health().failure());
  if (count < 1 || count >= parent.ranks()) {
    fail(ncclInvalidArgument, "excludeRanksCount is {}; it must be at least 1, and less than the {} ranks", count,
         parent.ranks());
  }
  if ((flags & ~NCCL_SHRINK_ABORT) != 0) fail(ncclInvalidArgument, "shrinkFlags is {}, which is not defined", flags);
  Setup setup = shrinkSetup(parent, std::span(excluded, count), childConfig(parent, given), child);
  if (flags == NCCL_SHRINK_ABORT) {
    setup.run = [quiesce = parent.revoke(), run = std::move(setup.run)] {
      run();
      quiesce();
    };
  }
  return group::submit(std::move(setup));
}

bool grow(ncclComm_t comm, int ranks, const ncclUniqueId* packed, int rank, ncclComm_t* child,
          const ncclConfig_t* given) {
  if (comm == nullptr) return initRank(child, ranks, UniqueId::unpack(required(packed, "uniqueId")), rank, {}, given);
  Communicator& parent = Communicator::from(comm);
  required(child, "newcomm") = nullptr;
  parent.lifeCycle().requireInitialized(parent.health().failure());
  if (rank != -1) fail(ncclInvalidArgument, "rank is {}; the parent's ranks keep their numbers, and pass -1", rank);
  if (ranks <= parent.ranks() || ranks > kMaxRanks) {
    fail(ncclInvalidArgument, "nRanks is {}; it must be more than the parent's {} and at most {}", ranks,
         parent.ranks(), kMaxRanks);
  }
  const auto id = packed != nullptr ? std::optional(UniqueId::unpack(*packed)) : std::nullopt;
  return group::submit(growSetup(parent, ranks, id, childConfig(parent, given), child));
}

}  // namespace
}  // namespace braid::api

using braid::Communicator;
using braid::UniqueId;
using braid::api::guarded;
using braid::api::initRank;
using braid::api::required;

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return guarded(__func__, [&] {
    ncclUniqueId& result = required(uniqueId, "uniqueId");
    braid::api::prepareProcess();
    result = braid::makeUniqueId().pack();
  });
}
BRAID_PNCCL_ALIAS(ncclGetUniqueId);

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
  return guarded(__func__, [&] { return braid::api::initScalable(newcomm, nranks, myrank, nId, commIds, config); });
}
BRAID_PNCCL_ALIAS(ncclCommInitRankScalable);

ncclResult_t braidCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, braidDevice_t device) {
  return guarded(__func__, [&] {
    if (device != braidDeviceCpu && device != braidDeviceGpu)
      braid::fail(ncclInvalidArgument, "device is neither CPU nor GPU");
    const auto choice = device == braidDeviceCpu ? braid::DeviceChoice::cpu : braid::DeviceChoice::gpu;
    return initRank(comm, nranks, UniqueId::unpack(commId), rank, {.choice = choice});
  });
}

ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist) {
  return guarded(__func__, [&] { return braid::api::initAll(comm, ndev, devlist); });
}
BRAID_PNCCL_ALIAS(ncclCommInitAll);

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config) {
  return guarded(__func__, [&] {
    Communicator& parent = Communicator::from(comm);
    required(newcomm, "newcomm") = nullptr;
    return braid::group::submit(
        braid::splitSetup(parent, color, key, braid::api::childConfig(parent, config), newcomm));
  });
}
BRAID_PNCCL_ALIAS(ncclCommSplit);

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excludeRanksList, int excludeRanksCount, ncclComm_t* newcomm,
                            ncclConfig_t* config, int shrinkFlags) {
  return guarded(__func__, [&] {
    const auto parent = Communicator::from(comm).shared_from_this();
    return braid::api::shrink(*parent, excludeRanksList, excludeRanksCount, newcomm, config, shrinkFlags);
  });
}
BRAID_PNCCL_ALIAS(ncclCommShrink);

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* uniqueId) {
  return guarded(__func__, [&] {
    ncclUniqueId& result = required(uniqueId, "uniqueId");
    std::optional<UniqueId>& kept = Communicator::from(comm).asParent().idForGrowth;
    result = kept.emplace(braid::startRoot()).pack();
  });
}
BRAID_PNCCL_ALIAS(ncclCommGetUniqueId);

ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId* uniqueId, int rank, ncclComm_t* newcomm,
                          ncclConfig_t* config) {
  return guarded(__func__, [&] { return braid::api::grow(comm, nRanks, uniqueId, rank, newcomm, config); });
}
BRAID_PNCCL_ALIAS(ncclCommGrow);

ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return false;
    const auto communicator = Communicator::from(comm).shared_from_this();
    if (revokeFlags != NCCL_REVOKE_DEFAULT)
      braid::fail(ncclInvalidArgument, "revokeFlags is {}; it must be 0", revokeFlags);
    return braid::group::submit({communicator, communicator->revoke()});
  });
}
BRAID_PNCCL_ALIAS(ncclCommRevoke);

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return false;
    Communicator& communicator = Communicator::from(comm);
    return braid::group::submit({communicator.shared_from_this(), communicator.finalize()});
  });
}
BRAID_PNCCL_ALIAS(ncclCommFinalize);

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm != nullptr) braid::group::close(Communicator::from(comm));
  });
}
BRAID_PNCCL_ALIAS(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return;
    // An init that this wakes on another thread closes the communicator too.
    const auto communicator = Communicator::from(comm).shared_from_this();
    communicator->abort();
    braid::group::close(*communicator);
  });
}
BRAID_PNCCL_ALIAS(ncclCommAbort);
