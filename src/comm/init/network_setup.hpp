// Prepares a rank's connections to other hosts, and builds its proxy. The ranks exchange addresses here, but no
// connection is made before its link is first used.
#pragma once

#include "comm/init/plugin_setup.hpp"
#include "comm/init/ucx_setup.hpp"
#include "transport/network/network_proxy.hpp"

namespace braid {

class NetworkSetup {
 public:
  /// Opens this rank's TCP listeners and its plugin or UCX, and all-gathers what each rank has. All ranks must call it.
  NetworkSetup(const TransportSetup& setup, const Routing& routing);

  /// The slowest kind of network that any pair of ranks uses.
  [[nodiscard]] Network network() const { return network_; }
  /// Whether all ranks keep the payload of their network links in GPU memory.
  [[nodiscard]] bool hasGpuDirect() const;
  /// `remote` says, by rank, which peers are reached over the network. Returns null if there are none.
  std::shared_ptr<Proxy> makeProxy(const Connections& connections, const std::vector<bool>& remote);

 private:
  static constexpr int kMaxThreads = 4;

  struct NetworkFacts {
    std::array<AddressList, kMaxThreads> addressLists{};  ///< One for each proxy thread.
    int32_t threads = 1;
    PluginFacts plugin;
    UcxFacts ucx;
  };

  [[nodiscard]] PeerPath pathTo(int peer) const;
  [[nodiscard]] int threadsWanted() const;
  [[nodiscard]] std::shared_ptr<std::byte> allocate(size_t bytes, SlotMemory kind) const;
  void placeSlots(ProxyParts& parts) const;
  void logPaths(const ProxyParts& parts) const;

  const TransportSetup& setup_;
  topology::Cores cores_;
  std::vector<std::unique_ptr<Dialer>> dialers_;
  PluginSetup plugin_;
  UcxSetup ucx_;
  std::vector<NetworkFacts> facts_;
  Network network_ = Network::tcp;
};

}  // namespace braid
