#include "bootstrap/descriptor_exchange.hpp"

namespace braid {

DescriptorExchange::DescriptorExchange(const Secret& secret, int rank)
    : secret_(secret), rank_(rank), gate_(Address::freshLocal(), sizeof rank_, secret) {}

bool DescriptorExchange::reaches(const Address& address, const Patience& patience) {
  try {
    Socket::connectTo(address, patience, "a neighbour");
    return true;
  } catch (const Error& error) {
    if (error.code() != ncclRemoteError) throw;
    return false;
  }
}

void DescriptorExchange::run(std::span<const int32_t> host, const std::vector<Address>& addresses,
                             const Descriptor& own, const std::function<void(int peer, const Descriptor&)>& take,
                             const Patience& patience) {
  const size_t place = std::ranges::find(host, rank_) - host.begin();
  // Taking one for each one given bounds the descriptors in flight, which count against the open-file limit.
  for (size_t distance = 1; distance < host.size(); ++distance) {
    const int target = host[(place + distance) % host.size()];
    const std::string name = text("rank {}", target);
    knock(addresses[target], secret_, bytesOf(rank_), patience, name).sendDescriptor(own, patience, name);

    const Gate::Guest guest = gate_.await(patience, "the other ranks' memory");
    const auto peer = guest.greetingAs<int32_t>();
    if (std::ranges::count(host, peer) == 0 || peer == rank_)
      fail(ncclInternalError, "memory came from a rank {}", peer);
    take(peer, guest.socket.receiveDescriptor(patience, text("rank {}", peer)));
  }
}

}  // namespace braid
