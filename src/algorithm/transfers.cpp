#include "algorithm/transfers.hpp"

#include <algorithm>

#include "algorithm/resolve.hpp"

namespace braid {
namespace {

/// Along the rails, an exchange has about two transfers for each rank of the hosts that it serves. This keeps their
/// count well under the 16,000 that a GPU's launch holds.
constexpr int kMostRanksInBand = 2048;

/// Lists a rank's transfers. Blocks are named by the rank that OneShot's round sends them to, or takes them from.
class Transfers {
 public:
  Transfers(const Shape& shape, int64_t distance) : shape_(shape), distance_(distance) {
    shape_.algorithm = Algorithm::oneShot;
    round_ = roundInPieces(shape_, shape.rank);
  }

  [[nodiscard]] Exchange straight() const {
    Exchange exchange;
    const Combine& own = round_.combine;
    if (own.bytes > 0) add(shape_.rank, own.input * shape_.bytes, own.output * shape_.bytes, exchange);
    for (int peer = 0; peer < shape_.ranks; ++peer) {
      if (peer != shape_.rank) add(peer, inputFor(peer), outputFor(peer), exchange);
    }
    return exchange;
  }

  /// One exchange has the first hops, and the next has the second hops with the blocks that stay in the host. A very
  /// large job divides the other hosts into bands, by how far apart they are in the circle of hosts, so that two hosts
  /// have each other in the same band. Exchange b then has the first hops for band b and the second for band b - 1.
  [[nodiscard]] std::vector<Exchange> alongRails() const {
    const int hosts = shape_.domains;
    const int places = shape_.ranks / hosts;
    const int own = shape_.rank / places;
    const int farthest = hosts / 2;
    const int bands = std::min(ceilDiv(shape_.ranks, kMostRanksInBand), farthest);

    std::vector<Exchange> exchanges(bands + 1);
    for (int host = 0; host < hosts; ++host) {
      const int apart = std::min(std::abs(host - own), hosts - std::abs(host - own));
      const int band = host == own ? bands : (apart - 1) * bands / farthest;
      const int first = host * places;
      // The neighbour at each place gets the block for that place of `host`. What it gives in return is for this rank's
      // place there, and is put where the block from that place of `host` will end up.
      for (int place = 0; place < places; ++place)
        add(own * places + place, inputFor(first + place), outputFor(first + place), exchanges[band]);
      if (host == own) continue;
      const int peer = first + shape_.rank % places;
      Exchange& next = exchanges[band + 1];
      next.push_back({.peer = peer, .input = outputFor(first), .isSwap = true, .forwards = true, .blocks = places});
      next.push_back({.peer = peer, .output = outputFor(first), .isSwap = true, .blocks = places});
    }
    return exchanges;
  }

 private:
  [[nodiscard]] uint64_t blockOf(const Pieces& pieces, int rank) const {
    return reaches(pieces.ports, rank) ? offsetFor(pieces, rank) * shape_.bytes : kNowhere;
  }
  [[nodiscard]] uint64_t inputFor(int rank) const { return blockOf(round_.spread, rank); }
  [[nodiscard]] uint64_t outputFor(int rank) const { return blockOf(round_.collect, rank); }

  /// Trades a block with `peer`, in either direction or both. A copy that would change nothing is left out.
  void add(int peer, uint64_t input, uint64_t output, Exchange& exchange) const {
    const bool isInPlace = input != kNowhere && output != kNowhere && input == output + distance_;
    if (peer == shape_.rank) {
      if (!isInPlace) exchange.push_back({peer, input, output});
      return;
    }
    if (input != kNowhere) exchange.push_back({.peer = peer, .input = input, .isSwap = isInPlace});
    if (output != kNowhere) exchange.push_back({.peer = peer, .output = output, .isSwap = isInPlace});
  }

  Shape shape_;
  int64_t distance_;
  Step round_;
};

}  // namespace

std::vector<Exchange> resolveToTransfers(const Shape& shape, int64_t distance) {
  const Transfers transfers(shape, distance);
  if (shape.collective == Collective::allToAll && shape.domains > 1) return transfers.alongRails();
  return {transfers.straight()};
}

}  // namespace braid
