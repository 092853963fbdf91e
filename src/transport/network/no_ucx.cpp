// Stands in for ucx.cpp, ucx_trial.cpp and ucx_wire.cpp in a build without UCX's headers.
#include "transport/network/network_proxy.hpp"

namespace braid {
namespace {

[[noreturn]] void refuse() { fail(ncclInvalidUsage, "this build has no UCX; install its headers and build again"); }

}  // namespace

Ucx::Ucx(const Request& /*request*/) { refuse(); }
bool Ucx::proveGpuDirect(double /*patience*/) const { refuse(); }

std::unique_ptr<Wire> makeUcxWire(Wire::Owner& /*owner*/, const ProxyParts& /*parts*/) { refuse(); }

}  // namespace braid
