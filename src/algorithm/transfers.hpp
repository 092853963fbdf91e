// Resolves a collective to sends and receives of whole blocks, where ranks have no direct links. It serves the
// collectives in which no byte is reduced or has two receivers: all-to-all, gather and scatter. Like the forms in
// resolve.hpp, it rewrites OneShot's round, which says where each block goes.
//
// As a rule each block goes straight to its receiver. An all-to-all can instead keep to the rails, as under NCCL's PXN.
// A rail is the ranks that have the same place on their hosts. A block for another host then makes two hops: inside its
// own host to the rank on its receiver's rail, and from there along the rail. So a rank talks to one peer on each other
// host, and sends it one message with the blocks of all its neighbours.
//
// That needs no buffer. Between its hops a block lies in the forwarding rank's output, just where the block that comes
// back along the rail belongs. With ranks a and b on one host, and c and d on another, this is the output of rank a:
//
//                      block 0   block 1   block 2   block 3
//   inside the host    a to a    b to a    a to c    b to c
//   along the rail     a to a    b to a    c to a    d to a      blocks 2 and 3 are swapped with rank c
#pragma once

#include <vector>

#include "algorithm/step.hpp"

namespace braid {

/// Consecutive blocks that a rank sends from `input` or receives at `output`. With both offsets, which count bytes, it
/// copies them within itself.
struct BlockTransfer {
  int peer;
  uint64_t input = kNowhere;
  uint64_t output = kNowhere;
  /// Marks a send and a receive with one peer that use the same memory. Each chunk must then be sent before the peer's
  /// chunk is written over it.
  bool isSwap = false;
  bool forwards = false;  ///< Whether it sends what an earlier exchange brought, so that `input` is in the output.
  int blocks = 1;
};

/// Transfers that may all run at once, except that those with one peer and direction keep their order. A rank ends one
/// exchange before it begins the next.
using Exchange = std::vector<BlockTransfer>;

/// `distance` is the output's address minus the input's. An all-to-all keeps to the rails if `shape.domains` is
/// above 1. That is then the count of hosts, which must each hold equally many consecutive ranks. All ranks get the
/// same number of exchanges.
std::vector<Exchange> resolveToTransfers(const Shape& shape, int64_t distance);

}  // namespace braid
