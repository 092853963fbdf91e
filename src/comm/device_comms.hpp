// Device communicators: what users' own kernels need of a communicator under NCCL's device API. Each has a window of
// its own, the resource window, which holds its barriers and buffers, and a table of the communicator's windows.
//
// Braid cannot see what those kernels do. So while a rank has a device communicator:
// - a peer's death fails the communicator at once, which sets the abort word that ends the kernels' waits;
// - an abort leaves the GPU memory mapped, since the kernels may still be running. It is freed with the last device
//   communicator.
#pragma once

#include "comm/communicator.hpp"
#include "protocol/device_abi.hpp"

namespace braid {

/// What goes into an ncclDevComm.
struct DeviceCommParts {
  const Window& resources;
  device_abi::WindowTable* windowTable;
  const uint32_t* abortFlag;
  uint32_t serial;  ///< Identifies the device communicator in this process.
};

/// Whether the communicator's windows get multicast addresses. It must be initialised.
bool hasMultimem(Communicator& communicator);

/// All ranks must call it, with the same `resourcesHash` and `needsMulticast`, and the communicator must have a
/// KernelRegistry. The resource window begins with `bytes` of zeros. In a group, `whenReady` is called at the group's
/// end.
void createDeviceComm(Communicator& communicator, size_t bytes, uint64_t resourcesHash, bool needsMulticast,
                      std::function<void(const DeviceCommParts&)> whenReady);
/// Returns false if there is none such. Its communicator may have been destroyed or aborted. It waits for no peer.
bool destroyDeviceComm(ncclComm_t comm, uint32_t serial);

/// Writes the communicator's windows to the table of each of its device communicators.
void refreshWindowTables(Communicator& communicator);
/// The same, but it only logs an error, since a removal cannot be taken back.
void refreshWindowTablesAfterRemoval(Communicator& communicator);
/// The GPU memory of the communicator's device communicators, which a suspend does not free.
uint64_t bytesOfDeviceComms(const Communicator& communicator);
/// For the teardown, which holds the communicator.
void closeDeviceComms(Communicator& communicator, bool mayHaveKernels);

}  // namespace braid
