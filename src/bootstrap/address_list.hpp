// How a listener is reached from anywhere: all its addresses, in few enough bytes to travel in a unique id.
#pragma once

#include <vector>

#include "base/settings/network.hpp"
#include "bootstrap/socket.hpp"

namespace braid {

struct IpAddress {
  int family = AF_INET;
  std::array<std::byte, 16> bytes{};

  /// Empty for other families.
  static std::optional<IpAddress> of(const sockaddr* system);
  static IpAddress any(int family) { return {family}; }
  static IpAddress loopback(int family);

  [[nodiscard]] size_t size() const { return family == AF_INET ? 4 : 16; }
  [[nodiscard]] bool isLoopback() const;
  /// Of IPv6: such an address means something only together with an interface of the rank that uses it.
  [[nodiscard]] bool isLinkLocal() const;
  [[nodiscard]] Address at(uint16_t port, uint32_t scope = 0) const;
  [[nodiscard]] std::string toString() const;
  bool operator==(const IpAddress&) const = default;
};

struct AddressList {
  /// The gate opens each connection with it. The same address may lead elsewhere from another host, even to another
  /// rank of the job, so nothing is sent to a listener that does not.
  uint64_t token = 0;
  uint64_t network = 0;  ///< The listener's networkIdentity(), or 0 for a place that the user has fixed.
  std::array<uint16_t, 2> ports{};
  uint16_t sixes = 0;  ///< A bit for each address, set for IPv6.
  uint8_t count = 0;
  uint8_t loopbackFamily : 7 = 0;  ///< In which the listener also hears loopback, if it does.
  uint8_t isLiteral : 1 = 0;       ///< Whether a fixed place was given as an address, not a name.
  std::array<std::byte, 80> packed{};

  /// As many as fit, in order, with room kept for both families.
  static AddressList advertising(const std::vector<IpAddress>& hosts);
  /// Resolves the name. Throws if that leaves no address of the family, where 0 allows both.
  static AddressList fixedAt(const HostAndPort& place, int family);

  /// A contact from the wire must pass this before any other use.
  [[nodiscard]] bool isValid() const;
  [[nodiscard]] bool isFixed() const { return network == 0; }
  /// Best first.
  [[nodiscard]] std::vector<IpAddress> hosts(int family = 0) const;
  [[nodiscard]] uint16_t portOf(int family) const { return ports[family == AF_INET ? 0 : 1]; }
  uint16_t& portOf(int family) { return ports[family == AF_INET ? 0 : 1]; }
  [[nodiscard]] std::string toString() const;
};

}  // namespace braid
