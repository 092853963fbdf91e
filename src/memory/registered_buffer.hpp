// A registered buffer as kernels see it: one row of a table in GPU memory, which GpuRegistry fills.
#pragma once

#include <array>

#include "plan/machine.hpp"

namespace braid::gpu {

/// The fields that NCCL's device headers read through an ncclWindow_t, at the offsets at which they expect them.
struct WindowView {
  void* onHost = nullptr;
  std::byte* flatBase = nullptr;  ///< Rank r's part of the window starts r strides after this address.
  int32_t localRank = 0;
  int32_t rank = 0;
  uint32_t strideIn4GiB = 0;
  std::array<uint32_t, 25> unused{};
};

struct RegisteredBuffer {
  WindowView window;  ///< Its address is the handle that the user gets.
  /// By peer: what to add to an address in the buffer to get the address at which that peer has mapped the same byte.
  std::array<uint64_t, kMaxDirectGpuRanks> shifts{};
};

/// The rows of a rank's table. Row 0 is never given out: it stands for a buffer that a call does not use.
constexpr uint16_t kRegisteredBufferRows = 1024;

}  // namespace braid::gpu
