// A kernel that CUDA has no reason to load before its one launch.
#include <cuda_runtime.h>

namespace braid::test {
namespace {

__global__ void neverUsedBefore(int* flag) { *flag = 1; }

}  // namespace

cudaError_t launchUnloadedKernel(int* flag, cudaStream_t stream) {
  neverUsedBefore<<<1, 1, 0, stream>>>(flag);
  return cudaGetLastError();
}

}  // namespace braid::test
