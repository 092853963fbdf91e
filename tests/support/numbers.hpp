// The tests' own arithmetic, worked out from the formats' definitions. It shares no code with the library.
#pragma once

#include <nccl.h>

#include <cstdint>
#include <vector>

namespace braid::test {

size_t sizeOf(ncclDataType_t type);
bool isFloat(ncclDataType_t type);
int mantissaBits(ncclDataType_t type);

double decode(ncclDataType_t type, uint64_t bits);
/// Rounds to nearest, ties to even. The 8-bit floats saturate, and every NaN becomes all ones but the sign.
uint64_t encode(ncclDataType_t type, double value);

/// One element of each rank, reduced as Braid promises for its direct algorithms: a pairwise tree in rank order, in
/// fp32 at least, rounded once.
uint64_t reduceElements(ncclDataType_t type, ncclRedOp_t op, const std::vector<uint64_t>& terms);

}  // namespace braid::test
