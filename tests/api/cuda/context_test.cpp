// Tests of how Braid treats the caller's CUDA context.
#include <cuda.h>

#include <thread>

#include "api/cuda/helpers.hpp"

namespace braid::test {
namespace {

using ContextGpu = OnGpu;

/// The test program must start on machines with no driver, so it does not link one.
TEST_F(ContextGpu, AThreadWithNoContextIsLeftWithNone) {
  runJob({Device::gpu, 2}, [](Rank& rank) {
    // A thread with no context gets a communicator on the first GPU.
    ASSERT_CUDA(cudaSetDevice(0));
    ASSERT_CUDA(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
    auto* const getCurrent = driverFunction<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    const auto onNewThread = [&](const char* step, const std::function<void()>& call) {
      std::thread([&] {
        call();
        CUcontext current = nullptr;
        EXPECT_EQ(getCurrent(&current), CUDA_SUCCESS);
        EXPECT_EQ(current, nullptr) << "after " << step;
      }).join();
    };
    const Operation operation(rank, {.count = 1000});
    ncclComm_t comm = nullptr;
    ncclComm_t child = nullptr;
    onNewThread("init", [&] { comm = rank.connect(); });
    onNewThread("a call", [&] { EXPECT_OK(operation.enqueue(comm, rank.stream)); });
    operation.check();
    onNewThread("a split", [&] { EXPECT_OK(ncclCommSplit(comm, 0, 0, &child, nullptr)); });
    onNewThread("an abort", [&] { EXPECT_OK(ncclCommAbort(child)); });
    onNewThread("finalize", [&] { EXPECT_OK(ncclCommFinalize(comm)); });
    onNewThread("destroy", [&] { EXPECT_OK(ncclCommDestroy(comm)); });
  });
}

void resetDevice(Rank& rank) {
  rank.barrier();
  ASSERT_CUDA(cudaDeviceReset());
  rank.stream = nullptr;
  rank.barrier();
}

TEST_F(ContextGpu, ACommunicatorOutlivesADeviceReset) {
  for (const Environment& environment :
       {Environment{}, Environment{{"NCCL_P2P_DISABLE", "1"}},
        Environment{{"NCCL_P2P_DISABLE", "1"}, {"NCCL_SHM_DISABLE", "1"}, {"NCCL_SOCKET_IFNAME", "lo"}}}) {
    runJob({Device::gpu, 2, false, environment}, [](Rank& rank) {
      ncclComm_t destroyed = rank.connect();
      ncclComm_t aborted = rank.connect();
      expectWorking(rank, destroyed);
      expectWorking(rank, aborted);
      resetDevice(rank);
      EXPECT_OK(ncclCommDestroy(destroyed));

      // The new context may have the old one's address.
      ncclComm_t comm = rank.connect();
      expectWorking(rank, comm);
      const Operation operation(rank, {.count = 1000});
      EXPECT_ERROR(operation.enqueue(aborted, rank.stream), ncclUnhandledCudaError, "by a reset of the GPU");
      rank.barrier();
      EXPECT_OK(ncclCommAbort(aborted));
      expectWorking(rank, comm);
      EXPECT_OK(ncclCommDestroy(comm));
    });
  }
}

/// Exit handlers run in the opposite order of their registration, so this one runs after CUDA's own.
TEST_F(ContextGpu, ACommunicatorCanBeDestroyedAfterCudaHasShutDown) {
  runJob({.ranks = 2, .environment = {{"BRAID_DEVICE", "gpu"}}}, [](Rank& rank) {
    static std::array<ncclComm_t, 2> comms;
    std::ignore = std::atexit([] {
      EXPECT_OK(ncclCommDestroy(comms[0]));
      EXPECT_OK(ncclCommAbort(comms[1]));
      Rank::die();
    });
    void* number = nullptr;
    ASSERT_CUDA(cudaMalloc(&number, sizeof(int)));
    for (ncclComm_t& comm : comms) {
      comm = rank.connect();
      EXPECT_OK(ncclAllReduce(number, number, 1, ncclInt, ncclSum, comm, nullptr));
    }
    ASSERT_CUDA(cudaStreamSynchronize(nullptr));
    rank.barrier();
    std::exit(1);  // The handler ends the process with the test's result.
  });
}

/// CUDA drops the graph's share of the communicator on a thread of its own, here while the process exits.
TEST_F(ContextGpu, AProcessCanExitRightAfterItsLastGraphIsDestroyed) {
  for (int pause = 0; pause <= 4; pause += 2) {
    runJob({Device::gpu, 2}, [pause](Rank& rank) {
      ncclComm_t comm = rank.connect();
      const Operation operation(rank, {.count = 8});
      auto replay = capture(rank.stream, [&] { EXPECT_OK(operation.enqueue(comm, rank.stream)); });
      ASSERT_CUDA(cudaGraphLaunch(replay.get(), rank.stream));
      operation.check();
      EXPECT_OK(ncclCommDestroy(comm));
      rank.barrier();
      replay.reset();
      std::this_thread::sleep_for(std::chrono::milliseconds(pause));
      std::exit(HasFailure() ? 1 : 0);
    });
  }
}

}  // namespace
}  // namespace braid::test
