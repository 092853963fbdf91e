#include "executor/cpu/stepper.hpp"

#include "algorithm/algorithms.hpp"
#include "algorithm/scratch.hpp"

namespace braid::cpu {
namespace {

/// Moves data between the user's buffers and scratch, where narrow floats are widened to fp32. `bytes` counts the
/// user's bytes.
void convertScratch(bool loads, const Reduction& how, const std::byte* from, std::byte* to, size_t bytes) {
  if (copiesUnchanged(how)) {
    std::memcpy(to, from, bytes);
    return;
  }
  // The copy of `how` is one that the stores cannot alias.
  withElement(how.dataType(), [=, own = how]<class Element>(Element) {
    const size_t count = bytes / sizeof(typename Element::Stored);
    if (loads) {
      for (size_t i = 0; i < count; ++i) loadScratch<Element>(own, from, to, i);
    } else {
      for (size_t i = 0; i < count; ++i) storeScratch<Element>(own, from, to, i);
    }
  });
}

void copyScratch(const Combine& copy, const Task& task, std::byte* scratch) {
  const bool loads = isLoad(copy.scratchCopy);
  const std::byte* from = (loads ? task.input : scratch) + copy.input;
  std::byte* to = (loads ? scratch : task.output) + copy.output;
  if (!copiesColumn(copy.scratchCopy)) return convertScratch(loads, task.reduction, from, to, copy.bytes);
  const Column column = Column::of(task.shape, copy.bytes);
  for (int row = 0, rows = column.rowsCopied(loads); row < rows; ++row) {
    const uint64_t inBuffer = column.inBuffer(row);
    const uint64_t inScratch = column.inScratch(row);
    convertScratch(loads, task.reduction, from + (loads ? inBuffer : inScratch), to + (loads ? inScratch : inBuffer),
                   copy.bytes);
  }
}

void runMoves(const Step& step, const Task& task, const Context& context, LinkEnds& ends, Workspace& workspace,
              SingleCopy* singleCopy = nullptr) {
  Moves<> moves(ends, workspace, task, context, singleCopy);
  moves.spread(step.spread);
  moves.combine(step.combine);
  moves.collect(step.collect);
}

/// A step of Doubling or Halving either loads or stores the scratch area, or moves partial sums within it. This is out
/// of line to keep its stack frame off the path of all other steps.
[[gnu::noinline]] void runInScratch(const Step& step, const Context& context, LinkEnds& ends, Workspace& workspace) {
  const Task& task = *context.task;
  std::byte* scratch = workspace.scratch(context.channel);
  if (step.combine.scratchCopy != ScratchCopy::none) return copyScratch(step.combine, task, scratch);
  const Task inScratch{.shape = {.rank = task.shape.rank},
                       .input = scratch,
                       .output = scratch,
                       .reduction = partialReduction(task.reduction),
                       .protocol = task.protocol};
  runMoves(step, inScratch, context, ends, workspace);
}

}  // namespace

Outcome attemptStep(const Step& step, const Context& context, bool thorough, LinkEnds& ends, Workspace& workspace,
                    SingleCopy& singleCopy) {
  const Outcome outcome = ends.check(step, context, thorough);
  if (outcome != Outcome::done) return outcome;
  const Task& task = *context.task;
  if (task.isSwap && !ends.claimSwapStep(context)) return Outcome::blocked;
  SingleCopy* loans = singleCopy.covers(task) ? &singleCopy : nullptr;
  if (loans != nullptr) {
    if (const Outcome borrowed = loans->borrow(step, context, thorough); borrowed != Outcome::done) return borrowed;
  }
  usesScratch(task.shape.algorithm) ? runInScratch(step, context, ends, workspace)
                                    : runMoves(step, task, context, ends, workspace, loans);
  return Outcome::done;
}

}  // namespace braid::cpu
