#include "bootstrap/descriptor_exchange.hpp"

namespace braid {

DescriptorExchange::DescriptorExchange(const Secret& secret, int rank)
    : secret_(secret), rank_(rank), gate_(Address::freshLocal(), sizeof rank_, secret) {}

void DescriptorExchange::run(const std::vector<Address>& addresses, const Descriptor& own,
                             const std::function<void(int peer, const Descriptor&)>& take, const Patience& patience) {
  const auto ranks = static_cast<int>(addresses.size());
  // Taking one for each one given bounds the descriptors in flight, which count against the open-file limit.
  for (int distance = 1; distance < ranks; ++distance) {
    const int target = (rank_ + distance) % ranks;
    const std::string name = text("rank {}", target);
    knock(addresses[target], secret_, bytesOf(rank_), patience, name).sendDescriptor(own, patience, name);

    const Gate::Guest guest = gate_.await(patience, "the other ranks' memory");
    const auto peer = guest.greetingAs<int32_t>();
    if (peer < 0 || peer >= ranks || peer == rank_) fail(ncclInternalError, "memory came from a rank {}", peer);
    take(peer, guest.socket.receiveDescriptor(patience, text("rank {}", peer)));
  }
}

}  // namespace braid
