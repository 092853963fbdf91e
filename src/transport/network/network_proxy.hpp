// Puts a proxy together.
#pragma once

#include "topology/affinity.hpp"
#include "transport/network/dialer.hpp"
#include "transport/network/network_links.hpp"
#include "transport/network/ucx.hpp"
#include "transport/proxy.hpp"

namespace braid {

/// How this rank reaches one peer.
struct PeerPath {
  enum class Kind : uint8_t { local, tcp, ucx };

  Kind kind = Kind::local;
  bool hasDeviceSlots = false;  ///< The peer's Simple areas lie in GPU memory.
};

struct ProxyParts {
  std::unique_ptr<NetworkLinks> links;
  std::shared_ptr<std::byte> lines;
  std::shared_ptr<std::byte> bulk;
  SlotMemory bulkKind = SlotMemory::host;
  std::vector<PeerPath> paths;  ///< By rank.
  std::unique_ptr<Dialer> dialer;
  std::unique_ptr<Ucx> ucx;  ///< Needed if a path takes it.
  Secret secret{};
  int rank = 0;
  int stripes = 1;
  bool crowded = false;  ///< Whether the thread shares its core with others that it may be waiting for.
  topology::Cores cores;
};

std::shared_ptr<Proxy> makeNetworkProxy(ProxyParts parts);
/// Member i has the links of the channels that are i modulo their number. No caller may drive more than one member.
std::shared_ptr<Proxy> makeProxyPool(std::vector<std::shared_ptr<Proxy>> members);

}  // namespace braid
