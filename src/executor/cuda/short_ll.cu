#include "executor/cuda/short_kernel.cuh"

template const void* braid::gpu::shortKernel<braid::Protocol::ll>();
