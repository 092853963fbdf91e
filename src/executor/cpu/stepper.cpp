#include "executor/cpu/stepper.hpp"

#include "algorithm/algorithms.hpp"
#include "algorithm/scratch.hpp"
#include "executor/cpu/scratch.hpp"

namespace braid::cpu {

Stepper::Stepper(const Machine& machine, LinkEnds& ends, Workbench& bench) : ends_(ends), bench_(bench) {
  const RouteCapacity& cube = machine.routes[indexOf(Route::cube)];
  scratchStride_ = std::ranges::max(cube.slotPayload);
  scratch_ = std::make_unique_for_overwrite<std::byte[]>(scratchStride_ * cube.channels);
}

Outcome Stepper::attempt(const Step& step, const Context& context, bool thorough) {
  const Outcome outcome = ends_.check(step, context, thorough);
  if (outcome != Outcome::done) return outcome;
  if (usesScratch(context.task->shape.algorithm)) {
    copyScratch(step, context);
  } else {
    move(step, *context.task, context);
  }
  return Outcome::done;
}

void Stepper::move(const Step& step, const Task& task, const Context& context) {
  Moves<AnyLinks> moves(ends_, bench_, task, context);
  moves.spread(step.spread);
  moves.combine(step.combine);
  moves.collect(step.collect);
}

void Stepper::copyScratch(const Step& step, const Context& context) {
  const Task& task = *context.task;
  std::byte* scratch = &scratch_[context.channel * scratchStride_];
  if (const Combine& combine = step.combine; combine.scratchCopy != ScratchCopy::none) {
    const bool loads = combine.scratchCopy == ScratchCopy::load;
    stage(combine.scratchCopy, task.reduction, (loads ? task.input : scratch) + combine.input,
          (loads ? scratch : task.output) + combine.output, combine.bytes);
    return;
  }
  const Task inScratch{.shape = {.rank = task.shape.rank},
                       .input = scratch,
                       .output = scratch,
                       .reduction = partialReduction(task.reduction),
                       .protocol = task.protocol};
  move(step, inScratch, context);
}

}  // namespace braid::cpu
