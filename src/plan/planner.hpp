// Turns calls into tasks: it chooses each call's algorithm, protocol, channels and kernel, and cuts it into rounds.
//
// At init the planner asks the cost model for the fastest choice for each collective and size, and keeps the answers
// in a table, so that a lone call costs a look-up. A group's calls are planned together, in this order:
//   1. Sends and receives are sorted into a queue for each peer and direction.
//   2. If the group's collectives are all small all-reduces, they become one task for a GPU's Fused kernel, and step 3
//      is skipped. Otherwise runs of small all-reduces are fused through a staging buffer (fusion.hpp).
//   3. The collectives share the channels out by size, and run side by side. On a GPU a large one is planned as a lone
//      call, if it would fill all channels or is predicted to be faster so. One that no algorithm can run here
//      (all-to-all, gather or scatter without direct links) is lowered to sends and receives.
//
// A collective's plan depends only on the signatures of the communicator's collectives in the group, and a send's only
// on its size and its two ranks. So all ranks reach the same plan without exchanging a word.
//
// Collectives keep the order of their calls on every link. A rank can therefore make any of them wait for those before
// it, as it must if they use the same memory, and no peer needs to know: the earliest call that has not ended can
// always go on.
//
//   configured  a call with settings of its own (call_config.hpp)
//   normed      an all-reduce that an RMSNorm follows in the same call
//   exact       an algorithm that rounds a sum to the element's type only once
//   carrier     the one all-reduce that stands for fused calls
//   replay      running fused calls again one by one, since on some rank one of them reads another's result
//   phase       consecutive calls of a group that may run side by side
#pragma once

#include <span>

#include "plan/cost_model.hpp"
#include "plan/enabled_algorithms.hpp"
#include "plan/fusion.hpp"

namespace braid {

class Planner {
 public:
  /// `isTimeSliced` says that this rank shares its GPU with other processes, without MPS, and may wait for them between
  /// launches.
  Planner(const Machine& machine, const Settings& settings, int rank, bool isTimeSliced = false);

  [[nodiscard]] const Machine& machine() const { return machine_; }

  /// Whether the call runs as one task. The others need schedule(): a send or receive whose peer (in `root`) is this
  /// rank, and a collective that runs as sends.
  [[nodiscard]] bool isOneTask(const Signature& call) const {
    return isTransfer(call.collective) ? call.root != rank_ : !enabled_.algorithms[indexOf(call.collective)].empty();
  }

  /// What a configured call may use. Throws if it insists on a selection of which nothing can run here.
  [[nodiscard]] Selection allowedFor(const Call& call) const;

  /// Plans a lone call, by table. A configured call needs schedule().
  [[nodiscard]] Task plan(const Call& call) const;
  /// Plans a group's calls. Throws if its sends to this rank itself do not match its receives.
  [[nodiscard]] Schedule schedule(std::span<const Call> calls) const;

  /// The predicted time of a group.
  [[nodiscard]] double microseconds(const Schedule& schedule) const;
  /// The predicted time of one task, and what limits it.
  [[nodiscard]] Prediction predict(const Task& task) const;
  [[nodiscard]] Prediction predict(const LoweredCollective& lowered) const;
  /// The table for one collective, as in "OneShot/LL on up to 2 channels to 4 KiB, then TwoShot/Simple on up to 32
  /// channels". With `type`, it is the table for that type's sums.
  [[nodiscard]] std::string describe(Collective kind, ncclDataType_t type = ncclFloat32) const;

  /// Whether NVLS would run any call.
  [[nodiscard]] bool usesNvls() const;

 private:
  static constexpr uint64_t kNeverNvls = UINT64_MAX;
  /// The table has a bucket for each quarter of an octave of sizes. The last one serves all larger sizes too.
  static constexpr size_t kBuckets = size_t{4} * 30;

  using Row = std::array<Choice, kBuckets>;

  /// What choose() chooses among.
  struct Options {
    std::span<const Algorithm> algorithms;
    std::span<const Protocol> protocols;
    int channels;
    Distance distance = Distance::host;
  };

