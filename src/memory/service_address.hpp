// The part of peer_service.hpp that ranks exchange at init, which a build without CUDA needs too.
#pragma once

#include "bootstrap/listener.hpp"

namespace braid {

/// How to reach a GPU rank's PeerService.
struct ServiceAddress {
  Address address;
  Secret secret{};
};

}  // namespace braid
