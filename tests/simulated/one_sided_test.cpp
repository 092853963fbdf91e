// The Put and WaitSignal kernels between several GPUs. tests/api/one_sided_test.cpp has the rules that they keep.
#include "api/device_api.hpp"
#include "simulated/machines.hpp"
#include "support/window.hpp"

namespace braid::test {
namespace {

using SimulatedPuts = OnSimulatedGpus;

TEST_F(SimulatedPuts, AGroupsPutsToDifferentPeersShareOneLaunch) {
  runKernels("switched", {.ranks = 3}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    for (const size_t bytes : {4096, 70'001}) {
      const TestWindow window(rank, comm, rank.size * bytes);
      const Array<uint8_t> source(rank, bytes, rank.rank);
      const size_t before = kernelsLaunched().size();
      std::vector<uint8_t> expected;
      ncclGroupStart();
      for (int peer = 0; peer < rank.size; ++peer) {
        EXPECT_OK(putBytes(rank, comm, source.data(), bytes, peer, window, rank.rank * bytes));
        expected.insert(expected.end(), bytes, peer);
      }
      for (int peer = 0; peer < rank.size; ++peer) EXPECT_OK(awaitSignals(rank, comm, peer));
      EXPECT_OK(rank.outcome(ncclGroupEnd(), comm));
      EXPECT_TRUE(window.bytes() == expected);
      const std::vector<std::string> kernels = kernelsLaunched();
      EXPECT_THAT(std::vector(kernels.begin() + before, kernels.end()), testing::ElementsAre("Put", "WaitSignal"));
    }
    EXPECT_OK(ncclCommDestroy(comm));
    expectAllFreed();
  });
}

/// 18 ranks are more than have slots for zero copy, in which a smaller team keeps its signals.
TEST_F(SimulatedPuts, ATeamMapsItsWindowsAndTheRestGoOverTcp) {
  struct Layout {
    const char* variant;
    int ranks;
    int ranksOfHost;
    int team;
  };
  for (const Layout& layout : {Layout{"tray", 18, 2, 18}, {"switched", 18, 6, 6}, {"switched", 4, 2, 2}}) {
    const auto hostOf = [&](int rank) {
      return Environment{{"NCCL_HOSTID", std::to_string(rank / layout.ranksOfHost)},
                         {"CUDA_VISIBLE_DEVICES", std::to_string(rank % layout.ranksOfHost)}};
    };
    const Environment small{{"NCCL_MAX_CTAS", "1"}, {"NCCL_NVLS_ENABLE", "0"}};
    runKernels(layout.variant, {.ranks = layout.ranks, .environment = small, .environmentOf = hostOf}, [&](Rank& rank) {
      ncclComm_t comm = rank.connect();
      const device_abi::Team team = device_abi::ncclTeamLsa(comm);
      EXPECT_EQ(std::pair(team.ranks, team.rank), std::pair(layout.team, rank.rank % layout.team));
      const TestWindow window(rank, comm, rank.size);
      const Array<uint8_t> source(rank, 1, rank.rank);
      ASSERT_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
      ASSERT_OK(ncclCommResume(comm));
      std::vector<uint8_t> expected;
      ncclGroupStart();
      for (int peer = 0; peer < rank.size; ++peer) {
        void* mapped = nullptr;
        EXPECT_OK(device_abi::ncclGetPeerDevicePointer(window.handle, 0, peer, &mapped));
        EXPECT_EQ(mapped != nullptr, peer / layout.team == rank.rank / layout.team);
        EXPECT_OK(putBytes(rank, comm, source.data(), 1, peer, window, rank.rank));
        expected.push_back(peer);
      }
      for (int peer = 0; peer < rank.size; ++peer) EXPECT_OK(awaitSignals(rank, comm, peer));
      EXPECT_OK(rank.outcome(ncclGroupEnd(), comm));
      EXPECT_EQ(window.bytes(), expected);
      EXPECT_EQ(std::ranges::count(kernelsLaunched(), "WaitRemote") > 0, layout.team < layout.ranks);
      rank.barrier();
      EXPECT_OK(ncclCommDestroy(comm));
    });
  }
}

TEST_F(SimulatedPuts, AWindowStaysMappedForAPutThatHasYetToRun) {
  runKernels("switched", {.ranks = 2}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    const TestWindow window(rank, comm, 64);
    const Array<uint8_t> source(rank, window.size(), 5);
    void* mapped = nullptr;
    EXPECT_OK(device_abi::ncclGetPeerDevicePointer(window.handle, 0, 1, &mapped));
    if (rank.rank == 0) {
      EXPECT_OK(awaitSignals(rank, comm, 1));
      EXPECT_OK(putBytes(rank, comm, source.data(), source.size(), 1, window, 0));
    }
    EXPECT_OK(ncclCommWindowDeregister(comm, window.handle));
    rank.barrier();
    if (rank.rank == 1) {
      usleep(100'000);  // Time for rank 0 to unmap the window too early.
      EXPECT_OK(ncclSignal(0, 0, 0, 0, comm, rank.stream));
      EXPECT_OK(rank.outcome(awaitSignals(rank, comm, 0), comm));
      EXPECT_THAT(window.bytes(), testing::Each(5));
    }
    for (int tries = 0; tries < 10'000 && simulated::canAccess(rank.rank, mapped); ++tries) usleep(1000);
    EXPECT_FALSE(simulated::canAccess(rank.rank, mapped));
    rank.barrier();
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

}  // namespace
}  // namespace braid::test
