// This host's network interfaces, and which of them a job uses.
#pragma once

#include "bootstrap/address_list.hpp"

namespace braid {

/// One address of an interface that is up.
struct Interface {
  std::string name;
  uint32_t scope = 0;  ///< The interface's index if the address is link-local, and otherwise 0.
  IpAddress address;
};

std::vector<Interface> listInterfaces();

/// The addresses that a listener should advertise, best first, starting with the `preferred` interface if it is usable.
/// Throws, listing the candidates, if the settings leave none.
std::vector<IpAddress> chooseInterfaces(const std::vector<Interface>& all, const NetworkSettings& settings,
                                        std::string_view preferred);

/// A hash that is equal for processes that share a kernel.
uint64_t kernelIdentity();
/// A hash, never 0, that is equal for processes that share a kernel and a network namespace, and so can reach each
/// other over loopback.
uint64_t networkIdentity(const std::vector<Interface>& all);

/// Mixes bytes into a hash.
uint64_t hashOf(std::span<const std::byte> bytes, uint64_t seed);

}  // namespace braid
