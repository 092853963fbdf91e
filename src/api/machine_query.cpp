#include "api/machine_query.hpp"

#include "api/guard.hpp"
#include "comm/communicator.hpp"

ncclResult_t braidCommGetMachineInternal(ncclComm_t comm, const char* version, size_t machineBytes,
                                         braid::Machine* machine) {
  return braid::api::guarded(__func__, [&] {
    if (version == nullptr || std::string_view(version) != BRAID_VERSION || machineBytes != sizeof(braid::Machine)) {
      braid::fail(ncclInvalidUsage, "the library, of version {}, was not built with its caller", BRAID_VERSION);
    }
    braid::Communicator& communicator = braid::Communicator::from(comm);
    const auto lock = communicator.use();
    braid::api::required(machine, "machine") = communicator.dispatcher().planner.machine();
  });
}
