// Faults in graph replays, which the host never sees as calls.
#include <cuda_runtime_api.h>

#include "support/faults.hpp"

namespace braid::test {
namespace {

class ReplayFailureGpu : public testing::Test {
 protected:
  void SetUp() override { requireDevice(Device::gpu); }
};

/// A captured in-place sum.
class ReplayedSum {
 public:
  ReplayedSum(const Rank& rank, ncclComm_t comm, const Memory& buffer, size_t count) : stream_(rank.stream) {
    EXPECT_EQ(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), cudaSuccess);
    EXPECT_OK(sumFloats(rank, comm, buffer, count));
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(stream_, &graph), cudaSuccess);
    EXPECT_EQ(cudaGraphInstantiate(&replay_, graph), cudaSuccess);
    cudaGraphDestroy(graph);
  }
  ReplayedSum(const ReplayedSum&) = delete;
  ReplayedSum& operator=(const ReplayedSum&) = delete;
  ~ReplayedSum() { cudaGraphExecDestroy(replay_); }

  void launch(int times) const {
    for (int i = 0; i < times; ++i) EXPECT_EQ(cudaGraphLaunch(replay_, stream_), cudaSuccess);
  }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t replay_ = nullptr;
};

TEST_F(ReplayFailureGpu, ReplaysOutOfStepAreNamedDespiteThoseQueuedBehind) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    const Array<float> buffer(rank, 1 << 20, 0);
    const ReplayedSum small(rank, comm, buffer, 8);
    const ReplayedSum large(rank, comm, buffer, 1 << 20);
    small.launch(5 + rank.rank);
    large.launch(300);  // More than the log holds.
    EXPECT_ERROR(rank.outcome(ncclSuccess, comm), ncclInvalidUsage,
                 "call 6 differs: rank 0 AllReduce(count=1048576, float32, sum); rank 1 AllReduce(count=8,");
  });
}

TEST_F(ReplayFailureGpu, AStuckReplayTimesOutOrIsAbortedWhileItsGraphLives) {
  runJob({Device::gpu, 2}, [](Rank& rank) {
    const Array<float> buffer(rank, 8, 1);
    for (const bool timesOut : {true, false}) {
      rank.setEnvironment({{"BRAID_TIMEOUT", timesOut ? "0.3" : "off"}});
      ncclComm_t comm = rank.connect();
      const ReplayedSum sum(rank, comm, buffer, 8);
      rank.barrier();
      sum.launch(rank.rank == 0 ? 3 : 2);
      if (rank.rank == 0 && timesOut) {
        EXPECT_ERROR(rank.outcome(ncclSuccess, comm), ncclRemoteError, "rank 1 has not reached it");
      }
      rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
      rank.synchronize();
    }
  });
}

TEST_F(ReplayFailureGpu, AnAbruptDeathEndsAReplay) {
  runJob({Device::gpu, 2}, [](Rank& rank) {
    const Array<float> buffer(rank, 8, 1);
    ncclComm_t comm = rank.connect();
    const ReplayedSum sum(rank, comm, buffer, 8);
    sum.launch(2);
    rank.synchronize();
    rank.barrier();
    if (rank.rank == 0) Rank::die();
    sum.launch(10);
    EXPECT_ERROR(rank.outcome(ncclSuccess, comm), ncclRemoteError, "died or exited while rank 1 needed it for call 3");
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

}  // namespace
}  // namespace braid::test
