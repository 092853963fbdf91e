// Who is at the other end of each link.
#pragma once

#include <optional>
#include <vector>

#include "algorithm/step.hpp"

namespace braid {

enum class Direction : uint8_t { out, in };

/// One end of a link.
struct Terminal {
  int rank;
  int channel;
  Route route;
  int port;
};

class Wiring {
 public:
  /// One ring, in rank order.
  explicit Wiring(int ranks);
  /// Each ring lists every rank once. Channels take the rings in turn.
  explicit Wiring(std::vector<std::vector<int32_t>> rings);

  [[nodiscard]] int ranks() const { return static_cast<int>(rings_.front().size()); }
  /// The seat points into this object.
  [[nodiscard]] Seat seat(int rank, int channel) const;
  /// The far end of the link that leaves or enters `near`, if there is such a link.
  [[nodiscard]] std::optional<Terminal> farEnd(const Terminal& near, Direction direction) const;

  static int portCount(Route route, int ranks);

 private:
  struct TreeNode {
    int parent = -1;
    std::vector<int> children;
  };

  [[nodiscard]] const TreeNode& treeNode(int rank, int channel) const { return trees_[channel % 2][rank]; }

  std::vector<std::vector<int32_t>> rings_;
  std::vector<std::vector<int32_t>> ringIndices_;
  std::vector<std::vector<TreeNode>> trees_;
};

}  // namespace braid
