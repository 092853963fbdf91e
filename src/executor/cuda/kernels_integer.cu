#include "executor/cuda/typed_kernels.cuh"

namespace braid::gpu {

template TypedKernels typedKernels<Integer<uint8_t>>();
template TypedKernels typedKernels<Integer<uint32_t>>();
template TypedKernels typedKernels<Integer<uint64_t>>();

}  // namespace braid::gpu
