#include "comm/device_comms.hpp"

#include "base/log.hpp"
#include "comm/window_setup.hpp"
#include "memory/registered_buffer.hpp"

namespace braid {
namespace {

using device_abi::WindowTable;

/// A window's entry is its row among the registered buffers, so no entry moves while a kernel looks for it.
using WindowTables = std::array<WindowTable, gpu::kRegisteredBufferRows / WindowTable::kEntries>;

struct DeviceComm {
  /// What the user's kernels touch. It is empty once the communicator has been destroyed.
  struct Memory {
    std::shared_ptr<KernelRegistry> registry;
    Registry::Block block;
    WindowTable* tables = nullptr;  ///< In the block.
  };

  Memory memory;
  uint64_t bytes = 0;  ///< Of the whole allocation that holds the block.
  ncclComm_t comm = nullptr;
  void* resourceWindow = nullptr;
  /// These two are null once the communicator has ended.
  Communicator* owner = nullptr;
  std::unique_ptr<Health::Subscription> watch;
};

/// They are not their communicators' members, since clients may destroy them after those.
struct DeviceComms {
  /// It is recursive because destroyDeviceComm() holds it while it deregisters a window, which refreshes the tables.
  std::recursive_mutex mutex;
  uint32_t serials = 0;
  /// Handles would not do as keys: once a communicator has ended, a new one may get the same addresses.
  std::map<uint32_t, DeviceComm> bySerial;
};

/// A rank that has left in good order is no loss: its kernels have ended, and the memory of its windows stays mapped.
/// One that aborts may never launch the kernels for which its peers' kernels wait, so it fails them itself.
void failIfPeerIsLost(Communicator& communicator) {
  Health& health = communicator.health();
  if (health.ending().get() != nullptr && !health.isRevoked()) {
    return health.announce(
        {ncclRemoteError, text("{} aborted while it had a device communicator, whose kernels may need it",
                               health.describe(communicator.rank()))});
  }
  const auto lost = health.lossAmong(RankSet::first(communicator.ranks()), DepartureKind::died);
  if (!lost) return;
  health.conclude(
      {ncclRemoteError, text("{} while rank {} had a device communicator, whose kernels may need it",
                             health.describeDeparture(*lost, health.absenceOf(*lost)), communicator.rank())});
}

void requireMapped(const Window& window) {
  for (int peer = window.team.first; window.team.contains(peer); ++peer) {
    if (window.isMapped() && window.parts[peer].allocationBytes != 0 && window.addressOn(peer) != nullptr) continue;
    fail(ncclSystemError, "not all ranks could map the resources of rank {}; NCCL_DEBUG_SUBSYS=REG logs why", peer);
  }
}

/// Returns its serial.
uint32_t keepDeviceComm(Communicator& communicator, const Window& resources, DeviceComm::Memory memory) {
  const auto held = communicator.hold();  // The teardown has not run, and so will find the new entry.
  auto watch = std::make_unique<Health::Subscription>(communicator.health(),
                                                      [&communicator] { failIfPeerIsLost(communicator); });
  auto& [mutex, serials, bySerial] = processLocal<DeviceComms>();
  const std::scoped_lock lock(mutex);
  bySerial[++serials] = {.memory = std::move(memory),
                         .bytes = resources.own.allocationBytes,
                         .comm = communicator.handle(),
                         .resourceWindow = resources.handle,
                         .owner = &communicator,
                         .watch = std::move(watch)};
  return serials;
}

}  // namespace

bool hasMultimem(Communicator& communicator) {
  const Dispatcher& dispatcher = communicator.dispatcher();
  return dispatcher.parts.team.size == communicator.ranks() && dispatcher.planner.usesNvls();
}

void createDeviceComm(Communicator& communicator, size_t bytes, uint64_t resourcesHash, bool needsMulticast,
                      std::function<void(const DeviceCommParts&)> whenReady) {
  const auto memory = std::make_shared<DeviceComm::Memory>();
  memory->registry = communicator.dispatcher().parts.kernelRegistry.lock();
  if (!memory->registry) fail(ncclInvalidUsage, "the communicator has ended");
  const auto addPart = [memory, tablesAt = roundUp(bytes, device_abi::kResourceUnit)](Registry& registry) {
    const size_t total = tablesAt + sizeof(WindowTables);
    try {
      memory->block = memory->registry->allocateZeroed(total);
    } catch (const std::exception&) {
      registry.addWindow(nullptr, {});  // The ranks number their windows, and the peers have counted this one.
      throw;
    }
    memory->tables = reinterpret_cast<WindowTable*>(memory->block.get() + tablesAt);
    return registry.addWindow(memory->block, {memory->block.get(), total});
  };
  const auto whenComplete = [&communicator, memory, needsMulticast,
                             whenReady = std::move(whenReady)](const Window& window) {
    requireMapped(window);
    if (needsMulticast && window.multicastBase == nullptr)
      fail(ncclSystemError,
           "the ranks could not bind their resources to a multicast object; NCCL_DEBUG_SUBSYS=NVLS logs why");
    const uint32_t serial = keepDeviceComm(communicator, window, *memory);
    whenReady({window, memory->tables, memory->registry->abortFlag(), serial});
  };
  registerWindow(communicator, {.addPart = addPart,
                                .whenComplete = whenComplete,
                                .isForDeviceComm = true,
                                .wantsMulticast = needsMulticast,
                                .resourcesHash = resourcesHash});
}

bool destroyDeviceComm(ncclComm_t comm, uint32_t serial) {
  auto& [mutex, serials, bySerial] = processLocal<DeviceComms>();
  std::unique_lock lock(mutex);
  const auto found = bySerial.find(serial);
  if (found == bySerial.end() || found->second.comm != comm) return false;
  auto entry = bySerial.extract(found);
  DeviceComm& ended = entry.mapped();
  // The lock keeps the teardown from getting past closeDeviceComms(), and so the owner alive.
  ended.watch.reset();
  if (ended.owner != nullptr) deregister(*ended.owner, ended.resourceWindow);
  lock.unlock();
  return true;
}

/// It uploads under the lock, so that an older list of windows cannot overwrite a newer one.
void refreshWindowTables(Communicator& communicator) {
  auto& [mutex, serials, bySerial] = processLocal<DeviceComms>();
  const std::scoped_lock lock(mutex);
  for (const auto& [serial, each] : bySerial) {
    if (each.owner != &communicator) continue;
    const auto tables = std::make_unique<WindowTables>();
    for (const auto& window : communicator.windows().list()) {
      (*tables)[window->row / WindowTable::kEntries].entries[window->row % WindowTable::kEntries] = {
          reinterpret_cast<uintptr_t>(window->buffer.data()), window->buffer.size(), window->handle};
    }
    for (size_t i = 0; i + 1 < tables->size(); ++i) (*tables)[i].next = each.memory.tables + i + 1;
    each.memory.registry->upload(each.memory.tables, bytesOf(*tables));
  }
}

void refreshWindowTablesAfterRemoval(Communicator& communicator) {
  try {
    refreshWindowTables(communicator);
  } catch (const Error& error) {
    log::warn("ncclFindWindow may still find a deregistered window: {}", error.what());
  }
}

uint64_t bytesOfDeviceComms(const Communicator& communicator) {
  auto& [mutex, serials, bySerial] = processLocal<DeviceComms>();
  const std::scoped_lock lock(mutex);
  uint64_t bytes = 0;
  for (const auto& [serial, each] : bySerial) bytes += each.owner == &communicator ? each.bytes : 0;
  return bytes;
}

void closeDeviceComms(Communicator& communicator, bool mayHaveKernels) {
  std::vector<DeviceComm::Memory> released;  // Declared first, so that it is dropped after the lock.
  auto& [mutex, serials, bySerial] = processLocal<DeviceComms>();
  const std::scoped_lock lock(mutex);
  for (auto& entry : bySerial) {
    DeviceComm& each = entry.second;
    if (each.owner != &communicator) continue;
    each.owner = nullptr;
    each.watch.reset();
    if (!mayHaveKernels) released.push_back(std::exchange(each.memory, {}));
  }
}

}  // namespace braid
