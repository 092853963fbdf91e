// Turns calls into tasks. A collective's plan depends only on the communicator's collectives in the group, and a
// send's only on its size, so all ranks reach the same plan without a word.
#pragma once

#include <span>

#include "plan/cost_model.hpp"
#include "plan/enabled_algorithms.hpp"
#include "plan/fusion.hpp"

namespace braid {

class Planner {
 public:
  Planner(const Machine& machine, const Settings& settings, int rank);

  [[nodiscard]] const Machine& machine() const { return machine_; }

  /// Whether the call runs as one task. The others need schedule().
  [[nodiscard]] bool isOneTask(const Signature& call) const {
    return isTransfer(call.collective) ? call.root != rank_ : !enabled_.algorithms[indexOf(call.collective)].empty();
  }

  /// Plans a lone call, by table.
  [[nodiscard]] Task plan(const Call& call) const;
  /// Plans a group's calls. Throws if its sends to this rank itself do not match its receives.
  [[nodiscard]] Schedule schedule(std::span<const Call> calls) const;

  /// The predicted time.
  [[nodiscard]] double microseconds(const Schedule& schedule) const;
  /// The table for one collective, as in "to 4 KiB OneShot/LL, then TwoShot/Simple".
  [[nodiscard]] std::string describe(Collective kind) const;

 private:
  /// Sizes share a table entry with those less than a quarter octave away.
  static constexpr size_t kBuckets = size_t{4} * 30;

  [[nodiscard]] Choice choose(Collective kind, uint64_t bytes, int channelLimit, int groupSize) const;
  [[nodiscard]] bool seeksZeroCopy(const Signature& call, const Choice& choice) const;
  [[nodiscard]] Task build(const Call& call, const Choice& choice) const;
  [[nodiscard]] uint64_t largestBoundByLatency(Collective kind) const;
  [[nodiscard]] const Choice& loneChoice(const Signature& call) const;
  [[nodiscard]] Choice chooseInGroup(const Signature& call, double groupBytes, bool mayRunAlone) const;
  /// Returns false, and changes nothing, unless the calls make one gathered bundle.
  bool planWithoutStaging(const std::vector<Call>& calls, Schedule& schedule) const;
  void planCollectives(std::vector<Call> calls, Schedule& schedule) const;
  void planTransfers(std::span<const Call> calls, Schedule& schedule) const;

  Machine machine_;
  int rank_;
  CostModel model_;
  EnabledAlgorithms enabled_;
  FusionLimits fusion_;
  uint32_t fusedChunk_ = 0;  ///< The largest; 0 if this communicator gathers nothing.
  /// The last row serves sends and receives.
  std::array<std::array<Choice, kBuckets>, kCollectiveCount + 1> table_{};
  /// The largest block for which a collective's time is mostly latency.
  std::array<uint64_t, kCollectiveCount> latencyBound_{};
};

}  // namespace braid
