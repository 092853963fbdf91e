// Summarises the times of several libraries, whose batches were run in turns.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

namespace braid::bench {

/// The upper of the two middle values, if their number is even.
inline double medianOf(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// One time for each series, where `series[i][t]` is the time of library i in turn t. The first series gets its median.
/// Any other gets that, times the median of its ratios to the first within a turn. A host often switches between two
/// speeds, and separate medians could then come from different ones.
inline std::vector<double> pairedMedians(std::span<const std::vector<double>> series) {
  const std::vector<double>& first = series.front();
  std::vector<double> medians;
  for (std::vector<double> ratios : series) {
    std::ranges::transform(ratios, first, ratios.begin(), std::divides());
    medians.push_back(medianOf(first) * medianOf(ratios));
  }
  return medians;
}

}  // namespace braid::bench
