// The entry points that make device communicators, and that describe the resources which those are to hold.
#include "api/device_api.hpp"

#include <cstring>

#include "api/arguments.hpp"
#include "api/guard.hpp"
#include "comm/device_comms.hpp"

namespace braid::api {
namespace {

using device_abi::Requirements;
using device_abi::ResourceHandle;
using device_abi::ResourceRequirement;

/// What a resource's handle of 32 bits can reach.
constexpr size_t kMostResourceBytes = device_abi::kResourceUnit << 32;
/// The alignment of every allocation that peers can map.
constexpr size_t kMostResourceAlignment = 2 * kMiB;
/// A list of requirements that is longer than this most likely has a loop.
constexpr size_t kMostRequirements = 65'536;

/// A copy of the caller's struct, with the defaults in the fields that its version lacks.
Requirements readRequirements(const Requirements* given) {
  if (required(given, "reqs").magic != device_abi::kMagic) {
    fail(ncclInvalidUsage,
         "reqs was not set up with NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER, or comes from the headers of NCCL 2.28");
  }
  Requirements read;
  std::memcpy(static_cast<void*>(&read), given, std::min(given->size, sizeof read));
  read.version = read.usesRuntimeVersion != 0 ? NCCL_VERSION(2, 32, 3) : given->version;
  if (read.version < device_abi::kFirstVersion || read.version >= device_abi::kFirstUnknownVersion) {
    fail(ncclInvalidUsage,
         "the caller was built on the device headers of NCCL {}.{}, and Braid has those of 2.30 to 2.32",
         read.version / 10000, read.version / 100 % 100);
  }
  return read;
}

template <class Node>
std::vector<Node> readList(const Node* node, std::string_view name) {
  std::vector<Node> nodes;
  for (; node != nullptr; node = node->next) {
    if (nodes.size() == kMostRequirements)
      fail(ncclInvalidArgument, "{} has a loop, or more than {} entries", name, kMostRequirements);
    nodes.push_back(*node);
  }
  return nodes;
}

void refuseWhatBraidLacks(const Requirements& wanted, std::span<const ResourceRequirement> resources) {
  const auto refuse = [](bool isAsked, std::string_view field, std::string_view feature) {
    if (isAsked) fail(ncclInvalidArgument, "{} asks for {}, which Braid does not have", field, feature);
  };
  constexpr std::string_view kGin = "GIN (networking from kernels)";
  refuse(wanted.forcesGin != 0, "ginForceEnable", kGin);
  refuse(wanted.ginConnection != 0, "ginConnectionType", kGin);
  refuse(wanted.ginSignals > 0, "ginSignalCount", kGin);
  refuse(wanted.ginCounters > 0, "ginCounterCount", kGin);
  refuse(wanted.worldBarriers > 0, "barrierCount, unlike lsaBarrierCount,", kGin);
  refuse(wanted.railGinBarriers > 0, "railGinBarrierCount", kGin);
  refuse(wanted.worldGinBarriers > 0, "worldGinBarrierCount", kGin);
  for (const ResourceRequirement& resource : resources)
    refuse(resource.ginSignals > 0 || resource.ginCounters > 0, "resourceRequirementsList", kGin);
  refuse(wanted.cftCapabilities != 0 || wanted.cftBarriers > 0, "cftCaps or cftBarrierCount",
         "CFT (compute fabric transport)");
}

/// Where the caller wants the multimem handle, besides in the device communicator. An entry may be null.
std::vector<device_abi::MultimemHandle*> multimemRequests(const Requirements& wanted, Communicator& communicator) {
  std::vector<device_abi::MultimemHandle*> requests;
  const auto add = [&](std::string_view field, device_abi::MultimemHandle* place) {
    if (!hasMultimem(communicator)) {
      fail(ncclInvalidArgument, "{} asks for multimem (multicast addresses), and the communicator does not use NVLS",
           field);
    }
    requests.push_back(place);
  };
  if (wanted.multimem != 0) add("lsaMultimem", nullptr);
  for (const auto& each : readList(wanted.teams, "teamRequirementsList")) {
    if (each.multimem == 0) continue;
    add("teamRequirementsList", each.handle);
    if (each.team.ranks != communicator.ranks() || each.team.stride != 1)
      fail(ncclInvalidArgument, "teamRequirementsList asks for multimem in a team other than the LSA team");
  }
  return requests;
}

/// Where everything lies in the resource window. The barriers of lsaBarrierCount come first.
struct ResourceLayout {
  size_t bytes = 0;
  /// Of all that a peer's kernel assumes to be as on its own rank.
  uint64_t hash = 0;
  std::vector<std::pair<uint32_t*, uint32_t>> handles;  ///< Where the caller wants each handle, and that handle.

