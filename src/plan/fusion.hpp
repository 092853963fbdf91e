// Small all-reduces of one type and operator in a group travel as one call, through a staging buffer.
#pragma once

#include "plan/task.hpp"

namespace braid {

struct FusionLimits {
  uint64_t callBytes = 0;   ///< The largest call that joins a bundle.
  uint64_t groupBytes = 0;  ///< Of all of a group's bundles together.
  size_t fewestCalls = 2;
  uint32_t alignment = 16;
};

/// Replaces each bundle's calls by one, which stands where the first stood and has no buffers until stageFused().
std::vector<FusedAllReduce> fuse(std::vector<Call>& calls, const FusionLimits& limits);

size_t stagingBytes(const Schedule& schedule);
/// Points the fused tasks at `staging`, and adds the copies into and out of it.
void stageFused(Schedule& schedule, std::byte* staging);

}  // namespace braid
