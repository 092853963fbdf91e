// Communicators that lose or gain ranks. Each makes a new communicator and leaves its parent as it was. The new handle
// is stored at once; under a non-blocking parent, both show ncclInProgress until it is ready.
#pragma once

#include "comm/init/setup.hpp"

namespace braid {

/// Stores the handle when the child is ready, or null for NCCL_SPLIT_NOCOLOR.
Setup splitSetup(Communicator& parent, int color, int key, const Config& config, ncclComm_t* handle);

/// Needs nothing from the excluded ranks, and works on a parent that has failed.
Setup shrinkSetup(Communicator& parent, std::span<const int> excluded, const Config& config, ncclComm_t* handle);

/// For a rank of the parent. One of them must give the id, or have made it with ncclCommGetUniqueId.
Setup growSetup(Communicator& parent, int ranks, const std::optional<UniqueId>& id, const Config& config,
                ncclComm_t* handle);

}  // namespace braid
