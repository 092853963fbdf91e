// braid run -n 4 -- build/examples/all_reduce_cu
// Each rank takes a GPU of its own, or shares one if there are too few.
#include <cuda_runtime.h>

#include <braid.hpp>
#include <cstdio>
#include <span>

namespace {

constexpr int kCount = 1024;

__global__ void fill(int* numbers, int value) { numbers[threadIdx.x] = value; }

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(result));
}

}  // namespace

int main() try {
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  check(cudaSetDevice(braid::Launch::from_env().local_rank % gpus));
  auto comm = braid::Communicator::from_env(braid::Device::gpu);

  cudaStream_t stream = nullptr;
  int* numbers = nullptr;
  int sum = 0;
  check(cudaStreamCreate(&stream));
  check(cudaMalloc(&numbers, kCount * sizeof(int)));

  fill<<<1, kCount, 0, stream>>>(numbers, comm.rank() + 1);
  comm.all_reduce(std::span(numbers, kCount), ncclSum, stream);
  check(cudaMemcpyAsync(&sum, numbers + kCount - 1, sizeof sum, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  comm.check_health();
  std::printf("rank %d of %d: the sum is %d\n", comm.rank(), comm.size(), sum);
  check(cudaFree(numbers));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
