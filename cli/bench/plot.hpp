// Draws the benchmark's results, for --plot.
#pragma once

#include "bench/report.hpp"

namespace braid::bench {

/// An SVG picture of time against size, with a panel for each series and a line for each library.
std::string plot(const std::string& title, const Setup& setup, std::span<const Row> rows);

}  // namespace braid::bench
