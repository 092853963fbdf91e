// How `braid tune` learns the Machine that a communicator plans for. This is not part of the API, because Machine
// changes between versions.
#pragma once

#include <nccl.h>

namespace braid {
struct Machine;
}

/// `version` and `machineBytes` are the caller's BRAID_VERSION and sizeof(Machine), and must be the library's.
extern "C" ncclResult_t braidCommGetMachineInternal(ncclComm_t comm, const char* version, size_t machineBytes,
                                                    braid::Machine* machine);
