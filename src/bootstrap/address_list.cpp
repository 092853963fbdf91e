#include "bootstrap/address_list.hpp"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>

#include "base/portable.hpp"

namespace braid {
namespace {

constexpr int kMaxAddresses = 16;

size_t packedBytes(int count, uint16_t ipv6Mask) { return 4 * count + 12 * std::popcount(ipv6Mask); }

}  // namespace

std::optional<IpAddress> IpAddress::of(const sockaddr* system) {
  if (system == nullptr || (system->sa_family != AF_INET && system->sa_family != AF_INET6)) return std::nullopt;
  IpAddress address{system->sa_family};
  const size_t offset = address.family == AF_INET ? offsetof(sockaddr_in, sin_addr) : offsetof(sockaddr_in6, sin6_addr);
  std::memcpy(address.bytes.data(), reinterpret_cast<const std::byte*>(system) + offset, address.size());
  return address;
}

IpAddress IpAddress::loopback(int family) {
  IpAddress address{family};
  if (family == AF_INET) address.bytes[0] = std::byte{127};
  address.bytes[address.size() - 1] = std::byte{1};
  return address;
}

bool IpAddress::isLoopback() const {
  return family == AF_INET ? bytes[0] == std::byte{127} : *this == loopback(family);
}

bool IpAddress::isLinkLocal() const {
  return family == AF_INET6 && bytes[0] == std::byte{0xfe} && (bytes[1] & std::byte{0xc0}) == std::byte{0x80};
}

Address IpAddress::at(uint16_t port, uint32_t scope) const {
  if (family == AF_INET) {
    sockaddr_in ipv4{.sin_family = AF_INET, .sin_port = htons(port)};
    std::memcpy(&ipv4.sin_addr, bytes.data(), sizeof ipv4.sin_addr);
    return Address::of(&ipv4, sizeof ipv4);
  }
  sockaddr_in6 ipv6{.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_scope_id = scope};
  std::memcpy(&ipv6.sin6_addr, bytes.data(), sizeof ipv6.sin6_addr);
  return Address::of(&ipv6, sizeof ipv6);
}

std::string IpAddress::toString() const {
  std::array<char, INET6_ADDRSTRLEN> words{};
  inet_ntop(family, bytes.data(), words.data(), words.size());
  return words.data();
}

AddressList AddressList::advertising(const std::vector<IpAddress>& hosts) {
  AddressList list;
  for (auto host = hosts.begin(); host != hosts.end() && list.count < kMaxAddresses; ++host) {
    const auto other =
        std::find_if(host, hosts.end(), [&](const IpAddress& next) { return next.family != host->family; });
    // If the other family is still to come and has no address in the list yet, room is kept for one.
    const size_t kept = other != hosts.end() && list.hosts(other->family).empty() ? other->size() : 0;
    const size_t used = packedBytes(list.count, list.ipv6Mask);
    if (used + host->size() + kept > list.packed.size() || std::find(hosts.begin(), host, *host) != host) continue;
    std::memcpy(&list.packed[used], host->bytes.data(), host->size());
    if (host->family == AF_INET6) list.ipv6Mask |= 1U << list.count;
    ++list.count;
  }
  return list;
}

AddressList AddressList::fixedAt(const HostAndPort& address, int family) {
  // An interface name after % is valid only on the host that wrote it, so it is dropped. Each client tries all its own
  // interfaces instead.
  const std::string name = address.host.substr(0, address.host.find('%'));
  addrinfo wanted{.ai_flags = AI_NUMERICHOST, .ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const bool isLiteral = getaddrinfo(name.c_str(), nullptr, &wanted, &found) == 0;
  wanted.ai_flags = 0;
  if (const int problem = isLiteral ? 0 : getaddrinfo(name.c_str(), nullptr, &wanted, &found); problem != 0) {
    fail(ncclInvalidArgument, "cannot find the address of '{}', where the bootstrap root is to listen: {}",
         address.host, gai_strerror(problem));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  std::vector<IpAddress> hosts;
  for (; found != nullptr; found = found->ai_next) {
    if (const auto host = IpAddress::of(found->ai_addr)) hosts.push_back(*host);
  }
  AddressList list = advertising(hosts);
  // Every rank builds this list for itself, so the token cannot be random.
  list.token = scramble(address.port) | 1;
  list.ports = {address.port, address.port};
  list.isLiteral = isLiteral || name == "localhost" ? 1 : 0;
  return list;
}

bool AddressList::isValid() const {
  return count >= 1 && count <= kMaxAddresses && (ipv6Mask >> count) == 0 &&
         packedBytes(count, ipv6Mask) <= packed.size() &&
         (loopbackFamily == 0 || loopbackFamily == AF_INET || loopbackFamily == AF_INET6);
}

std::vector<IpAddress> AddressList::hosts(int family) const {
  std::vector<IpAddress> found;
  if (!isValid()) return found;
  size_t offset = 0;
  for (int i = 0; i < count; ++i) {
    IpAddress host{((ipv6Mask >> i) & 1) != 0 ? AF_INET6 : AF_INET};
    std::memcpy(host.bytes.data(), &packed[offset], host.size());
    offset += host.size();
    if (family == 0 || family == host.family) found.push_back(host);
  }
  return found;
}

std::string AddressList::toString() const {
  std::vector<std::string> names;
  for (const IpAddress& host : hosts()) names.push_back(host.at(portOf(host.family)).toString());
  return join(names, ", ");
}

}  // namespace braid
