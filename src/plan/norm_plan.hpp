// The plan of a fused all-reduce and RMSNorm. It is an exact all-reduce into the output, after which each rank
// normalises all rows for itself. Where it is faster, a GPU does both in one launch, of the Norm kernel. Each of its
// rounds is whole rows, so that a block needs no other block's sums:
//
//   rows      | 0           | 1           | 2           | 3           |
//   OneShot   | channel 0   | channel 1   | channel 2   | ...             all ranks sum a round's one piece
//   TwoShot   | channel 0: 0 | 1 | 2      | channel 1: 0 | 1 | 2      |   a round has a piece for each of 3 ranks
//
// These are ordinary rounds, so a rank may also run them in the Direct kernel, and normalise afterwards.
#pragma once

#include "base/rms_norm.hpp"
#include "plan/machine.hpp"

namespace braid {

struct EnabledAlgorithms;

/// The most rows that a block normalises together.
constexpr int kMostNormRows = 64;
/// A block of the NormRows kernel holds the longest row.
constexpr int kNormRowsBytes = kMaxHidden / kNormVectorElements * kNormVectorBytes;

/// Takes the plan of the call's all-reduce, and gives it to the Norm kernel if that can run here.
void planNorm(Task& task, const RmsNorm& norm, const Machine& machine, const EnabledAlgorithms& enabled);
/// Throws if no algorithm can run such a call. Its task cannot even be built then.
void requireExactAlgorithm(const EnabledAlgorithms& enabled);

}  // namespace braid
