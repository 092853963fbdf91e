#include "executor/cuda/typed_kernels.cuh"

namespace braid::gpu {

template TypedKernels typedKernels<Float16>();
template TypedKernels typedKernels<BFloat16>();

}  // namespace braid::gpu
