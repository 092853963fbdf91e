// Prints the benchmark's results as a table while they come, and writes JSON and a plot at the end. A series is all the
// sizes of one collective with one way of launching it.
#pragma once

#include <span>

#include "bench/options.hpp"

namespace braid::bench {

struct Outcome {
  double microseconds = 0;
  uint64_t wrong = 0;  ///< The number of wrong elements on the rank that had the most.
};

struct Row {
  Collective collective;
  bool fromGraph;
  uint64_t bytes;  ///< The size of one call's larger buffer.
  uint64_t count;
  std::vector<Outcome> outcomes;     ///< Indexed by library.
  double floorMicroseconds = 0;      ///< The time of the plain copy that --floor adds.
  double predictedMicroseconds = 0;  ///< Under --predict, Braid's for the slowest rank.
};

struct Setup {
  struct Named {
    std::string name;
    std::string version;
  };
  int ranks;
  std::string device;
  std::vector<Named> libraries;
};

/// Writes a new file, or standard output if `path` is "-". Throws if the file exists.
void writeNewFile(const std::string& path, const std::string& contents);

/// As in "all_reduce, launched one by one".
std::string seriesName(Collective collective, bool fromGraph);

class Report {
 public:
  Report(const Options& options, Setup setup);

  void beginSeries(Collective collective, bool fromGraph);
  /// On a terminal, says which size is being measured.
  void showProgress(uint64_t bytes) const;
  void add(Row row);
  void endSeries() const;
  void finish() const;

 private:
  struct Bandwidths {
    double algorithm;
    double bus;
  };

  [[nodiscard]] Bandwidths bandwidths(const Row& row, const Outcome& outcome) const;
  [[nodiscard]] std::string title() const;
  [[nodiscard]] std::string json() const;
  void print(const std::string& line) const;

  const Options& options_;
  Setup setup_;
  std::vector<Row> rows_;
  size_t seriesStart_ = 0;
  std::string series_;
};

}  // namespace braid::bench
