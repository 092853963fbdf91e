// Prepares a rank's connections to other hosts. None is made before a link is first used.
#pragma once

#include "comm/connect.hpp"
#include "comm/routing.hpp"
#include "transport/network/relay.hpp"

namespace braid {

class NetworkSetup {
 public:
  /// Opens this rank's gate and UCX, and learns the others'. All ranks must call it.
  NetworkSetup(const Connector& connector, const Routing& routing);

  /// The slowest that any pair of ranks uses.
  [[nodiscard]] Network network() const { return network_; }
  /// `remote` is indexed by rank. Returns null if it names nobody.
  std::shared_ptr<Proxy> makeProxy(const Connections& connections, const std::vector<bool>& remote);

 private:
  struct Offer {
    Contact contact;
    bool hasUcx = false;
    bool hasRdma = false;
    bool hasDeviceSlots = false;
  };

  void openUcx(const Routing& routing);
  void logPaths() const;

  const Connector& connector_;
  RelayParts parts_;
  std::vector<Offer> offers_;
  Network network_ = Network::tcp;
};

}  // namespace braid
