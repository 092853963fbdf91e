#include "comm/nvls_windows.hpp"

#include "base/log.hpp"
#include "comm/init/multicast_team.hpp"

namespace braid {

void bindWindowForNvls(Communicator& communicator, Window& window, const Deadline& deadline) {
  Dispatcher& dispatcher = communicator.dispatcher();
  const auto windows = std::dynamic_pointer_cast<MulticastWindows>(dispatcher.parts.registry.lock());
  const Machine& machine = dispatcher.planner.machine();
  if (!windows || !dispatcher.planner.usesNvls() || machine.network != Network::none) return;
  const int rank = communicator.rank();
  const auto bind = [&](ControlRing& ring) {
    MulticastTeam team(ring, rank, machine.hostOfRank, deadline);
    std::shared_ptr<Multicast> object;
    if (team.succeeds([&] { object = windows->makeMulticast(window.handle); }) && team.connect(*object)) {
      windows->adoptMulticast(window, object);
      log::info(log::kReg | log::kNvls, "rank {} has bound a window for NVLS", rank);
    } else if (!team.cause().empty()) {
      log::info(log::kReg | log::kNvls, "NVLS will copy a window's data, since rank {} {}", rank, team.cause());
    }
  };
  try {
    communicator.asParent().withRing(bind);
  } catch (const Error& error) {
    // A peer that has all it needs may leave while this rank still waits. Braid's calls compare their windows, so it
    // is safe for some ranks to have bound one and others not. A user's kernel faults on an unbound one.
    if (error.code() != ncclRemoteError) throw;
  }
}

}  // namespace braid
