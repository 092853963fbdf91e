// What the planner knows of a communicator. Every rank derives the same Machine, and so reaches the same plans.
#pragma once

#include "plan/task.hpp"

namespace braid {

/// What carries the traffic between ranks. Among GPUs, a later one is slower.
enum class Fabric : uint8_t {
  cpu,        ///< Host memory between CPU ranks.
  sharedGpu,  ///< The memory of the one GPU that all ranks use.
  nvlink,
  pcie  ///< Peer or host memory across PCIe.
};

constexpr std::string_view nameOf(Fabric fabric) {
  return std::array{"CPUs", "one shared GPU", "NVLink", "PCIe"}[indexOf(fabric)];
}

constexpr int kMaxDirectGpuRanks = 16;
constexpr int kMaxDirectCpuRanks = 64;

template <class T>
using PerProtocol = std::array<T, kProtocolCount>;

struct RouteCapacity {
  int channels = 0;  ///< 0 if the communicator has no such links.
  int slots = 0;     ///< In each link; a power of two.
  PerProtocol<uint32_t> slotPayload{};
  PerProtocol<bool> storedOnce{};  ///< Whether all receivers read one copy.
};

struct Machine {
  Fabric fabric = Fabric::cpu;
  int ranks = 1;
  int minChannels = 1;
  int maxChannels = 1;
  bool uniform = true;  ///< Whether every pair of ranks uses the same transport.
  std::array<RouteCapacity, kRouteCount> routes{};

  [[nodiscard]] bool allowsDirect() const { return uniform && routes[indexOf(Route::mesh)].channels > 0; }
  /// PCIe may split a 128-byte store, so that its flag arrives before its data.
  [[nodiscard]] bool allows(Protocol protocol) const { return protocol != Protocol::ll128 || fabric != Fabric::pcie; }
};

}  // namespace braid
