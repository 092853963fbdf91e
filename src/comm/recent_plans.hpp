// The plans of a communicator's recent lone calls. Programs repeat their calls, and planning is a good part of a small
// one.
#pragma once

#include "plan/planner.hpp"

namespace braid {

class RecentPlans {
 public:
  /// What `planner.plan(call)` gives. It is valid until the next call.
  const Task& plan(const Planner& planner, const Call& call) {
    const Signature& wanted = call.signature;
    if (call.factor != Factor::none) return scaled_ = planner.plan(call);
    std::optional<Task>& task = tasks_[((wanted.count + indexOf(wanted.collective)) * kSpreader) >> (64 - kIndexBits)];
    if (!task || !isSame(task->signature, wanted)) return task.emplace(planner.plan(call));
    task->input = call.input;
    task->output = call.output;
    return *task;
  }

 private:
  static constexpr int kIndexBits = 4;
  static constexpr uint64_t kSpreader = 0x9e3779b97f4a7c15;

  /// Lone calls all have the same place in their group.
  static bool isSame(const Signature& left, const Signature& right) {
    return left.count == right.count && left.root == right.root && left.collective == right.collective &&
           left.type == right.type && left.op == right.op;
  }

  std::array<std::optional<Task>, size_t{1} << kIndexBits> tasks_;
  Task scaled_;  ///< A factor is no part of a signature, so such a plan is not used again.
};

}  // namespace braid
