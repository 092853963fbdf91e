#include "comm/init/nvls_setup.hpp"

#include "base/log.hpp"
#include "comm/init/multicast_team.hpp"
#include "plan/planner.hpp"

namespace braid {
namespace {

/// Null on all ranks, or on none.
std::unique_ptr<NvlsMemory> provenNvlsMemory(const TransportSetup& setup, const Connections& connections) {
  const Machine& machine = connections.machine;
  // A switch has room for only so many multicast objects, so none is made that no call would use.
  const bool isWanted = Planner(machine, setup.settings, setup.rank).usesNvls();
  std::unique_ptr<NvlsMemory> memory = isWanted ? setup.device.nvlsMemory(connections) : nullptr;
  if (isWanted && !memory) log::info(log::kInit | log::kNvls, "rank {} has a GPU without multicast", setup.rank);
  if (std::ranges::count(setup.ring.allGather(uint8_t{memory != nullptr}, setup.deadline), 0) > 0) return nullptr;

  MulticastTeam team(setup.ring, setup.rank, machine.hostOfRank, setup.deadline);
  Multicast* object = nullptr;
  if (team.succeeds([&] { object = &memory->allocate(); }) && team.connect(*object) &&
      team.succeeds([&] { memory->runTrial(); }) && team.succeeds([&] { memory->checkTrial(); })) {
    log::info(log::kInit | log::kNvls, "rank {} has proved NVLS", setup.rank);
    return memory;
  }
  if (!team.cause().empty()) {
    log::notice(
        "NVLS does not work: {} {}. The job is planned without it, and large all-reduces will be slower. Check the "
        "log of nvidia-fabricmanager, or set NCCL_NVLS_ENABLE=0 to hide this line",
        setup.ranks[setup.rank].describe(setup.rank), team.cause());
  }
  return nullptr;
}

}  // namespace

void setUpNvls(const TransportSetup& setup, Connections& connections) {
  Machine& machine = connections.machine;
  if (hasNvls(machine) && !connections.hasNetworkInHosts && eachHasOwnShareableGpu(setup.ranks))
    connections.nvls = provenNvlsMemory(setup, connections);
  if (!connections.nvls) machine.interconnect.multicastSm = 0;
}

}  // namespace braid
