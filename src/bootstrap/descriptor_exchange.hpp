// Passes one descriptor from every rank of a host to every other, over Unix sockets.
#pragma once

#include "bootstrap/listener.hpp"

namespace braid {

class DescriptorExchange {
 public:
  DescriptorExchange(const Secret& secret, int rank);

  [[nodiscard]] Address address() const { return listener_.address(); }

  [[nodiscard]] const Secret& secret() const { return secret_; }

  /// Whether this rank can reach the exchange at that address.
  [[nodiscard]] static bool reaches(const Address& address, const Deadline& deadline);

  /// Gives `own` to each other rank of `host`, and calls `take` with each of theirs. `addresses` is indexed by rank.
  /// All of them must call it, and meet in some other way between two calls.
  void run(std::span<const int32_t> host, const std::vector<Address>& addresses, const Descriptor& own,
           const std::function<void(int peer, const Descriptor&)>& take, const Deadline& deadline);

 private:
  Secret secret_;
  int32_t rank_;
  Listener listener_;
};

}  // namespace braid
