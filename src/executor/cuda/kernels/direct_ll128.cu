#include "executor/cuda/kernels/direct_kernel.cuh"

template const void* braid::gpu::directKernel<braid::Protocol::ll128, braid::kRunTiles>();
