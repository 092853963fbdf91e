// What NVIDIA's management library knows of the GPUs. It is opened at run time, and may be missing.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace braid::topology {

/// Plain data, since ranks send it to each other: a container may show a rank only its own GPU.
struct GpuFacts {
  static constexpr int kMaxNvlinks = 18;
  /// The far end of a link to an NVSwitch that a virtual machine cannot see.
  static constexpr uint64_t kUnseenSwitch = 0xfffffffffffff;

  uint64_t busId = 0;
  uint64_t model = 0;  ///< As in Node. 0 if unknown, here and below.
  int32_t dev = -1;    ///< -1 if NVML does not know this GPU.
  int32_t sm = 0;
  int32_t pcieGeneration = 0;
  int32_t pcieWidth = 0;
  int32_t c2cLinks = 0;
  int32_t c2cMegabytes = 0;  ///< A second, on each link.
  int32_t gpuDirect = -1;    ///< -1 if unknown.
  int32_t nvlinks = 0;
  std::array<uint64_t, kMaxNvlinks> nvlinkTargets{};
};

/// Every GPU that the library lists; none if it cannot be loaded.
std::vector<GpuFacts> readAllGpus(const std::string& library);
/// Only the bus id is filled in if the library does not know it.
GpuFacts readGpu(const std::string& library, uint64_t busId);

}  // namespace braid::topology
