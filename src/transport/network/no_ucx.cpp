// Stands in for ucx.cpp and ucx_wire.cpp in a build without UCX's headers.
#include "transport/network/network_proxy.hpp"

namespace braid {
namespace {

[[noreturn]] void refuse() { fail(ncclInvalidUsage, "this build has no UCX; install its headers and build again"); }

}  // namespace

struct Ucx::Context {};

Ucx::Ucx(const Request& /*request*/) { refuse(); }
Ucx::~Ucx() = default;

std::unique_ptr<Wire> makeUcxWire(Wire::Owner& /*owner*/, const ProxyParts& /*parts*/, const Proxy::Hooks& /*hooks*/) {
  refuse();
}

}  // namespace braid
