// What the tests that call CUDA themselves share.
#pragma once

#include <cuda_runtime_api.h>

#include "support/operation.hpp"

#define ASSERT_CUDA(call) ASSERT_EQ((call), cudaSuccess)

namespace braid::test {

class OnGpu : public testing::Test {
 protected:
  void SetUp() override { requireDevice(Device::gpu); }
};

template <class Function>
Function* driverFunction(const char* name) {
  void* function = nullptr;
  EXPECT_EQ(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), cudaSuccess);
  return reinterpret_cast<Function*>(function);
}

/// Sets the flag. Under lazy loading, the launch may wait for all running kernels.
cudaError_t launchUnloadedKernel(int* flag, cudaStream_t stream);

inline std::shared_ptr<CUstream_st> makeStream() {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  return {stream, cudaStreamDestroy};
}

inline std::shared_ptr<CUgraphExec_st> capture(cudaStream_t stream, const std::function<void()>& enqueue) {
  EXPECT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  enqueue();
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  cudaGraphExec_t replay = nullptr;
  EXPECT_EQ(cudaGraphInstantiate(&replay, graph), cudaSuccess);
  cudaGraphDestroy(graph);
  return {replay, cudaGraphExecDestroy};
}

}  // namespace braid::test
