// Making and ending communicators.
#include <braid.h>

#include "api/config.hpp"
#include "api/guard.hpp"
#include "api/twins.hpp"
#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"
#include "comm/group.hpp"

namespace braid::api {
namespace {

UniqueId newId() {
  raiseOpenFileLimit();
  loadSettings();
  return openMeeting();
}

bool initRank(ncclComm_t* comm, int ranks, const UniqueId& id, int rank, const Placement& placement,
              const ncclConfig_t* given = nullptr) {
  const auto communicator = createOrCallOff(id, rank, ranks, [&] {
    required(comm, "comm") = nullptr;
    return Communicator::create(id, rank, ranks, placement, readConfig(given));
  });
  return group::submit(initSetup(communicator, comm));
}

bool initAll(ncclComm_t* comms, int count, const int* devices) {
  required(comms, "comm");
  if (count < 1 || count > kMaxRanks)
    fail(ncclInvalidArgument, "ndev is {}; it must be from 1 to {}", count, kMaxRanks);
  std::fill_n(comms, count, nullptr);
  const UniqueId id = newId();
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
  if (rank > 0 && rank < idCount)
    callOffMeeting(UniqueId::unpack(ids[rank]), 0, 1, {ncclInvalidUsage, "the id was spare"});
  return initRank(comm, ranks, UniqueId::unpack(ids[0]), rank, {}, given);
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
    result = braid::api::newId().pack();
  });
}
BRAID_TWIN(ncclGetUniqueId);

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return guarded(__func__, [&] { return initRank(comm, nranks, UniqueId::unpack(commId), rank, {}); });
}
BRAID_TWIN(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config) {
  return guarded(__func__, [&] { return initRank(comm, nranks, UniqueId::unpack(commId), rank, {}, config); });
}
BRAID_TWIN(ncclCommInitRankConfig);

ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int nId, ncclUniqueId* commIds,
                                      ncclConfig_t* config) {
  return guarded(__func__, [&] { return braid::api::initScalable(newcomm, nranks, myrank, nId, commIds, config); });
}
BRAID_TWIN(ncclCommInitRankScalable);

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
BRAID_TWIN(ncclCommInitAll);

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config) {
  return guarded(__func__, [&] {
    Communicator& parent = Communicator::from(comm);
    required(newcomm, "newcomm") = nullptr;
    const braid::Config inherited = config != nullptr ? braid::api::readConfig(config) : parent.config();
    return braid::group::submit(braid::splitSetup(parent, color, key, inherited, newcomm));
  });
}
BRAID_TWIN(ncclCommSplit);

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return false;
    Communicator& communicator = Communicator::from(comm);
    communicator.claimFinalize();
    return braid::group::submit(braid::finalizeSetup(communicator));
  });
}
BRAID_TWIN(ncclCommFinalize);

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm != nullptr) braid::group::close(Communicator::from(comm));
  });
}
BRAID_TWIN(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return;
    // An init that this wakes on another thread closes the communicator too.
    const auto communicator = Communicator::from(comm).shared_from_this();
    communicator->abort();
    braid::group::close(*communicator);
  });
}
BRAID_TWIN(ncclCommAbort);
