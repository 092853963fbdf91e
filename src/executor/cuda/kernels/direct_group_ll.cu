#include "executor/cuda/kernels/direct_group_kernel.cuh"

template const void* braid::gpu::directGroupKernel<braid::Protocol::ll>();
