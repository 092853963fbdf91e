// The entry points that describe a communicator's properties, its teams, and the addresses in its windows.
//
// A team is every `stride`-th rank of a communicator. The LSA team is the ranks that map each other's windows.
#include <cstring>

#include "api/arguments.hpp"
#include "api/device_api.hpp"
#include "api/guard.hpp"
#include "comm/device_comms.hpp"
#include "comm/init/job_hosts.hpp"

namespace braid::api {
namespace {

using device_abi::Team;

constexpr Team kTeamOfOne{.ranks = 1, .rank = 0, .stride = 1};

bool hasDeviceApi(Communicator& communicator) {
  return !initialized(communicator).dispatcher().parts.kernelRegistry.expired();
}

Team worldTeamOf(Communicator& communicator) { return {communicator.ranks(), communicator.rank(), 1}; }
Team lsaTeamOf(Communicator& communicator) {
  if (communicator.deviceOrdinal() == Device::kCpu) return kTeamOfOne;
  const WindowTeam team = initialized(communicator).dispatcher().parts.team;
  return {team.size, team.placeOf(communicator.rank()), 1};
}

/// The ranks that have this one's place in their LSA teams.
Team railTeamOf(Communicator& communicator) {
  const int lsaRanks = lsaTeamOf(communicator).ranks;
  return {communicator.ranks() / lsaRanks, communicator.rank() / lsaRanks, lsaRanks};
}

Team cftTeamOf(Communicator& /*communicator*/) { return kTeamOfOne; }

Team queryTeam(const char* function, ncclComm_t comm, Team (*teamOf)(Communicator&)) {
  Team team{};
  guarded(function, [&] { team = teamOf(Communicator::from(comm)); });
  return team;
}

/// The number of a member of `team` in another team of stride 1. As in NCCL, it is out of range if that lacks it.
int translateRank(const char* function, ncclComm_t comm, Team (*otherOf)(Communicator&), Team team, int rank) {
  int result = -1;
  guarded(function, [&] {
    result = static_cast<int>(otherOf(Communicator::from(comm)).rank + (int64_t{rank} - team.rank) * team.stride);
  });
  return result;
}

device_abi::Properties propertiesOf(Communicator& communicator, uint32_t version) {
  const Dispatcher& dispatcher = initialized(communicator).dispatcher();
  const bool isKnown = version >= device_abi::kFirstVersion && version < device_abi::kFirstUnknownVersion;
  const bool isCpu = communicator.deviceOrdinal() == Device::kCpu;
  return {.version = version,
          .rank = communicator.rank(),
          .ranks = communicator.ranks(),
          .cudaDevice = communicator.programsDeviceOrdinal(),
          .nvmlDevice = isCpu ? -1 : readGpuOnce(communicator.settings().topology.nvmlLibrary, dispatcher.busId).dev,
          .hasDeviceApi = isKnown && hasDeviceApi(communicator),
          .hasMultimem = isKnown && hasMultimem(communicator),
          .lsaTeams = railTeamOf(communicator).ranks,
          .hasOneSided = dispatcher.parts.oneSided != nullptr,
          .hash = dispatcher.job,
          .devCommBytes = sizeof(device_abi::DevComm231)};
}

void requireWithin(const Window& window, int peer, size_t offset) {
  if (offset < window.parts[peer].bytes) return;
  fail(ncclInvalidArgument, "offset {} is outside rank {}'s part of the window, which has {} bytes", offset, peer,
       window.parts[peer].bytes);
}

void* multicastAddressIn(const Window& window, size_t offset) {
  requireWithin(window, window.rank, offset);
  return window.multicastBase + window.multicastOffsetIn4KiB * device_abi::kMulticastUnit + offset;
}

/// An address in that rank's part of the window. It is null outside the LSA team.
void* addressIn(const Window& window, int peer, size_t offset) {
  requireWithin(window, peer, offset);
  std::byte* start = window.addressOn(peer);
  if (start == nullptr && window.isMapped() && window.team.contains(peer))
    fail(ncclInvalidUsage, "rank {}'s part of the window is not mapped; NCCL_DEBUG_SUBSYS=REG logs why", peer);
  return start != nullptr ? start + offset : nullptr;
}

}  // namespace

extern "C" {

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, device_abi::Properties* props) {
  return guarded(__func__, [&] {
    constexpr size_t kFirstField = offsetof(device_abi::Properties, rank);
    Communicator& communicator = Communicator::from(comm);
    if (required(props, "props").magic != device_abi::kMagic || props->size < kFirstField)
      fail(ncclInvalidUsage, "props was not set up with NCCL_COMM_PROPERTIES_INITIALIZER");
    const device_abi::Properties found = propertiesOf(communicator, props->version);
    std::memcpy(reinterpret_cast<std::byte*>(props) + kFirstField, bytesOf(found).data() + kFirstField,
                std::min(props->size, sizeof found) - kFirstField);
  });
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void** outUserPtr) {
  return guarded(__func__, [&] {
    Communicator& communicator = initialized(Communicator::forUse(comm));
    required(outUserPtr, "outUserPtr") = nullptr;
    // As in NCCL, it is no error to ask about the null windows of a communicator that can have no others.
    if (win == nullptr && communicator.dispatcher().parts.registry.expired()) return;
    *outUserPtr = communicator.windows().find(win)->buffer.data();
  });
}

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void** outPtr) {
  return guarded(__func__, [&] {
    required(outPtr, "outPtr") = nullptr;
    const auto found = Windows::findInProcess(window);
    checkPeer(peer, static_cast<int>(found->parts.size()));
    *outPtr = addressIn(*found, peer, offset);
  });
}

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank, void** outPtr) {
  return guarded(__func__, [&] {
    required(outPtr, "outPtr") = nullptr;
    const auto found = Windows::findInProcess(window);
    const int ranks = found->team.size;
    if (lsaRank < 0 || lsaRank >= ranks)
      fail(ncclInvalidArgument, "lsaRank {} is out of range for an LSA team of {}", lsaRank, ranks);
    *outPtr = addressIn(*found, found->team.first + lsaRank, offset);
  });
}

