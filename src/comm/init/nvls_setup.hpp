// Gives a communicator its multicast memory for NVLS, if the machine has multicast and the planner would use it.
#pragma once

#include "comm/init/job_hosts.hpp"

namespace braid {

/// All ranks must call it, once their transports are connected. Unless the memory passes its trial on all of them, it
/// takes NVLS out of the machine. Where the topology shows no NVSwitch, or ranks share a GPU, it calls neither CUDA nor
/// a peer.
void setUpNvls(const TransportSetup& setup, Connections& connections);

}  // namespace braid
