// Hands a CPU rank the collectives of a group one phase at a time (see Schedule), and makes the local copies that lie
// between phases: a lowered collective's own block, and a fused all-reduce's way into and out of the staging buffer.
// It also normalises the rows of an all-reduce with RMSNorm, once their sums are there.
#pragma once

#include <cstring>
#include <utility>

#include "executor/cpu/norm_rows.hpp"
#include "plan/fusion.hpp"

namespace braid::cpu {

class Phases {
 public:
  /// The tasks of a phase, which may all run at once. They stay valid until the next call of next().
  struct Work {
    std::span<const Task> collectives;
    std::span<const Task> transfers;  ///< One exchange of a lowered collective. Only the first comes with its task.

    [[nodiscard]] bool isEmpty() const { return collectives.empty() && transfers.empty(); }
  };

  /// Starts on a group, or with null on none.
  void reset(Schedule* schedule) {
    schedule_ = schedule;
    next_ = 0;
    staged_ = nullptr;
    normed_ = nullptr;
    exchanges_ = {};
  }

  /// Call it first, and then whenever the work that it gave has ended. The result is empty if no phase is left.
  Work next() {
    if (!exchanges_.empty()) return {{}, beginExchange()};
    if (const FusedAllReduce* fused = std::exchange(staged_, nullptr)) {
      if (isFlagRaised(*fused)) return {replay(*fused)};
      for (const FusedCall& call : fused->calls) std::memcpy(call.output, &staging_[call.offset], call.bytes);
    }
    if (const Task* task = std::exchange(normed_, nullptr))
      normaliseRows(*schedule_->normOf(*task), task->signature.dataType(), task->output, task->shape.bytes);
    if (schedule_ == nullptr || next_ == schedule_->collectives.size()) return {};
    const size_t first = std::exchange(next_, schedule_->endOfPhase(next_));
    const std::span<Task> tasks = std::span(schedule_->collectives).subspan(first, next_ - first);
    if (tasks.front().signature.isNormed()) normed_ = &tasks.front();
    staged_ = schedule_->stagedOf(tasks.front());
    if (staged_ != nullptr) stage(*staged_, tasks.front());
    const LoweredCollective* lowered = schedule_->loweredOf(tasks.front());
    if (lowered == nullptr) return {tasks};
    exchanges_ = lowered->exchanges;
    return {tasks, beginExchange()};
  }

 private:
  std::span<const Task> beginExchange() {
    const auto& [transfers, copies] = exchanges_.front();
    exchanges_ = exchanges_.subspan(1);
    for (const LocalCopy& copy : copies) std::memmove(copy.to, copy.from, copy.bytes);
    return transfers;
  }

  void stage(const FusedAllReduce& fused, Task& carrier) {
    staging_.resize(std::max<size_t>(staging_.size(), fused.bytes + kDependencyFlagBytes));
    carrier.input = carrier.output = staging_.data();
    for (const FusedCall& call : fused.calls) std::memcpy(&staging_[call.offset], call.input, call.bytes);
    const std::array<uint64_t, 2> flag{dependencyFlag(carrier.signature, !fused.waitingCalls.empty())};
    std::memcpy(&staging_[fused.bytes], flag.data(), kDependencyFlagBytes);
  }

  [[nodiscard]] bool isFlagRaised(const FusedAllReduce& fused) const {
    const uint64_t clear = dependencyFlag(fused.replay.signature, false);
    return std::memcmp(&staging_[fused.bytes], &clear, sizeof clear) != 0;
  }

  /// The tasks are all on the first channel, where they run one after another.
  std::span<const Task> replay(const FusedAllReduce& fused) {
    replayed_.assign(fused.calls.size(), fused.replay);
    for (size_t i = 0; i < replayed_.size(); ++i) {
      replayed_[i].input = fused.calls[i].input;
      replayed_[i].output = fused.calls[i].output;
      replayed_[i].shape.bytes = fused.calls[i].bytes;
    }
    return replayed_;
  }

  Schedule* schedule_ = nullptr;
  size_t next_ = 0;                                         ///< The first collective of the next phase.
  const FusedAllReduce* staged_ = nullptr;                  ///< The one that the current phase reduces, if any.
  const Task* normed_ = nullptr;                            ///< The current phase's task, if an RMSNorm follows it.
  std::span<const LoweredCollective::Exchange> exchanges_;  ///< Those that the current phase has yet to begin.
  std::vector<std::byte> staging_;
  std::vector<Task> replayed_;
};

}  // namespace braid::cpu
