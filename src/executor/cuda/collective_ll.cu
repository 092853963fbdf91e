#include "executor/cuda/collective_kernel.cuh"

template const void* braid::gpu::collectiveKernel<braid::Protocol::ll>();
