#pragma once

#include "transport/network/network_proxy.hpp"
#include "transport/network/wire.hpp"

namespace braid {

/// `parts` and `hooks` must outlive the wire.
std::unique_ptr<Wire> makeUcxWire(Wire::Owner& owner, const ProxyParts& parts, const Proxy::Hooks& hooks);

}  // namespace braid
