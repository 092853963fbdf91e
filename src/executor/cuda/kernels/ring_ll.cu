#include "executor/cuda/kernels/ring_kernel.cuh"

template const void* braid::gpu::ringKernel<braid::Protocol::ll>();
