// Stands in for executor/cuda in a build without the CUDA toolkit.
#include "base/error.hpp"
#include "executor/executor.hpp"

namespace braid {

std::string whyNoGpu() { return "this build of Braid has no CUDA support"; }

int currentGpu() { fail(ncclInvalidUsage, "{}", whyNoGpu()); }

std::unique_ptr<Device> openGpu(int /*ordinal*/) { fail(ncclInvalidUsage, "{}", whyNoGpu()); }

}  // namespace braid
