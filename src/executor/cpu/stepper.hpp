// Runs single steps on one CPU rank's links, never waiting.
#pragma once

#include "executor/cpu/moves.hpp"

namespace braid::cpu {

class Stepper {
 public:
  Stepper(const Machine& machine, LinkEnds& ends, Workbench& bench);

  /// `thorough` is as for LinkEnds::check().
  Outcome attempt(const Step& step, const Context& context, bool thorough);

 private:
  void move(const Step& step, const Task& task, const Context& context);
  void copyScratch(const Step& step, const Context& context);

  LinkEnds& ends_;
  Workbench& bench_;
  size_t scratchStride_;
  std::unique_ptr<std::byte[]> scratch_;  ///< For each channel, if there are staged algorithms.
};

}  // namespace braid::cpu
