// What a call's configuration, and the kind of graph that captures it, do to its launches.
#include "api/cuda/helpers.hpp"
#include "simulated/machines.hpp"

namespace braid::test {
namespace {

using SimulatedLaunches = OnSimulatedGpus;

TEST_F(SimulatedLaunches, AConfigSetsTheBlocksTheKernelAndTheEvent) {
  runKernels("switched", {.ranks = 2, .environment = {{"NCCL_MAX_CTAS", "4"}}}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    const Array<int> data(rank, 3000, 1);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.minCTAs = config.maxCTAs = 3;
    config.algSelection = "ring_simple";
    ASSERT_CUDA(cudaEventCreateWithFlags(&config.launchCompletionEvent, cudaEventDisableTiming));
    EXPECT_OK(ncclGroupStart());
    for (const ncclCollConfig_t* each : std::array<const ncclCollConfig_t*, 3>{nullptr, &config, nullptr})
      EXPECT_OK(ncclAllReduceConfig(data.data(), data.data(), 3000, ncclInt, ncclSum, comm, rank.stream, each));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_THAT(data.values(), testing::Each(8));
    const simulated::Record record = simulated::record();
    ASSERT_THAT(record.launches, testing::SizeIs(3));
    EXPECT_EQ(record.launches[1].kernel, "Ring_Simple");
    EXPECT_EQ(record.launches[1].blocks, 3);
    EXPECT_THAT(record.launchEvents, testing::ElementsAre(config.launchCompletionEvent));
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_F(SimulatedLaunches, AConfigCanBoundNvlsAndRuleItOut) {
  runKernels("switched", {.ranks = 2, .environment = {{"NCCL_MAX_CTAS", "4"}, {"NCCL_ALGO", "NVLS"}}}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    const Array<float> data(rank, 100'000, 1);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.maxCTAs = 3;
    for (const std::string selection : {"", "nvls", "^nvls"}) {
      config.algSelection = selection.c_str();
      EXPECT_OK(ncclAllReduceConfig(data.data(), data.data(), 100'000, ncclFloat, ncclSum, comm, rank.stream, &config));
      const simulated::Launch last = simulated::record().launches.back();
      EXPECT_EQ(last.kernel == "Nvls", selection != "^nvls");
      EXPECT_LE(last.blocks, 3);
    }
    EXPECT_THAT(data.values(), testing::Each(8));
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

/// Processes that share a GPU without MPS, and two hosts, are where a capture has other nodes than kernels and events.
TEST_F(SimulatedLaunches, AConditionalNodesBodyHoldsOnlyKernels) {
  for (const bool areTwoHosts : {false, true}) {
    // Rank 0 captures a body, rank 1 is told that it does, and rank 2 captures an ordinary graph.
    const auto environmentOf = [&](int rank) {
      return Environment{{"BRAID_KERNEL_ONLY_GRAPHS", rank == 1 ? "1" : "0"},
                         {"NCCL_HOSTID", areTwoHosts && rank > 0 ? "b" : "a"}};
    };
    const Environment oneGpu{{"NCCL_MAX_CTAS", "2"}, {"CUDA_VISIBLE_DEVICES", "0"}};
    runKernels("switched", {.ranks = 3, .environment = oneGpu, .environmentOf = environmentOf}, [&](Rank& rank) {
      ncclComm_t comm = rank.connect();
      const Operation sum(rank, {.count = 100});
      const Operation shift(rank, {.kind = Kind::shift, .count = 100, .root = 1});
      ASSERT_CUDA(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeGlobal));
      if (rank.rank == 0) simulated::captureAsBody(rank.stream);
      for (const Operation* operation : {&sum, &shift}) EXPECT_OK(operation->enqueue(comm, rank.stream));
      cudaGraph_t graph = nullptr;
      ASSERT_CUDA(cudaStreamEndCapture(rank.stream, &graph));
      cudaGraphExec_t replay = nullptr;
      ASSERT_CUDA(cudaGraphInstantiate(&replay, graph));
      for (size_t round = 1; round <= 2; ++round) {
        std::this_thread::sleep_for(std::chrono::milliseconds(30));  // A proxy that may sleep then does.
        for (const Operation* operation : {&sum, &shift}) operation->reset();
        ASSERT_CUDA(cudaGraphLaunch(replay, rank.stream));
        for (const Operation* operation : {&sum, &shift}) operation->check();
        EXPECT_EQ(round * simulated::nodeCount(graph) == simulated::record().launches.size(), rank.rank < 2);
      }
      EXPECT_OK(ncclCommDestroy(comm));
    });
  }
}

}  // namespace
}  // namespace braid::test
