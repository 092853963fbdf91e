// The checks of `braid doctor`: what in a machine's hardware or settings costs speed, and how to mend it.
#pragma once

#include "topology/search/paths.hpp"

namespace braid::cli {

struct Finding {
  std::string_view kind;
  std::vector<std::string> devices;
  std::string problem;
  std::string mend;
};

/// The result is empty for a healthy machine.
std::vector<Finding> examine(const topology::Graph& graph, const topology::PathRules& rules);

/// Looks for a set of as many GPUs as `current` whose rings carry at least 5% more.
std::optional<Finding> findBetterGpus(const topology::Graph& graph, const topology::PathRules& rules,
                                      const std::vector<int>& current);

}  // namespace braid::cli
