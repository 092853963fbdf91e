#include "executor/cuda/kernels/collective_kernel.cuh"

template const void* braid::gpu::collectiveKernel<braid::Protocol::ll128>();
