// Compares Braid's declarations of the device API's structs with NCCL's own. It only needs to compile, with the headers
// of any NCCL from 2.30 to 2.32:
//
//   g++ -std=c++20 -fsyntax-only -I NCCL/include -I CUDA/include -I src tests/clients/device_layouts.cpp
#include <nccl.h>
#include <nccl_device.h>

#include "protocol/device_abi.hpp"

namespace braid::device_abi {

#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(static_cast<Ours*>(nullptr)->ours) == sizeof(static_cast<Theirs*>(nullptr)->theirs))

static_assert(kMagic == NCCL_API_MAGIC);
static_assert(kFirstVersion <= NCCL_VERSION_CODE && NCCL_VERSION_CODE < kFirstUnknownVersion);
static_assert(reciprocalOf(1) == nccl::utility::idivRcp32(1) && reciprocalOf(6) == nccl::utility::idivRcp32(6) &&
              reciprocalOf(8) == nccl::utility::idivRcp32(8));

static_assert(sizeof(Window) >= sizeof(ncclWindow_vidmem));
SAME_FIELD(Window, flatBase, ncclWindow_vidmem, lsaFlatBase);
SAME_FIELD(Window, localRank, ncclWindow_vidmem, lsaRank);
SAME_FIELD(Window, rank, ncclWindow_vidmem, worldRank);
SAME_FIELD(Window, strideIn4GiB, ncclWindow_vidmem, stride4G);
SAME_FIELD(Window, multicastOffsetIn4KiB, ncclWindow_vidmem, mcOffset4K);
#if NCCL_VERSION_CODE >= 23206
SAME_FIELD(Window, distances, ncclWindow_vidmem, lsaPeerDelta4G);
#endif

SAME_FIELD(WindowTable, entries, ncclDevCommWindowTable, entries);
SAME_FIELD(WindowTable, next, ncclDevCommWindowTable, next);
SAME_FIELD(WindowTable::Entry, base, ncclDevCommWindowTable::Entry, base);
SAME_FIELD(WindowTable::Entry, bytes, ncclDevCommWindowTable::Entry, size);
SAME_FIELD(WindowTable::Entry, window, ncclDevCommWindowTable::Entry, window);

static_assert(sizeof(Team) == sizeof(ncclTeam) && sizeof(MultimemHandle) == sizeof(ncclMultimemHandle));
SAME_FIELD(Team, ranks, ncclTeam, nRanks);
SAME_FIELD(Team, rank, ncclTeam, rank);
SAME_FIELD(Team, stride, ncclTeam, stride);

SAME_FIELD(ResourceHandle, buffer, ncclLsaBarrierHandle, bufHandle);
SAME_FIELD(ResourceHandle, count, ncclLsaBarrierHandle, nBarriers);
SAME_FIELD(ResourceHandle, buffer, ncclLLA2AHandle, bufHandle);
SAME_FIELD(ResourceHandle, count, ncclLLA2AHandle, nSlots);

static_assert(sizeof(ResourceRequirement) == sizeof(ncclDevResourceRequirements));
SAME_FIELD(ResourceRequirement, next, ncclDevResourceRequirements, next);
SAME_FIELD(ResourceRequirement, bytes, ncclDevResourceRequirements, bufferSize);
SAME_FIELD(ResourceRequirement, alignment, ncclDevResourceRequirements, bufferAlign);
SAME_FIELD(ResourceRequirement, handle, ncclDevResourceRequirements, outBufferHandle);
SAME_FIELD(ResourceRequirement, ginSignals, ncclDevResourceRequirements, ginSignalCount);
SAME_FIELD(ResourceRequirement, ginCounters, ncclDevResourceRequirements, ginCounterCount);

static_assert(sizeof(TeamRequirement) == sizeof(ncclTeamRequirements));
SAME_FIELD(TeamRequirement, next, ncclTeamRequirements, next);
SAME_FIELD(TeamRequirement, team, ncclTeamRequirements, team);
SAME_FIELD(TeamRequirement, multimem, ncclTeamRequirements, multimem);
SAME_FIELD(TeamRequirement, handle, ncclTeamRequirements, outMultimemHandle);

#define SAME_REQUIREMENT(ours, theirs) SAME_FIELD(Requirements, ours, ncclDevCommRequirements, theirs)
SAME_REQUIREMENT(size, size);
SAME_REQUIREMENT(magic, magic);
SAME_REQUIREMENT(version, version);
SAME_REQUIREMENT(resources, resourceRequirementsList);
SAME_REQUIREMENT(teams, teamRequirementsList);
SAME_REQUIREMENT(multimem, lsaMultimem);
SAME_REQUIREMENT(worldBarriers, barrierCount);
SAME_REQUIREMENT(lsaBarriers, lsaBarrierCount);
SAME_REQUIREMENT(railGinBarriers, railGinBarrierCount);
SAME_REQUIREMENT(forcesGin, ginForceEnable);
SAME_REQUIREMENT(ginContexts, ginContextCount);
SAME_REQUIREMENT(ginSignals, ginSignalCount);
SAME_REQUIREMENT(ginCounters, ginCounterCount);
SAME_REQUIREMENT(ginConnection, ginConnectionType);
SAME_REQUIREMENT(worldGinBarriers, worldGinBarrierCount);

#define SAME_PROPERTY(ours, theirs) SAME_FIELD(Properties, ours, ncclCommProperties, theirs)
static_assert(sizeof(Properties) >= sizeof(ncclCommProperties));
SAME_PROPERTY(size, size);
SAME_PROPERTY(magic, magic);
SAME_PROPERTY(version, version);
SAME_PROPERTY(rank, rank);
SAME_PROPERTY(ranks, nRanks);
SAME_PROPERTY(cudaDevice, cudaDev);
SAME_PROPERTY(nvmlDevice, nvmlDev);
SAME_PROPERTY(hasDeviceApi, deviceApiSupport);
SAME_PROPERTY(hasMultimem, multimemSupport);
SAME_PROPERTY(ginType, ginType);
SAME_PROPERTY(lsaTeams, nLsaTeams);
SAME_PROPERTY(hasOneSided, hostRmaSupport);
SAME_PROPERTY(railedGinType, railedGinType);

#if NCCL_VERSION_CODE < 23100
using DevComm = DevComm230;
static_assert(sizeof(ncclDevCommRequirements) <= offsetof(Requirements, usesRuntimeVersion));
#else
using DevComm = DevComm231;
#endif

#define SAME_IN_COMM(ours, theirs) SAME_FIELD(DevComm, ours, ncclDevComm, theirs)
static_assert(sizeof(DevComm) == sizeof(ncclDevComm));
SAME_IN_COMM(head.magic, magic);
SAME_IN_COMM(head.version, version);
SAME_IN_COMM(head.rank, rank);
SAME_IN_COMM(head.ranks, nRanks);
SAME_IN_COMM(head.ranksReciprocal, nRanks_rcp32);
SAME_IN_COMM(head.lsaRank, lsaRank);
SAME_IN_COMM(head.lsaRanks, lsaSize);
SAME_IN_COMM(head.lsaRanksReciprocal, lsaSize_rcp32);
SAME_IN_COMM(head.windowTable, windowTable);
SAME_IN_COMM(head.resourceWindow, resourceWindow);
SAME_IN_COMM(flatBase, resourceWindow_inlined.lsaFlatBase);
SAME_IN_COMM(strideIn4GiB, resourceWindow_inlined.stride4G);
SAME_IN_COMM(multicastOffsetIn4KiB, resourceWindow_inlined.mcOffset4K);
SAME_IN_COMM(multimem.base, lsaMultimem.mcBasePtr);
SAME_IN_COMM(barriers, lsaBarrier);
SAME_IN_COMM(abortFlag, abortFlag);

#if NCCL_VERSION_CODE >= 23100
SAME_REQUIREMENT(usesRuntimeVersion, useRuntimeVersion);
SAME_REQUIREMENT(cftCapabilities, cftCaps);
SAME_REQUIREMENT(cftBarriers, cftBarrierCount);
SAME_PROPERTY(hash, commHash);
SAME_PROPERTY(devCommBytes, devCommRuntimeVersionSize);
SAME_IN_COMM(cftRank, cftRank);
SAME_IN_COMM(cftRanks, cftSize);
SAME_IN_COMM(cftMultimemRank, cftMultimemRank);
SAME_IN_COMM(cftMultimemRanks, cftMultimemSize);
SAME_IN_COMM(cftMultimemRanksReciprocal, cftMultimemSize_rcp32);
SAME_IN_COMM(cftEndpoint, ucLeId);
SAME_IN_COMM(cftMultimemEndpoint, mcLeId);
#endif

}  // namespace braid::device_abi