  ResourceLayout(int barriers, int ranks, std::span<const ResourceRequirement> resources) {
    if (barriers < 0) fail(ncclInvalidArgument, "lsaBarrierCount is {}", barriers);
    bytes = device_abi::bytesOfBarriers(barriers, ranks);
    hash = scramble(bytes);
    for (const ResourceRequirement& resource : resources) {
      const size_t alignment = std::max(resource.alignment, device_abi::kResourceUnit);
      if (!std::has_single_bit(alignment) || alignment > kMostResourceAlignment)
        fail(ncclInvalidArgument, "bufferAlign is {}; it must be a power of two, up to 2 MiB", resource.alignment);
      const size_t offset = roundUp(bytes, alignment);
      if (offset >= kMostResourceBytes || resource.bytes > kMostResourceBytes - offset)
        fail(ncclInvalidArgument, "the resources take more than {}", formatBytes(kMostResourceBytes));
      if (resource.handle != nullptr) handles.emplace_back(resource.handle, offset / device_abi::kResourceUnit);
      bytes = offset + resource.bytes;
      hash = scramble(hash + offset + 1);
    }
  }
};

template <class DevComm>
void writeDevComm(void* out, const Requirements& wanted, const DeviceCommParts& parts) {
  const Window& window = parts.resources;
  const auto ranks = static_cast<int32_t>(window.parts.size());
  const DevComm filled{.head = {.version = wanted.version,
                                .rank = window.rank,
                                .ranks = ranks,
                                .ranksReciprocal = device_abi::reciprocalOf(ranks),
                                .lsaRank = window.team.placeOf(window.rank),
                                .lsaRanks = window.team.size,
                                .lsaRanksReciprocal = device_abi::reciprocalOf(window.team.size),
                                .windowTable = parts.windowTable,
                                .resourceWindow = window.handle},
                       .flatBase = window.flatStart,
                       .strideIn4GiB = static_cast<uint32_t>(window.stride >> 32),
                       .multicastOffsetIn4KiB = window.multicastOffsetIn4KiB,
                       .multimem = {window.multicastBase},
                       .barriers = {.buffer = 0, .count = wanted.lsaBarriers},
                       .abortFlag = parts.abortFlag,
                       .serial = parts.serial};
  std::memcpy(out, &filled, sizeof filled);
}

uint32_t serialOfDevComm(const void* devComm, uint32_t version) {
  return version < device_abi::kVersion231 ? static_cast<const device_abi::DevComm230*>(devComm)->serial
                                           : static_cast<const device_abi::DevComm231*>(devComm)->serial;
}

void describeResource(int count, size_t bytes, size_t alignment, ResourceHandle* outHandle,
                      ResourceRequirement* outReq) {
  required(outHandle, "outHandle").count = count;
  required(outReq, "outReq") = {.bytes = bytes, .alignment = alignment, .handle = &outHandle->buffer};
}

}  // namespace

extern "C" {

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const Requirements* reqs, void* outDevComm) {
  return guarded(__func__, [&] {
    Communicator& communicator = initialized(Communicator::forUse(comm));
    const Requirements wanted = readRequirements(reqs);
    if (outDevComm == nullptr) fail(ncclInvalidArgument, "outDevComm is NULL");
    if (communicator.deviceOrdinal() == Device::kCpu) fail(ncclInvalidUsage, "the device API needs a GPU communicator");
    if (communicator.dispatcher().parts.kernelRegistry.expired()) {
      fail(ncclInvalidUsage,
           "the device API needs ranks that map each other's memory: GPUs with peer access, and consecutive ranks on "
           "each host. This rank's LSA team has no other");
    }
    const auto resources = readList(wanted.resources, "resourceRequirementsList");
    refuseWhatBraidLacks(wanted, resources);
    const ResourceLayout layout(wanted.lsaBarriers, communicator.dispatcher().parts.team.size, resources);
    const auto multimems = multimemRequests(wanted, communicator);
    const bool needsMulticast = !multimems.empty();
    const uint64_t hash = needsMulticast ? scramble(layout.hash + 1) : layout.hash;
    createDeviceComm(communicator, layout.bytes, hash, needsMulticast, [=](const DeviceCommParts& parts) {
      for (device_abi::MultimemHandle* place : multimems) {
        if (place != nullptr) place->base = parts.resources.multicastBase;
      }
      for (const auto& [place, handle] : layout.handles) *place = handle;
      wanted.version < device_abi::kVersion231 ? writeDevComm<device_abi::DevComm230>(outDevComm, wanted, parts)
                                               : writeDevComm<device_abi::DevComm231>(outDevComm, wanted, parts);
    });
  });
}

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void* devComm) {
  return guarded(__func__, [&] {
    const auto& head = required(static_cast<const device_abi::DevCommHead*>(devComm), "devComm");
    if (head.magic != device_abi::kMagic || !destroyDeviceComm(comm, serialOfDevComm(devComm, head.version)))
      fail(ncclInvalidArgument, "devComm was not made on this communicator, or was destroyed already");
  });
}

