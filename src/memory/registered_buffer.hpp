// A registered buffer as kernels see it: one row of a table in GPU memory, which GpuRegistry fills.
#pragma once

#include <array>

#include "plan/machine.hpp"
#include "plan/window_team.hpp"
#include "protocol/device_abi.hpp"

namespace braid::gpu {

struct RegisteredBuffer {
  device_abi::Window window;  ///< Its address is the handle that the user gets.
  /// By peer: what to add to an address in the buffer to get the address at which that peer has mapped the same byte.
  std::array<uint64_t, kMaxDirectGpuRanks> shifts{};
};

/// What device_abi::Window::distances points to, for each stride. It allows for parts of up to 508 GiB.
using WindowDistances = std::array<std::array<int32_t, kMaxTeamRanks>, 128>;

/// The rows of a rank's table. Row 0 is never given out: it stands for a buffer that a call does not use.
constexpr uint16_t kRegisteredBufferRows = 1024;

}  // namespace braid::gpu
