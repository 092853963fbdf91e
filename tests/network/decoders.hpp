// Feeds arbitrary bytes to every decoder of data from other ranks. The fuzzer and a unit test share this code.
#pragma once

#include <span>
#include <vector>

#include "transport/network/frame_reader.hpp"
#include "transport/slot_sizes.hpp"

namespace braid::test {

/// The network links of one of three ranks that are each on a host of their own. The slots end exactly where their
/// allocations do, so that AddressSanitizer sees any overrun.
class NetworkRank {
 public:
  NetworkRank(int rank, uint64_t firstSequence)
      : links(machine(), Wiring(3), rank, {rank != 0, rank != 1, rank != 2}, true),
        lines_(links.lineBytes()),
        bulk_(links.bulkBytes()) {
    links.place(lines_.data(), bulk_.data(), firstSequence);
  }

  static constexpr uint32_t kLlBytes = 24;
  static constexpr uint32_t kSimpleBytes = 128;

  NetworkLinks links;

 private:
  static Machine machine() {
    Machine small{.fabric = Fabric::sharedGpu, .ranks = 3};
    for (const Route route : {Route::ring, Route::pair})
      small.routes[indexOf(route)] = {1, 2, {kLlBytes, 0, kSimpleBytes}};
    return small;
  }

  std::vector<std::byte> lines_;
  std::vector<std::byte> bulk_;
};

/// Each decoder may reject the input with an Error, and must do nothing worse. Returns how many accepted all of it.
int feedDecoders(std::span<const std::byte> input);

}  // namespace braid::test
