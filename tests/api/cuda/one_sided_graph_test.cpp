// One-sided calls in CUDA graphs and on several streams.
#include "api/cuda/helpers.hpp"
#include "support/faults.hpp"
#include "support/hosts.hpp"
#include "support/window.hpp"

namespace braid::test {
namespace {

using OneSidedGraphGpu = OnGpu;

TEST_F(OneSidedGraphGpu, ReplaysMixWithOtherCallsAndOutliveTheWindowsHandle) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    const int peer = 1 - rank.rank;
    const TestWindow window(rank, comm, 300'000);
    const Array<uint8_t> source(rank, window.size(), 0);
    const auto exchange = [&] {
      EXPECT_OK(putBytes(rank, comm, source.data(), source.size(), peer, window, 0));
      EXPECT_OK(awaitSignals(rank, comm, peer));
    };
    const auto replay = capture(rank.stream, exchange);
    for (int round = 0; round < 6; ++round) {
      if (round == 4) {
        EXPECT_OK(ncclCommWindowDeregister(comm, window.handle));
      }
      source.set(std::vector<uint8_t>(source.size(), 2 * round + rank.rank));
      if (round == 2) {
        exchange();
      } else {
        ASSERT_CUDA(cudaGraphLaunch(replay.get(), rank.stream));
      }
      EXPECT_TRUE(window.bytes() == std::vector<uint8_t>(window.size(), 2 * round + peer)) << round;
      rank.barrier();
    }
  });
}

TEST_F(OneSidedGraphGpu, ReplaysCrossHosts) {
  runJob({Device::gpu, 2}, [](Rank& rank) {
    runWith(rank, onHost(rank, "ab"), [&](ncclComm_t comm) {
      const int peer = 1 - rank.rank;
      const TestWindow window(rank, comm, 5'000'000);
      const Array<uint8_t> source(rank, window.size(), 0);
      const auto replay = capture(rank.stream, [&] {
        EXPECT_OK(putBytes(rank, comm, source.data(), source.size(), peer, window, 0));
        EXPECT_OK(awaitSignals(rank, comm, peer));
      });
      for (int round = 0; round < 3; ++round) {
        source.set(std::vector<uint8_t>(source.size(), 2 * round + rank.rank));
        ASSERT_CUDA(cudaGraphLaunch(replay.get(), rank.stream));
        EXPECT_TRUE(window.bytes() == std::vector<uint8_t>(window.size(), 2 * round + peer)) << round;
        rank.barrier();
      }
    });
  });
}

TEST_F(OneSidedGraphGpu, AGroupThatIsRefusedAfterItsSignalFailsTheCommunicator) {
  runJob({Device::gpu, 2}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    ncclComm_t other = rank.connect();
    const TestWindow window(rank, comm, 8);
    const Array<int> values(rank, 2, 0);
    const auto captured = makeStream();
    rank.barrier();
    if (rank.rank == 0) {
      capture(captured.get(), [&] {
        ncclGroupStart();
        EXPECT_OK(ncclSignal(1, 0, 0, 0, comm, rank.stream));
        EXPECT_OK(ncclSend(values.at(0), 1, ncclInt, 1, other, rank.stream));
        EXPECT_OK(ncclRecv(values.at(1), 1, ncclInt, 1, other, captured.get()));
        EXPECT_ERROR(ncclGroupEnd(), ncclInvalidUsage, "must all be captured");
      });
    }
    EXPECT_TRUE(becomesTrue([&] { return stateOf(comm) == (rank.rank == 0 ? ncclInvalidUsage : ncclRemoteError); }));
    rank.barrier();
    for (ncclComm_t each : {comm, other}) EXPECT_OK(ncclCommAbort(each));
  });
}

TEST_F(OneSidedGraphGpu, AGroupWaitsForAllItsStreamsAndHoldsThemAll) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    const int peer = 1 - rank.rank;
    const TestWindow window(rank, comm, 64);
    const Array<uint8_t> source(rank, 64, 0);
    const Array<uint8_t> copy(rank, 64, 0);
    const auto other = makeStream();
    rank.barrier();
    // The put's data is late on rank 0, and so is what rank 1 waits for.
    if (rank.rank == 0) {
      ASSERT_CUDA(cudaLaunchHostFunc(other.get(), [](void*) { usleep(100'000); }, nullptr));
    }
    ASSERT_CUDA(cudaMemsetAsync(source.data(), 3, 64, other.get()));
    ncclWaitSignalDesc_t wait{1, peer, 0, 0};
    ncclGroupStart();
    EXPECT_OK(putBytes(rank, comm, source.data(), 64, peer, window, 0));
    EXPECT_OK(ncclWaitSignal(1, &wait, comm, other.get()));
    ASSERT_OK(ncclGroupEnd());
    ASSERT_CUDA(cudaMemcpyAsync(copy.data(), window.data(), 64, cudaMemcpyDefault, rank.stream));
    EXPECT_THAT(copy.values(), testing::Each(3));
    rank.barrier();
  });
}

}  // namespace
}  // namespace braid::test
