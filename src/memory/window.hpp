// A window is a buffer on each rank of a communicator, which the ranks have registered together. Puts write to its
// parts, and so do users' kernels where the parts are mapped.
#pragma once

#include <span>
#include <vector>

#include "bootstrap/address_list.hpp"
#include "bootstrap/preamble.hpp"
#include "memory/memory_handle.hpp"
#include "plan/window_team.hpp"

namespace braid {

/// How to reach a rank's PutServer.
struct PutAddress {
  AddressList addresses;
  Secret secret{};
};

/// What a rank tells all others about its part of a window.
struct WindowPart {
  uint64_t bytes = 0;   ///< 0 if the rank could not register its buffer.
  uint64_t serial = 0;  ///< Identifies the part on its rank; never reused.

  // A GPU's peers map the whole allocation that holds its part.
  uint64_t allocationBytes = 0;  ///< 0 unless its whole team maps it.
  uint64_t offset = 0;           ///< Of the part, in the allocation.
  uint64_t number = 0;  ///< The window's number on that rank. Parts with equal numbers are mapped side by side.
  std::optional<FabricHandle> fabric;  ///< Of the allocation, where a team spans the hosts of an NVLink domain.

  PutAddress server;  ///< Only where some ranks are outside the team.
};

/// A window as one rank knows it.
struct Window {
  void* handle = nullptr;  ///< Null if this rank could not register its buffer.
  std::span<std::byte> buffer;
  int rank = 0;
  WindowTeam team;
  WindowPart own;
  std::vector<WindowPart> parts;  ///< By rank. Empty until all ranks have registered theirs.

  // Only on a GPU.
  std::byte* flatStart = nullptr;  ///< The team's allocations are mapped from here on, a stride apart.
  size_t stride = 0;
  uint16_t row = 0;                    ///< In the rank's table of registered buffers.
  std::byte* multicastBase = nullptr;  ///< The same for all windows that have a multicast address, and else null.
  uint32_t multicastOffsetIn4KiB = 0;

  [[nodiscard]] bool isMapped() const { return stride != 0; }

  /// Where this rank has mapped that rank's part, or null if it has not.
  [[nodiscard]] std::byte* addressOn(int peer) const {
    if (peer == rank) return isMapped() ? flatStart + stride * team.placeOf(rank) + own.offset : buffer.data();
    const WindowPart& part = parts[peer];
    if (!team.contains(peer) || part.allocationBytes == 0 || part.allocationBytes > stride) return nullptr;
    return flatStart + stride * team.placeOf(peer) + part.offset;
  }
};

}  // namespace braid