/// A null pointer is how NCCL says that there is no multimem, and PyTorch asks for every window.
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void** outPtr) {
  return guarded(__func__, [&] {
    required(outPtr, "outPtr") = nullptr;
    const auto found = Windows::findInProcess(window);
    if (found->multicastBase != nullptr) *outPtr = multicastAddressIn(*found, offset);
  });
}

ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset, device_abi::MultimemHandle multimem,
                                          void** outPtr) {
  return guarded(__func__, [&] {
    required(outPtr, "outPtr") = nullptr;
    const auto found = Windows::findInProcess(window);
    if (found->multicastBase == nullptr) fail(ncclInvalidArgument, "the window has no multimem (multicast) address");
    if (multimem.base != found->multicastBase)
      fail(ncclInvalidArgument, "the multimem handle is not of the window's communicator");
    *outPtr = multicastAddressIn(*found, offset);
  });
}

Team ncclTeamWorld(ncclComm_t comm) { return queryTeam(__func__, comm, worldTeamOf); }
Team ncclTeamLsa(ncclComm_t comm) { return queryTeam(__func__, comm, lsaTeamOf); }
Team ncclTeamRail(ncclComm_t comm) { return queryTeam(__func__, comm, railTeamOf); }
Team ncclTeamCft(ncclComm_t comm, int /*mode*/) { return queryTeam(__func__, comm, cftTeamOf); }
Team ncclTeamCftMultimem(ncclComm_t comm) { return queryTeam(__func__, comm, cftTeamOf); }

int ncclTeamRankToWorld(ncclComm_t comm, Team team, int rank) {
  return translateRank(__func__, comm, worldTeamOf, team, rank);
}

int ncclTeamRankToLsa(ncclComm_t comm, Team team, int rank) {
  return translateRank(__func__, comm, lsaTeamOf, team, rank);
}

BRAID_PNCCL_ALIAS(ncclCommQueryProperties);
BRAID_PNCCL_ALIAS(ncclWinGetUserPtr);
BRAID_PNCCL_ALIAS(ncclGetPeerDevicePointer);
BRAID_PNCCL_ALIAS(ncclGetLsaDevicePointer);
BRAID_PNCCL_ALIAS(ncclGetLsaMultimemDevicePointer);
BRAID_PNCCL_ALIAS(ncclGetMultimemDevicePointer);
BRAID_PNCCL_ALIAS(ncclTeamWorld);
BRAID_PNCCL_ALIAS(ncclTeamLsa);
BRAID_PNCCL_ALIAS(ncclTeamRail);
BRAID_PNCCL_ALIAS(ncclTeamCft);
BRAID_PNCCL_ALIAS(ncclTeamCftMultimem);
BRAID_PNCCL_ALIAS(ncclTeamRankToWorld);
BRAID_PNCCL_ALIAS(ncclTeamRankToLsa);

}  // extern "C"
}  // namespace braid::api
