#include "algorithm/wiring.hpp"

#include <algorithm>
#include <numeric>

namespace braid {
namespace {

constexpr int kTreePorts = 3;

std::vector<int32_t> rankOrder(int ranks) {
  std::vector<int32_t> order(ranks);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

/// The parent in a tree rooted at node 0, where a node's height is its count of trailing zero bits: odd nodes are
/// leaves.
int parentOf(int node, int nodes) {
  const int lowestBit = node & -node;
  const int above = (node - lowestBit) | (lowestBit << 1);
  return above < nodes ? above : node - lowestBit;
}

}  // namespace

Wiring::Wiring(int ranks) : Wiring(std::vector<std::vector<int32_t>>{rankOrder(ranks)}) {}

Wiring::Wiring(std::vector<std::vector<int32_t>> rings) : rings_(std::move(rings)) {
  const int count = ranks();
  for (const auto& ring : rings_) {
    auto& indices = ringIndices_.emplace_back(count);
    for (int index = 0; index < count; ++index) indices[ring[index]] = index;
  }
  // The second tree is the first shifted by one rank, which turns its leaves into inner nodes.
  for (const int shift : {0, 1}) {
    auto& tree = trees_.emplace_back(count);
    for (int node = 1; node < count; ++node) {
      const int rank = (node + shift) % count;
      const int parent = (parentOf(node, count) + shift) % count;
      tree[rank].parent = parent;
      tree[parent].children.push_back(rank);
    }
  }
}

Seat Wiring::seat(int rank, int channel) const {
  const size_t ring = channel % rings_.size();
  const TreeNode& node = treeNode(rank, channel);
  return {.ring = rings_[ring].data(),
          .ringIndex = ringIndices_[ring][rank],
          .hasParent = node.parent >= 0,
          .children = static_cast<uint8_t>(node.children.size())};
}

std::optional<Terminal> Wiring::farEnd(const Terminal& near, Direction direction) const {
  Terminal far = near;
  if (portsAreRanks(near.route)) {
    std::swap(far.rank, far.port);
  } else if (near.route == Route::ring) {
    const Seat here = seat(near.rank, near.channel);
    far.rank = here.ring[(here.ringIndex + (direction == Direction::out ? 1 : ranks() - 1)) % ranks()];
  } else if (const TreeNode& node = treeNode(near.rank, near.channel); near.port == 0) {
    if (node.parent < 0) return std::nullopt;
    const auto& siblings = treeNode(node.parent, near.channel).children;
    far.rank = node.parent;
    far.port = 1 + static_cast<int>(std::ranges::find(siblings, near.rank) - siblings.begin());
  } else {
    if (near.port > std::ssize(node.children)) return std::nullopt;
    far.rank = node.children[near.port - 1];
    far.port = 0;
  }
  if (far.rank == near.rank) return std::nullopt;
  return far;
}

int Wiring::portCount(Route route, int ranks) {
  if (portsAreRanks(route)) return ranks;
  return route == Route::ring ? 1 : kTreePorts;
}

}  // namespace braid