  [[nodiscard]] static const Choice& lookUp(const Row& row, uint64_t bytes);
  [[nodiscard]] Options optionsFor(Collective kind) const;
  /// The fastest choice for a call in a group of `groupSize` collectives.
  [[nodiscard]] Choice choose(Collective kind, uint64_t bytes, const Options& options, int groupSize) const;
  [[nodiscard]] Row tabulate(Collective kind, const Options& options) const;
  [[nodiscard]] bool seeksZeroCopy(const Signature& call, const Choice& choice) const;
  [[nodiscard]] Task build(const Call& call, const Choice& choice) const;
  /// Plans a configured call as a lone one, and completes its signature with the choice.
  [[nodiscard]] Task planConfigured(Call& call) const;
  [[nodiscard]] Task planReplay(const FusedAllReduce& fused, const Task& carrier) const;
  /// The collective's row of the table, with each inexact choice replaced by the fastest exact one.
  [[nodiscard]] Row tabulateExact(Collective kind) const;
  [[nodiscard]] uint64_t largestBoundByLatency(Collective kind) const;
  [[nodiscard]] const Choice& loneChoice(const Signature& call) const;
  /// `before` is the task that the call would share a launch with, or null.
  [[nodiscard]] Choice chooseInGroup(const Signature& call, double groupBytes, bool mayRunAlone,
                                     const Task* before) const;
  /// Plans the calls for the Fused kernel. Returns false, and changes nothing, unless they all fit it.
  bool planForFusedKernel(std::vector<Call>& calls, Schedule& schedule) const;
  void planCollectives(std::vector<Call> calls, Schedule& schedule) const;
  void planTransfers(std::span<const Call> calls, Schedule& schedule) const;
  void sortIntoQueues(std::vector<Task>& transfers) const;

  // lowered_calls.cpp has these.
  /// Plans the sends and receives of a collective that is not isOneTask().
  [[nodiscard]] LoweredCollective lower(const Call& call) const;
  /// Whether an all-to-all of this size is forwarded inside each host to the right rail.
  [[nodiscard]] bool keepsToRails(const Signature& call) const;
  /// The time of the slowest queue, as if it ran alone.
  [[nodiscard]] Prediction predictQueues(std::span<const Task> transfers) const;
  [[nodiscard]] Prediction predictExchange(std::span<const Task> transfers) const;

  // nvls_calls.cpp has these.
  [[nodiscard]] uint64_t smallestForNvls(Collective kind) const;
  [[nodiscard]] Shape cutForNvls(Collective kind, uint64_t bytes, const NvlsModel& model) const;
  [[nodiscard]] Prediction predictNvls(const Shape& shape) const;
  /// For a call that is planned as a lone one.
  [[nodiscard]] bool choosesNvls(const Signature& call) const;
  [[nodiscard]] Task planForNvls(const Call& call, const NvlsModel& model) const;
  /// What describe() adds for calls of this kind and type.
  [[nodiscard]] std::string describeNvls(const Signature& call) const;

  Machine machine_;
  int rank_;
  bool hasStreamBarrier_;  ///< The barrier lies in shared memory, so a communicator with a network has none.
  CostModel model_;
  EnabledAlgorithms enabled_;
  NvlsModel nvls_{machine_};
  std::array<uint64_t, kCollectiveCount> nvlsFrom_{};  ///< The least Signature::bytes() that NVLS takes.
  FusionLimits fusion_;
  uint32_t fusedChunk_ = 0;  ///< The Fused kernel's largest chunk; 0 if this communicator cannot use that kernel.
  /// The last rows serve sends and receives, by Distance.
  std::array<Row, kCollectiveCount + kDistances.size()> table_{};
  /// For the calls that EnabledAlgorithms::needsExact(). Only the collectives that reduce have a row.
  std::array<Row, kCollectiveCount> exactTable_{};
  /// By Distance, for the sends and receives of lowered collectives.
  std::array<Row, kDistances.size()> loweredRows_{};
  /// The largest Signature::bytes() for which a collective's time is mostly latency.
  std::array<uint64_t, kCollectiveCount> latencyBound_{};
};

}  // namespace braid
