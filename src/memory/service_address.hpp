#pragma once

#include "bootstrap/listener.hpp"

namespace braid {

/// How to reach a GPU rank's PeerService.
struct ServiceAddress {
  Address address;
  Secret secret{};
};

}  // namespace braid
