#include "executor/cuda/typed_kernels.cuh"

namespace braid::gpu {

template TypedKernels typedKernels<Float8E4M3>();
template TypedKernels typedKernels<Float8E5M2>();

}  // namespace braid::gpu
