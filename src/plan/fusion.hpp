// Small all-reduces of one type and operator in a group travel as one call, through a staging buffer.
#pragma once

#include "plan/task.hpp"

namespace braid {

struct FusionLimits {
  uint64_t callBytes = 0;   ///< The largest call that is fused.
  uint64_t groupBytes = 0;  ///< The most that a group's fused calls hold together.
  size_t fewestCalls = 2;   ///< Fewer calls of one type and operator stay apart.
  uint32_t alignment = 16;
};

/// Replaces each set of calls that can be fused by one call, which stands where the first of them stood. It has no
/// buffers until stageFused().
std::vector<FusedAllReduce> fuse(std::vector<Call>& calls, const FusionLimits& limits);

size_t stagingBytes(const Schedule& schedule);
/// Points the fused tasks at `staging`, and adds the copies into and out of it.
void stageFused(Schedule& schedule, std::byte* staging);

}  // namespace braid
