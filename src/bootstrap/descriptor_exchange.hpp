// Passes one descriptor from every rank of a host to every other, over Unix sockets.
#pragma once

#include "bootstrap/gate.hpp"

namespace braid {

class DescriptorExchange {
 public:
  DescriptorExchange(const Secret& secret, int rank);

  [[nodiscard]] Address address() const { return gate_.address(); }

  /// Gives `own` to the rank at each address, and calls `take` with each of theirs. All ranks must call it, and
  /// meet in some other way between two calls.
  void run(const std::vector<Address>& addresses, const Descriptor& own,
           const std::function<void(int peer, const Descriptor&)>& take, const Patience& patience);

 private:
  Secret secret_;
  int32_t rank_;
  Gate gate_;
};

}  // namespace braid
