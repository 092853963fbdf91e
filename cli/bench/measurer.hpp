// Checks and times one size of one collective on several libraries, which take turns.
#pragma once

#include <optional>

#include "bench/pattern.hpp"
#include "bench/report.hpp"

namespace braid::bench {

struct Batching {
  double microseconds;  ///< A batch has as many calls as run in this time, within limits.
  bool isSameForAll;    ///< Whether the slowest library sets that number for all.
};

class Measurer {
 public:
  Measurer(const Options& options, Batching batching, Team& team, Workspace& workspace,
           std::span<Library* const> libraries);

  /// Empty if the size is too small to give every rank an element.
  std::optional<Row> measure(Collective collective, bool fromGraph, uint64_t bytes);
  /// The same for the libraries with these indices, in whose order the outcomes come.
  std::optional<Row> measure(Collective collective, bool fromGraph, uint64_t bytes, std::span<const size_t> chosen);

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
  /// A batch of calls that take so long each.
  [[nodiscard]] Batch batchOf(const Action& call, bool fromGraph, double microseconds);
  /// A small call's time alone is mostly the launch and the wait. Batches sized by that would be so short, and so
  /// unequal, that those costs would decide between the libraries.
  double timeInARow(const Action& call, bool fromGraph, double alone);
  uint64_t check(size_t library, const Action& run);
  double time(const Action& run);
  /// For one call of each batch.
  std::vector<double> medianTimes(std::span<const Batch> batches);

  const Options& options_;
  Batching batching_;
  Team& team_;
  Workspace& workspace_;
  std::span<Library* const> libraries_;
  size_t size_;
  Pattern pattern_;
  std::vector<Buffers> buffers_;  ///< By library.
};

}  // namespace braid::bench
