// Runs single steps on one CPU rank's links, and never waits.
#pragma once

#include "executor/cpu/moves.hpp"

namespace braid::cpu {

/// Runs the step if all its links are ready. `thorough` is as for LinkEnds::check().
Outcome attemptStep(const Step& step, const Context& context, bool thorough, LinkEnds& ends, Workspace& workspace,
                    SingleCopy& singleCopy);

}  // namespace braid::cpu
