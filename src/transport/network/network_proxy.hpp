// Creates the Proxy from the parts that a communicator's init has prepared.
#pragma once

#include "topology/affinity.hpp"
#include "transport/network/dialer.hpp"
#include "transport/network/network_links.hpp"
#include "transport/network/plugin/plugin_connection.hpp"
#include "transport/network/ucx.hpp"
#include "transport/network/wire.hpp"
#include "transport/proxy.hpp"

namespace braid {

/// How this rank reaches one peer.
struct PeerPath {
  enum class Kind : uint8_t { local, tcp, ucx, plugin };
  static constexpr std::array kRemoteKinds{Kind::tcp, Kind::ucx, Kind::plugin};

  Kind kind = Kind::local;
  bool hasDeviceSlots = false;   ///< Whether the peer's Simple areas for these links lie in GPU memory.
  bool usesDeviceSlots = false;  ///< Whether this rank's do.
};

struct ProxyParts {
  std::unique_ptr<NetworkLinks> links;
  std::shared_ptr<std::byte> lines;  ///< With the next two, the memory that NetworkLinks::place() was given.
  std::shared_ptr<std::byte> bulk;
  std::shared_ptr<std::byte> deviceBulk;  ///< Null unless some link has its Simple areas in GPU memory.
  std::shared_ptr<std::byte> pools;       ///< What NetworkLinks::placePools() was given, if anything.
  bool isPoolOnDevice = false;            ///< The pools serve the peers whose slots lie in the same kind of memory.
  std::vector<PeerPath> paths;            ///< By rank.
  std::unique_ptr<Dialer> dialer;
  std::unique_ptr<Ucx> ucx;            ///< Needed if any path uses UCX.
  std::optional<PluginAccess> plugin;  ///< Needed if any path uses a plugin.
  Seconds peerTimeout{};
  Secret secret{};
  int rank = 0;
  int stripes = 1;       ///< The largest number of TCP connections with one peer.
  bool crowded = false;  ///< Whether the thread shares its core with others that it may be waiting for.
  topology::Cores cores;
};

// `parts` must outlive these wires.
std::unique_ptr<Wire> makeUcxWire(Wire::Owner& owner, const ProxyParts& parts);
std::unique_ptr<Wire> makePluginWire(Wire::Owner& owner, const ProxyParts& parts);

/// A proxy with one thread.
std::shared_ptr<Proxy> makeNetworkProxy(ProxyParts parts);
/// Combines n proxies into one. Member i must have the links of the channels that are i modulo n. If n is above 1,
/// callers cannot do the proxy's work with send() and drive().
std::shared_ptr<Proxy> makeProxyPool(std::vector<std::shared_ptr<Proxy>> members);

}  // namespace braid
