// Making and ending communicators.
#include <braid.h>

#include "api/guard.hpp"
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

void initRank(ncclComm_t* comm, int ranks, const UniqueId& id, int rank, const Placement& placement) {
  required(comm, "comm") = nullptr;
  group::init(Communicator::create(id, rank, ranks, placement), comm);
}

void initAll(ncclComm_t* comms, int count, const int* devices) {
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
  group::end();
}

}  // namespace
}  // namespace braid::api

using braid::Communicator;
using braid::UniqueId;
using braid::api::guarded;
using braid::api::required;

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return guarded(__func__, [&] {
    ncclUniqueId& result = required(uniqueId, "uniqueId");
    result = braid::api::newId().pack();
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return guarded(__func__, [&] { braid::api::initRank(comm, nranks, UniqueId::unpack(commId), rank, {}); });
}

ncclResult_t braidCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, braidDevice_t device) {
  return guarded(__func__, [&] {
    if (device != braidDeviceCpu && device != braidDeviceGpu)
      braid::fail(ncclInvalidArgument, "device is neither CPU nor GPU");
    const auto choice = device == braidDeviceCpu ? braid::DeviceChoice::cpu : braid::DeviceChoice::gpu;
    braid::api::initRank(comm, nranks, UniqueId::unpack(commId), rank, {.choice = choice});
  });
}

ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist) {
  return guarded(__func__, [&] { braid::api::initAll(comm, ndev, devlist); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm != nullptr) braid::group::close(Communicator::from(comm));
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return;
    // An init that this wakes on another thread closes the communicator too.
    const auto communicator = Communicator::from(comm).shared_from_this();
    communicator->abort();
    braid::group::close(*communicator);
  });
}
