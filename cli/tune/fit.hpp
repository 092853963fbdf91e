// Fits a fabric's constants to runs, through the cost model itself.
#pragma once

#include <span>

#include "plan/fabric_constants.hpp"
#include "tune/run.hpp"

namespace braid::tune {

/// What the model would choose at a point, and how many times as long as the best that took.
struct Regret {
  double ratio = 0;
  const Run* run = nullptr;
  const Point* point = nullptr;
  const Timing* chosen = nullptr;
};

struct Assessment {
  double error = 0;             ///< The weighted root mean square of log(predicted / measured).
  std::vector<Regret> regrets;  ///< One for each point, the worst first.
};

Assessment assess(std::span<const Run> runs, const FabricConstants& constants);

/// The runs must share a fabric. Constants that they say nothing about stay as in `start`.
FabricConstants fit(std::span<const Run> runs, const FabricConstants& start);

/// The value of BRAID_COST_MODEL that gives the fabric these constants.
std::string settingFor(const FabricConstants& constants, Fabric fabric);

}  // namespace braid::tune
