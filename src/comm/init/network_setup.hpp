// Prepares a rank's connections to other hosts. None is made before a link is first used.
#pragma once

#include "comm/init/routing.hpp"
#include "comm/init/transport_setup.hpp"
#include "transport/network/network_proxy.hpp"

namespace braid {

class NetworkSetup {
 public:
  /// Opens this rank's gate and UCX, and learns the others'. All ranks must call it.
  NetworkSetup(const TransportSetup& connector, const Routing& routing);

  /// The slowest that any pair of ranks uses.
  [[nodiscard]] Network network() const { return network_; }
  /// `remote` is indexed by rank. Returns null if it names nobody.
  std::shared_ptr<Proxy> makeProxy(const Connections& connections, const std::vector<bool>& remote);

 private:
  static constexpr int kMaxThreads = 4;

  struct Offer {
    std::array<AddressList, kMaxThreads> addressLists{};  ///< One for each thread.
    int32_t threads = 1;
    bool hasUcx = false;
    bool hasRdma = false;
    bool hasDeviceSlots = false;
  };

  void openUcx(const Routing& routing);
  [[nodiscard]] int threadsWanted() const;
  void placeSlots(ProxyParts& parts) const;
  void logPaths(const ProxyParts& parts) const;

  const TransportSetup& connector_;
  topology::Cores cores_;
  std::vector<std::unique_ptr<Dialer>> dialers_;
  std::unique_ptr<Ucx> ucx_;
  std::vector<Offer> offers_;
  Network network_ = Network::tcp;
};

}  // namespace braid
