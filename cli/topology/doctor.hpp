// What costs a machine speed, and how to mend it.
#pragma once

#include "topology/search/paths.hpp"

namespace braid::cli {

struct Finding {
  std::string_view kind;
  std::vector<std::string> devices;
  std::string problem;
  std::string mend;
};

/// Empty for a healthy machine.
std::vector<Finding> examine(const topology::Graph& graph, const topology::PathRules& rules);

/// A set of as many GPUs as `current`, if there is one whose rings carry clearly more.
std::optional<Finding> findBetterGpus(const topology::Graph& graph, const topology::PathRules& rules,
                                      const std::vector<int>& current);

}  // namespace braid::cli
