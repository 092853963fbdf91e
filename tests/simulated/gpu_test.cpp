// The tests of kernels prove little unless the simulated GPU hangs and faults where a real one would.
#include <thread>

#include "simulated/checked_calls.hpp"

namespace braid::test {
namespace {

using SimulatedGpu = OnSimulatedGpus;

void launchOn(const char* kernel, unsigned blocks, unsigned threads, const uint32_t* words, cudaStream_t stream) {
  ASSERT_EQ(simulated::launch(kernel, blocks, threads, std::as_bytes(std::span(&words, 1)), stream), 0);
}

/// Reads the first of the words until it has that value, and checks that it then stays.
void expectToSettleAt(const Array<uint32_t>& words, uint32_t value) {
  while (words.values()[0] < value) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_EQ(words.values()[0], value);
}

TEST_F(SimulatedGpu, BlocksWaitForAMultiprocessorAndKernelsForTheirStream) {
  runKernels("switched", {.ranks = 1, .environment = {{"SIMULATED_CUDA_MULTIPROCESSORS", "5"}}}, [](Rank& rank) {
    const Array<uint32_t> words(rank, {0, 0});
    // The kernels run on the default stream, and the copies on the rank's.
    for (const auto& [first, second, together] : {std::tuple{6U, 1U, 5U}, {2U, 2U, 2U}}) {
      words.set({0, together + 1});
      launchOn("MeetOtherBlocks", first, 64, words.at(0), nullptr);
      launchOn("MeetOtherBlocks", second, 64, words.at(0), nullptr);
      expectToSettleAt(words, together);
      EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
      ASSERT_EQ(cudaMemsetAsync(words.at(1), 0, sizeof(uint32_t), rank.stream), cudaSuccess);
      ASSERT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
      EXPECT_EQ(words.values()[0], first + second);
    }
    EXPECT_DEATH(*static_cast<volatile uint32_t*>(words.at(0)) = 0, "");
  });
}

TEST_F(SimulatedGpu, LaunchesInOppositeOrdersAreRefusedAsADeadlock) {
  const Environment environment{{"SIMULATED_CUDA_PATIENCE", "3"}, {"NCCL_MAX_CTAS", "1"}, {"NCCL_NVLS_ENABLE", "0"}};
  runKernels("switched", {.ranks = 2, .environment = environment}, [](Rank& rank) {
    const std::array comms{rank.connect(), rank.connect()};
    const Array<int> number(rank, 1, 1);
    for (const int turn : {0, 1})
      EXPECT_OK(ncclAllReduce(number.data(), number.data(), 1, ncclInt, ncclSum, comms[turn ^ rank.rank], rank.stream));
    EXPECT_EQ(cudaStreamSynchronize(rank.stream), cudaErrorLaunchTimeout);
    EXPECT_THAT(
        simulated::takeMisuses(),
        testing::ElementsAre(testing::HasSubstr(text("deadlock, of DirectTiny_LL on GPU {} with 1 more", rank.rank))));
    rank.barrier();
    Rank::die();
  });
}

TEST_F(SimulatedGpu, AFaultNamesItsKernel) {
  run("switched", 1, {{"SIMULATED_CUDA_KERNELS", "run"}}, [](Rank&) {
    // The thread that runs kernels starts with the first, and so in the death test's process.
    const auto fault = [](const char* kernel, unsigned threads, const std::byte* address) {
      dup2(STDERR_FILENO, STDOUT_FILENO);
      launchOn(kernel, 1, threads, reinterpret_cast<const uint32_t*>(address), nullptr);
      cudaDeviceSynchronize();
    };
    simulated::setDevice(1);
    const std::byte* others = gpuBuffer();
    simulated::setDevice(0);
    const std::byte* own = gpuBuffer();
    EXPECT_DEATH(fault("LoadVector", 1, own + 8), "kernel LoadVector.*misaligned");
    EXPECT_DEATH(fault("LoadVector", 1, own + kBufferBytes), "no access");
    EXPECT_DEATH(fault("LoadVector", 1, others), "no access");
    EXPECT_DEATH(fault("WaitAtTwoBarriers", 64, own), "all threads of its block wait");
    EXPECT_DEATH(fault("VoteAgainstAShuffle", 32, own), "at different instructions");
  });
}

}  // namespace
}  // namespace braid::test
