// The structs that callers pass with their own size and version, having been compiled against any NCCL.
#pragma once

#include "comm/config.hpp"

namespace braid::api {

/// A null pointer gives the defaults.
Config readConfig(const ncclConfig_t* given);

void checkSimInfo(const ncclSimInfo_t* given);

}  // namespace braid::api
