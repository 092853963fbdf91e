// A Call is what the user asked for; a Task is that call with its plan, ready for an executor.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "algorithm/step.hpp"
#include "base/reduction.hpp"
#include "base/rms_norm.hpp"

namespace braid {

constexpr int kMaxChannels = 64;

enum class Protocol : uint8_t { ll, ll128, simple };
constexpr size_t kProtocolCount = 3;

constexpr std::string_view nameOf(Protocol protocol) { return std::array{"LL", "LL128", "Simple"}[indexOf(protocol)]; }

/// The GPU's kernels; kernel_choice.hpp chooses among them, and executor/cuda/kernels has a file for each.
enum class Kernel : uint8_t {
  collective,        ///< Runs any collectives.
  collectiveByStep,  ///< The same kernel, launched once for each step, where ranks are time-sliced.
  direct,            ///< A direct algorithm under LL or LL128.
  directTiny,        ///< The same under LL, for one round in which each warp has a single tile.
  directGroup,       ///< Several of a group's direct calls, side by side. It is a launch's kernel, never a task's.
  ring,
  fused,
  norm,      ///< An all-reduce with its RMSNorm; see norm_plan.hpp.
  transfer,  ///< Sends and receives.
  nvls       ///< A direct round through multicast memory; see nvls_model.hpp.
};

/// The first five are numbered as in ncclRedOp_t.
enum class Operator : uint8_t { sum, product, max, min, average, scaledSum, bitAnd, bitOr, bitXor };

/// What all ranks must agree on in a call. Fields that the collective does not take are zero.
struct Signature {
  /// The `root` of the all-reduce that Braid itself makes between asynchronous calls, so that it cannot pass for a
  /// user's.
  static constexpr int32_t kAgreement = 2;
  /// Likewise, the `root` of an all-reduce that serves as a barrier.
  static constexpr int32_t kBarrier = 4;
  /// Marks a `groupSize` that holds a CallConfig instead; see call_config.hpp.
  static constexpr uint32_t kConfigured = uint32_t{1} << 31;

  uint64_t count = 0;
  int32_t root = 0;    ///< The peer, for a send or receive; an odd hash of the calls' counts, for a fused all-reduce.
  uint32_t place = 0;  ///< The call's index among the collectives of its group.
  uint32_t groupSize = 1;  ///< How many collectives the group has on this communicator.
  Collective collective = Collective::allReduce;
  uint8_t type = 0;
  Operator op = Operator::sum;
  uint8_t name = 0;  ///< An index into kCallNames. It only describes the call, so ranks may differ in it.

  [[nodiscard]] ncclDataType_t dataType() const { return static_cast<ncclDataType_t>(type); }
  [[nodiscard]] uint64_t bytes() const { return count * kTypes[type].bytes; }

  [[nodiscard]] bool isFused() const { return collective == Collective::allReduce && root % 2 != 0; }
  [[nodiscard]] bool isConfigured() const { return (groupSize & kConfigured) != 0; }
  /// Whether an RMSNorm follows the all-reduce. `root` is then the hidden size, which is a multiple of 8.
  [[nodiscard]] bool isNormed() const {
    return collective == Collective::allReduce && root > 0 && root % kNormVectorElements == 0;
  }

  [[nodiscard]] uint64_t hash() const {
    const uint64_t kinds = (indexOf(collective) << 16) | (uint64_t{type} << 8) | indexOf(op);
    return scramble(scramble(scramble(count) ^ ((uint64_t{place} << 32) | groupSize)) ^
                    ((kinds << 32) | uint32_t(root)));
  }

  /// As in "AllReduce(count=5120, float32, sum)".
  [[nodiscard]] std::string toString() const;
};

struct Call {
  Signature signature;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  Factor factor = Factor::none;  ///< Of a scaled sum.
  bool isSwap = false;           ///< See BlockTransfer.
  bool insistsOnSelection = false;
  uint32_t selection = 0;  ///< The Selection of a configured call (call_config.hpp), or 0 if it has none.
  uint64_t factorBits = 0;
  /// Null unless Signature::isNormed(). Such a call needs Planner::schedule(), even when it is alone.
  std::shared_ptr<const RmsNorm> norm;
};

/// The `distance` that resolve.hpp takes. Either pointer may be anything if the call does not use it.
inline int64_t distanceOf(const std::byte* input, const std::byte* output) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(output) - reinterpret_cast<uintptr_t>(input));
}

