// What one run of `braid tune` has measured.
#pragma once

#include <algorithm>

#include "plan/cost_model.hpp"

namespace braid::tune {

struct Timing {
  Choice choice;
  double microseconds = 0;
  /// False if the pair had been given up. Its time is then estimated from its last measured ratio to the best.
  bool isMeasured = true;
};

/// One size of one collective.
struct Point {
  Collective collective = Collective::allReduce;
  uint64_t bytes = 0;       ///< The size of the larger buffer.
  uint64_t blockBytes = 0;  ///< The call's count times its element size, which is what the cost model takes.
  Timing automatic;
  std::vector<Timing> forced;

  [[nodiscard]] const Timing& best() const { return *std::ranges::min_element(forced, {}, &Timing::microseconds); }
  [[nodiscard]] double ratio() const { return automatic.microseconds / best().microseconds; }
};

struct Run {
  Machine machine;
  std::string device;
  std::string type;
  std::vector<Point> points;
};

}  // namespace braid::tune
