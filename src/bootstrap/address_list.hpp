// The addresses that a listener advertises. A host may have many interfaces, and cannot know which of them a peer can
// reach, so it lists them all, packed into few enough bytes to fit in a unique id.
#pragma once

#include <vector>

#include "base/settings/network.hpp"
#include "bootstrap/socket.hpp"

namespace braid {

struct IpAddress {
  int family = AF_INET;
  std::array<std::byte, 16> bytes{};

  /// Returns nothing unless the address is IPv4 or IPv6.
  static std::optional<IpAddress> of(const sockaddr* system);
  static IpAddress any(int family) { return {family}; }
  static IpAddress loopback(int family);

  [[nodiscard]] size_t size() const { return family == AF_INET ? 4 : 16; }
  [[nodiscard]] bool isLoopback() const;
  /// Whether this is an IPv6 link-local address, which a client can use only together with one of its own interfaces.
  [[nodiscard]] bool isLinkLocal() const;
  /// The socket address for a port. `scope` is the index of the interface through which to reach a link-local address.
  [[nodiscard]] Address at(uint16_t port, uint32_t scope = 0) const;
  [[nodiscard]] std::string toString() const;
  bool operator==(const IpAddress&) const = default;
};

struct AddressList {
  /// A number that the listener sends first on every connection. From another host the same address may lead elsewhere,
  /// even to another rank of the job, so a client sends nothing until it has received this token.
  uint64_t token = 0;
  /// The listener's networkIdentity(), or 0 for a fixed address: one that NCCL_COMM_ID or the launcher gives.
  uint64_t network = 0;
  std::array<uint16_t, 2> ports{};  ///< For IPv4 and for IPv6.
  uint16_t ipv6Mask = 0;            ///< A bit for each address, set for IPv6.
  uint8_t count = 0;
  uint8_t loopbackFamily : 7 = 0;      ///< The family in which the listener also accepts on loopback, or 0.
  uint8_t isLiteral : 1 = 0;           ///< Whether a fixed address was given as numbers or "localhost".
  std::array<std::byte, 80> packed{};  ///< The addresses, 4 or 16 bytes each, with no gaps.

  /// Packs as many of `hosts` as fit, in order and without duplicates, keeping room for one of each family.
  static AddressList advertising(const std::vector<IpAddress>& hosts);
  /// The list for a fixed address. Throws if its name resolves to no address of `family`, where 0 allows both families.
  static AddressList fixedAt(const HostAndPort& address, int family);

  /// A list received from another process must pass this check before any other use.
  [[nodiscard]] bool isValid() const;
  [[nodiscard]] bool isFixed() const { return network == 0; }
  /// The addresses of one family, or with 0 of both, best first.
  [[nodiscard]] std::vector<IpAddress> hosts(int family = 0) const;
  [[nodiscard]] uint16_t portOf(int family) const { return ports[family == AF_INET ? 0 : 1]; }
  uint16_t& portOf(int family) { return ports[family == AF_INET ? 0 : 1]; }
  [[nodiscard]] std::string toString() const;
};

}  // namespace braid
