// The kernels of the fused all-reduce and RMSNorm, against the same bits that CPUs must give.
#include <thread>

#include "api/cuda/helpers.hpp"
#include "simulated/machines.hpp"
#include "support/normed_sum.hpp"

namespace braid::test {
namespace {

using SimulatedRmsNorm = OnSimulatedGpus;
using testing::ElementsAre;

Environment oneSharedGpu() {
  return {{"CUDA_VISIBLE_DEVICES", "0"}, {"SIMULATED_CUDA_FAULTS", "mps"}, {"SIMULATED_CUDA_SHARES", "1"}};
}

/// Checks the call, and returns the kernels that it launched.
std::vector<std::string> kernelsOfNormedSum(const Rank& rank, ncclComm_t comm, const NormRecipe& recipe) {
  const auto before = std::ssize(kernelsLaunched());
  checkNormedSum(rank, comm, recipe);
  const std::vector<std::string> all = kernelsLaunched();
  return {all.begin() + before, all.end()};
}

TEST_F(SimulatedRmsNorm, AnyTokenCountTakesOneLaunch) {
  for (const int ranks : {4, 5}) {
    Environment environment{{"NCCL_MAX_CTAS", "2"}};
    if (ranks > 4) environment.merge(oneSharedGpu());
    runKernels("switched", {.ranks = ranks, .environment = environment}, [](Rank& rank) {
      ncclComm_t comm = rank.connect();
      for (const NormRecipe& recipe : {NormRecipe{1, 8},
                                       {2, 2040, ncclFloat16, ncclFloat8e5m2, true},
                                       {1, rank.size == 4 ? 16384U : 16360U},
                                       {4, 264, ncclBfloat16, ncclFloat8e4m3},
                                       {901, 24, ncclFloat16},
                                       {37, 2880, ncclFloat16, ncclFloat8e4m3, true}}) {
        EXPECT_THAT(kernelsOfNormedSum(rank, comm, recipe), ElementsAre("Norm_LL128")) << recipe.hidden;
        expectWorking(rank, comm);  // The other kernels must find the links and the digest as they expect them.
      }
      // No number of these rows that fits a round divides among the ranks in whole vectors.
      EXPECT_EQ(kernelsOfNormedSum(rank, comm, {7, 8216}).back(), "NormRows");
      EXPECT_OK(ncclCommDestroy(comm));
    });
  }
  EXPECT_THAT(linesWith("rows of 2040: OneShot"), testing::Not(testing::IsEmpty()));
  EXPECT_THAT(linesWith("rows of 2880: TwoShot"), testing::Not(testing::IsEmpty()));
}

TEST_F(SimulatedRmsNorm, EachAlgorithmAndProtocolAcrossTheWrapOfTheFlags) {
  // The links start before the window in which their slots are cleaned, however many slots they have.
  const Environment wrapping{{"NCCL_MAX_CTAS", "2"}, {"BRAID_FIRST_SEQUENCE", std::to_string(UINT32_MAX - 63)}};
  runKernels("switched", {.ranks = 2, .environment = wrapping}, [](Rank& rank) {
    for (const char* algorithm : {"OneShot", "TwoShot"}) {
      for (const std::string protocol : {"LL", "LL128"}) {
        rank.setEnvironment({{"NCCL_ALGO", algorithm}, {"NCCL_PROTO", protocol}});
        ncclComm_t comm = rank.connect();
        for (const size_t tokens : {1, 83})
          EXPECT_THAT(kernelsOfNormedSum(rank, comm, {tokens, 2040}), ElementsAre("Norm_" + protocol)) << algorithm;
        EXPECT_OK(ncclCommDestroy(comm));
      }
    }
  });
}

TEST_F(SimulatedRmsNorm, TheSwitchNeverSumsForIt) {
  const Environment forced{{"NCCL_ALGO", "NVLS"}, {"NCCL_MAX_CTAS", "2"}};
  runKernels("switched", {.ranks = 3, .environment = forced}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    EXPECT_THAT(kernelsOfNormedSum(rank, comm, {1, 512}), ElementsAre("Norm_LL128"));
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_F(SimulatedRmsNorm, ElsewhereItIsUnfused) {
  const auto expectUnfused = [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    for (const NormRecipe& recipe : {NormRecipe{1, 8}, {41, 1032, ncclFloat16, ncclFloat8e4m3, true}})
      EXPECT_EQ(kernelsOfNormedSum(rank, comm, recipe).back(), "NormRows");
    EXPECT_OK(ncclCommDestroy(comm));
  };
  const auto small = [](Environment more) {
    more.insert({{"NCCL_MAX_CTAS", "2"}, {"SIMULATED_CUDA_MULTIPROCESSORS", "12"}});
    return more;
  };
  runKernels("switched", {.ranks = 1, .environment = small({})}, expectUnfused);
  runKernels("switched", {.ranks = 9, .environment = small(oneSharedGpu())}, expectUnfused);
  runKernels("pcie", {.ranks = 3, .environment = small({})}, expectUnfused);
  runKernels("switched", {.ranks = 2, .environment = small({{"CUDA_VISIBLE_DEVICES", "0"}})}, expectUnfused);
  runKernels("switched", {.ranks = 3, .environment = small({})}, [&](Rank& rank) {
    rank.setEnvironment({{"NCCL_HOSTID", std::to_string(rank.rank / 2)}});
    expectUnfused(rank);
  });
}

TEST_F(SimulatedRmsNorm, AGraphOfAGroupReplays) {
  runKernels("switched", {.ranks = 3, .environment = {{"NCCL_MAX_CTAS", "2"}}}, [](Rank& rank) {
    for (const char* protocols : {"LL,LL128", "Simple"}) {
      rank.setEnvironment({{"NCCL_PROTO", protocols}});
      ncclComm_t comm = rank.connect();
      const std::array sums{NormedSum(rank, {1, 512}), NormedSum(rank, {9, 512})};
      const auto graph = capture(rank.stream, [&] {
        EXPECT_OK(ncclGroupStart());
        for (const NormedSum& sum : sums) EXPECT_OK(sum.enqueue(comm, rank.stream));
        EXPECT_OK(ncclGroupEnd());
      });
      for (int replay = 0; replay < 2; ++replay) {
        for (const NormedSum& sum : sums) sum.reset();
        ASSERT_CUDA(cudaGraphLaunch(graph.get(), rank.stream));
        for (const NormedSum& sum : sums) sum.check();
        expectWorking(rank, comm);
      }
      EXPECT_OK(ncclCommDestroy(comm));
    }
  });
}

/// The ranks take the communicators in opposite orders, so without admission they would run no blocks in common.
TEST_F(SimulatedRmsNorm, OnCrowdedGpusItTakesTwoLaunchesOfWhichTheFirstIsAdmitted) {
  const Environment small{{"SIMULATED_CUDA_MULTIPROCESSORS", "12"}, {"NCCL_MAX_CTAS", "4"}};
  runKernels("switched", {.ranks = 2, .environment = small}, [](Rank& rank) {
    constexpr int kCommunicators = 6;
    std::vector<ncclComm_t> comms;
    std::vector<NormedSum> sums;
    std::vector<std::shared_ptr<CUstream_st>> streams;
    for (int i = 0; i < kCommunicators; ++i) {
      comms.push_back(rank.connect());
      sums.emplace_back(rank, NormRecipe{i % 2 == 0 ? 4U : 12U, 2048});
      streams.push_back(makeStream());
    }
    for (int turn = 0; turn < kCommunicators; ++turn) {
      const int i = rank.rank == 0 ? turn : kCommunicators - 1 - turn;
      ASSERT_OK(sums[i].enqueue(comms[i], streams[i].get()));
    }
    ASSERT_CUDA(cudaDeviceSynchronize());
    for (const NormedSum& sum : sums) sum.check();
    for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
    EXPECT_THAT(kernelsLaunched(), testing::IsSupersetOf({"DirectAdmitted_LL128", "NormRows"}));
  });
}

TEST_F(SimulatedRmsNorm, AMismatchADepartureOrAnAbortEndsItAndSparesTheResidual) {
  runKernels("switched", {.ranks = 3, .environment = {{"NCCL_MAX_CTAS", "2"}}}, [](Rank& rank) {
    for (const auto& [protocols, tokens] : {std::pair{"LL", size_t{1}}, {"LL128", 12}, {"Simple", 12}}) {
      rank.setEnvironment({{"NCCL_PROTO", protocols}});
      const NormedSum sum(rank, rank.rank == 0 ? NormRecipe{tokens, 64} : NormRecipe{2 * tokens, 32});
      ncclComm_t comm = rank.connect();
      EXPECT_ERROR(rank.outcome(sum.enqueue(comm, rank.stream), comm), ncclInvalidUsage, "over rows of 64");
      rank.barrier();
      EXPECT_OK(ncclCommDestroy(comm));

      comm = rank.connect();
      if (rank.rank > 0) {
        EXPECT_ERROR(rank.outcome(sum.enqueue(comm, rank.stream), comm), ncclRemoteError, "rank 0");
      }
      EXPECT_OK(ncclCommDestroy(comm));

      comm = rank.connect();
      if (rank.rank == 0) {
        ASSERT_OK(sum.enqueue(comm, rank.stream));
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        EXPECT_EQ(cudaStreamQuery(rank.stream), cudaErrorNotReady);
        EXPECT_OK(ncclCommAbort(comm));
      }
      sum.checkResidualIsUntouched();
      rank.barrier();
      EXPECT_OK(rank.rank == 0 ? ncclSuccess : ncclCommAbort(comm));
    }
  });
}

}  // namespace
}  // namespace braid::test
