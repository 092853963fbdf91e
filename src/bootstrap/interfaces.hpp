// This host's network interfaces, and which of them a job uses.
#pragma once

#include "bootstrap/address_list.hpp"

namespace braid {

/// One address of an interface that is up.
struct Interface {
  std::string name;
  uint32_t scope = 0;  ///< Of a link-local address.
  IpAddress address;
};

std::vector<Interface> listInterfaces();

/// The addresses to advertise, best first. Throws, listing the candidates, if the settings leave none.
std::vector<IpAddress> chooseInterfaces(const std::vector<Interface>& all, const NetworkSettings& settings,
                                        std::string_view preferred);

bool hasLoopback(const std::vector<Interface>& all, int family);

/// Equal for processes that share a kernel.
uint64_t kernelIdentity();
/// Equal for processes that share a kernel and a network namespace, and so a loopback. It is never 0.
uint64_t networkIdentity(const std::vector<Interface>& all);

/// Mixes bytes into a hash.
uint64_t hashOf(std::span<const std::byte> bytes, uint64_t seed);

}  // namespace braid
