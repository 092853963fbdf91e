#include "executor/cuda/typed_kernels.cuh"

namespace braid::gpu {

template TypedKernels typedKernels<Float32>();
template TypedKernels typedKernels<Float64>();

}  // namespace braid::gpu