struct Task {
  Shape shape;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  Reduction reduction;
  Signature signature;
  uint64_t hash = 0;  ///< Of the signature.
  Protocol protocol = Protocol::simple;
  Kernel kernel = Kernel::collective;
  uint8_t firstChannel = 0;
  /// Whether it is planned as a lone call, which has all channels to itself and on a GPU a launch of its own. A group's
  /// large calls are planned so too.
  bool isAlone = true;
  bool seeksZeroCopy = false;  ///< Whether zero copy replaces this plan if all ranks have registered their buffers.
  bool isSwap = false;         ///< See BlockTransfer.
  /// Whether all earlier collectives of its group must have ended on this rank before it starts. Ranks may differ in
  /// this, as it follows from their buffers (footprint.hpp). Without it, a task may run beside earlier ones.
  bool waitsForEarlier = false;
  /// Whether it does the work of the collective before it, and so is not numbered, but carries that call's digest.
  bool continuesCall = false;
};

/// A copy within the rank: a send to itself with its receive, or the rank's own block of a collective.
struct LocalCopy {
  const std::byte* from;
  std::byte* to;
  uint64_t bytes;
};

/// One of the user's calls in a fused all-reduce.
struct FusedCall {
  const std::byte* input;
  std::byte* output;
  uint32_t bytes;
  uint32_t offset;  ///< Where it starts within the fused one.
};

/// All-reduces that travel as one; see fusion.hpp.
struct FusedAllReduce {
  uint32_t place = 0;  ///< Signature::place of the task that carries them.
  uint32_t bytes = 0;  ///< Of the calls with their padding. In a staging buffer the dependency flag comes next.
  bool isStaged = true;
  std::vector<FusedCall> calls;
  std::vector<size_t> waitingCalls;  ///< The indices of the calls that must wait, on this rank, for those before them.
  /// If staged, the plan by which each call is replayed: on one channel, with enough rounds for the largest.
  Task replay;
};

/// A collective that runs as sends and receives, because the communicator cannot run a direct algorithm.
struct LoweredCollective {
  /// See algorithm/transfers.hpp.
  struct Exchange {
    std::vector<Task> transfers;  ///< In queues, as Schedule::transfers.
    std::vector<LocalCopy> copies;
  };

  uint32_t place = 0;  ///< Signature::place of the task that numbers it, and which has no steps.
  std::vector<Exchange> exchanges;
};

/// The RMSNorm that follows an all-reduce of a group.
struct NormOfTask {
  uint32_t place = 0;  ///< Signature::place of that all-reduce.
  RmsNorm norm;
};

/// The calls of one group on one communicator.
struct Schedule {
  /// In the order of the calls. A phase is a run of them in which none but the first waitsForEarlier. A staged,
  /// lowered or normed task is a phase by itself, on all ranks.
  std::vector<Task> collectives;
  std::vector<Task> transfers;    ///< Those with one peer and direction are adjacent, in the order of the calls.
  std::vector<LocalCopy> copies;  ///< They follow the collectives.
  std::vector<FusedAllReduce> fused;
  std::vector<LoweredCollective> lowered;
  /// To be recorded once the collective whose CallConfig has an event has started. The planner leaves it null.
  cudaEvent_t launchEvent = nullptr;
  std::vector<NormOfTask> norms;

  /// One past the last collective of the phase that holds `collectives[first]`.
  [[nodiscard]] size_t endOfPhase(size_t first) const {
    const auto rest = std::span(collectives).subspan(first + 1);
    return first + 1 + (std::ranges::find_if(rest, &Task::waitsForEarlier) - rest.begin());
  }
  /// Null unless the collective is a fused all-reduce that goes through the staging buffer.
  [[nodiscard]] const FusedAllReduce* stagedOf(const Task& task) const {
    if (!task.signature.isFused()) return nullptr;
    const auto found = std::ranges::lower_bound(fused, task.signature.place, {}, &FusedAllReduce::place);
    return found->isStaged ? &*found : nullptr;
  }
  /// Null unless an RMSNorm follows the collective.
  [[nodiscard]] const RmsNorm* normOf(const Task& task) const {
    if (!task.signature.isNormed()) return nullptr;
    return &std::ranges::lower_bound(norms, task.signature.place, {}, &NormOfTask::place)->norm;
  }
  /// Null unless the collective runs as sends and receives.
  [[nodiscard]] const LoweredCollective* loweredOf(const Task& task) const {
    if (task.shape.algorithm != Algorithm::meshPair) return nullptr;
    return &*std::ranges::lower_bound(lowered, task.signature.place, {}, &LoweredCollective::place);
  }
};

/// Calls `visit` with each queue of a schedule's transfers: the span of those with one peer and direction.
template <class Visit>
void forEachQueue(std::span<const Task> transfers, Visit visit) {
  while (!transfers.empty()) {
    const auto end = std::ranges::find_if(transfers, [&first = transfers.front().shape](const Task& task) {
      return task.shape.collective != first.collective || task.shape.root != first.root;
    });
    visit(std::span(transfers.begin(), end));
    transfers = {end, transfers.end()};
  }
}

}  // namespace braid
