// Checks and times one size of one collective on several libraries. Calls are timed in batches, which are many calls
// back to back with one synchronisation at the end. The libraries' batches are interleaved.
#pragma once

#include <optional>

#include "bench/report.hpp"
#include "bench/test_data.hpp"

namespace braid::bench {

struct Batching {
  double microseconds;  ///< A batch has as many calls as run in this time, within limits.
  bool isSameForAll;    ///< Whether all libraries use the slowest library's number of calls.
};

class Measurer {
 public:
  Measurer(const Options& options, Batching batching, Team& team, Workspace& workspace,
           std::span<Library* const> libraries);

  /// Measures the libraries whose indices are `chosen`, or all of them if it is empty, and gives their outcomes in that
  /// order. Returns nothing if the size is too small to give every rank an element.
  std::optional<Row> measure(Collective collective, bool fromGraph, uint64_t bytes, std::vector<size_t> chosen = {});

 private:
  using Action = std::function<void()>;

  struct Buffers {
    std::byte* input;
    std::byte* output;
    std::vector<Work> calls;
  };

  struct Batch {
    Action run;
    int calls;
  };

  void layOut(Buffers& buffers, Collective collective, size_t count, size_t stride) const;
  [[nodiscard]] Action callOf(size_t library);
  /// Copies as much of each input as its output has room for.
  [[nodiscard]] Action copyOfInputs();
  /// Makes a batch of calls, each of which is expected to take `microseconds`.
  [[nodiscard]] Batch batchOf(const Action& call, bool fromGraph, double microseconds);
  /// Estimates a call's time when calls run back to back, given its time `alone`. A small call's time alone is mostly
  /// the launch and the synchronisation. Batches sized by that time would be so short, and so unequal, that those fixed
  /// costs would decide the comparison.
  double timeInARow(const Action& call, bool fromGraph, double alone);
  /// Fills the buffers, runs, and returns the number of wrong elements on the rank that has the most.
  uint64_t check(size_t library, const Action& run);
  /// Runs after a barrier, and returns the slowest rank's microseconds.
  double time(const Action& run);
  /// Runs each batch several times, and returns its time for one call, by pairedMedians().
  std::vector<double> medianTimes(std::span<const Batch> batches);

  const Options& options_;
  Batching batching_;
  Team& team_;
  Workspace& workspace_;
  std::span<Library* const> libraries_;
  size_t size_;  ///< Bytes in an element.
  TestData testData_;
  std::vector<Buffers> buffers_;  ///< Indexed by library.
};

}  // namespace braid::bench