ncclResult_t ncclLsaBarrierCreateRequirement(device_abi::Team team, int nBarriers, ResourceHandle* outHandle,
                                             ResourceRequirement* outReq) {
  return guarded(__func__, [&] {
    if (nBarriers < 0 || team.ranks < 1 || team.ranks > kMaxRanks)
      fail(ncclInvalidArgument, "there cannot be {} barriers for a team of {}", nBarriers, team.ranks);
    describeResource(nBarriers, device_abi::bytesOfBarriers(nBarriers, team.ranks), alignof(uint32_t), outHandle,
                     outReq);
  });
}

ncclResult_t ncclLLA2ACreateRequirement(int nBlocks, int nSlots, ResourceHandle* outHandle,
                                        ResourceRequirement* outReq) {
  return guarded(__func__, [&] {
    // Kernels number all blocks' slots in 32 bits.
    if (nBlocks < 0 || nSlots < 0 || nBlocks * (1 + 2 * int64_t{nSlots}) > UINT32_MAX)
      fail(ncclInvalidArgument, "there cannot be {} blocks with {} slots each", nBlocks, nSlots);
    describeResource(nSlots, device_abi::bytesOfAllToAll(nBlocks, nSlots), device_abi::kAllToAllSlotBytes, outHandle,
                     outReq);
  });
}

int ncclLLA2ACalcSlots(int maxElts, int maxEltSize) {
  int result = -1;
  guarded(__func__, [&] {
    const int64_t slots = maxElts * ceilDiv<int64_t>(maxEltSize, device_abi::kAllToAllSlotPayload);
    if (maxElts < 0 || maxEltSize < 0 || slots > INT_MAX)
      fail(ncclInvalidArgument, "there cannot be slots for {} elements of {} bytes", maxElts, maxEltSize);
    result = static_cast<int>(slots);
  });
  return result;
}

BRAID_PNCCL_ALIAS(ncclDevCommCreate);
BRAID_PNCCL_ALIAS(ncclDevCommDestroy);
BRAID_PNCCL_ALIAS(ncclLsaBarrierCreateRequirement);
BRAID_PNCCL_ALIAS(ncclLLA2ACreateRequirement);
BRAID_PNCCL_ALIAS(ncclLLA2ACalcSlots);

}  // extern "C"
}  // namespace braid::api
