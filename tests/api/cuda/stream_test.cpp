// Tests of what only a GPU communicator has: streams and graphs.
#include <atomic>
#include <list>
#include <thread>

#include "api/cuda/helpers.hpp"
#include "support/faults.hpp"

namespace braid::test {
namespace {

using StreamsGpu = OnGpu;

std::list<Operation> randomOperations(const Rank& rank, uint64_t seed, int count) {
  std::mt19937_64 random(seed);
  std::list<Operation> operations;
  for (int i = 0; i < count; ++i) operations.emplace_back(rank, Recipe::random(random, rank.size, 4 << 20, false));
  return operations;
}

TEST_F(StreamsGpu, ACallsLaunchEventComesBeforeItsPeersArrive) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    const Array<int> number(rank, 1, 1);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    ASSERT_CUDA(cudaEventCreateWithFlags(&config.launchCompletionEvent, cudaEventDisableTiming));
    const auto other = makeStream();
    if (rank.rank == 1) rank.barrier();
    EXPECT_OK(ncclAllReduceConfig(number.data(), number.data(), 1, ncclInt, ncclSum, comm, rank.stream, &config));
    if (rank.rank == 0) {
      // CUDA promises only to try to record the event that early, and an H100 does.
      ASSERT_CUDA(cudaStreamWaitEvent(other.get(), config.launchCompletionEvent, 0));
      EXPECT_TRUE(becomesTrue([&] { return cudaStreamQuery(other.get()) == cudaSuccess; }));
      rank.barrier();
    }
    EXPECT_EQ(number.values()[0], 2);
  });
}

TEST_F(StreamsGpu, ACallReturnsBeforeItsPeersArrive) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    const Operation operation(rank, {.count = 1000});
    if (rank.rank == 1) rank.barrier();
    ASSERT_OK(operation.enqueue(comm, rank.stream));
    if (rank.rank == 0) {
      EXPECT_EQ(cudaStreamQuery(rank.stream), cudaErrorNotReady);
      rank.barrier();
    }
    operation.check();
  });
}

TEST_F(StreamsGpu, CallsOnDifferentStreamsStayInOrder) {
  runConnected({Device::gpu, 3}, [](Rank& rank, ncclComm_t comm) {
    const auto operations = randomOperations(rank, 1, 30);
    // The first rank's calls all wait at once, on streams that are destroyed straight away.
    if (rank.rank != 0) usleep(50'000);
    int index = 0;
    for (const Operation& operation : operations) {
      const auto stream = makeStream();
      ASSERT_OK(operation.enqueue(comm, ++index % 5 == 0 ? nullptr : stream.get()));
    }
    ASSERT_CUDA(cudaDeviceSynchronize());
    for (const Operation& operation : operations) operation.check();
  });
}

TEST_F(StreamsGpu, AGroupWaitsForAllItsStreamsAndHoldsThemAll) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    const Array<uint8_t> first(rank, 64, 0);
    const Array<uint8_t> second(rank, 64, 0);
    const auto other = makeStream();
    ASSERT_CUDA(cudaLaunchHostFunc(other.get(), [](void*) { usleep(50'000); }, nullptr));
    ASSERT_CUDA(cudaMemsetAsync(second.data(), 3, 64, other.get()));
    ncclGroupStart();
    ncclAllReduce(first.data(), first.data(), 64, ncclUint8, ncclSum, comm, rank.stream);
    ncclAllReduce(second.data(), second.data(), 64, ncclUint8, ncclSum, comm, other.get());
    ASSERT_OK(ncclGroupEnd());
    ASSERT_CUDA(cudaMemcpyAsync(first.data(), second.data(), 64, cudaMemcpyDefault, other.get()));
    ASSERT_CUDA(cudaStreamSynchronize(other.get()));
    EXPECT_THAT(first.values(), testing::Each(6));
  });
}

TEST_F(StreamsGpu, GraphsReplayAmongEagerCallsAndOutliveTheCommunicator) {
  runJob({Device::gpu, 3}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    expectWorking(rank, comm);
    const auto captured = randomOperations(rank, 2, 16);
    const auto eager = randomOperations(rank, 3, 4);
    const auto side = makeStream();
    const auto replay = capture(side.get(), [&] {
      int index = 0;
      for (const Operation& operation : captured) {
        if (++index == 9) ncclGroupStart();
        EXPECT_OK(operation.enqueue(comm, side.get()));
      }
      EXPECT_OK(ncclGroupEnd());
    });
    for (int round = 0; round < 6 && !HasFailure(); ++round) {
      for (const Operation& operation : captured) operation.reset();
      for (const Operation& operation : eager) operation.reset();
      // Nothing but Braid orders the two streams.
      ASSERT_OK(eager.front().enqueue(comm, rank.stream));
      ASSERT_CUDA(cudaGraphLaunch(replay.get(), side.get()));
      for (auto next = ++eager.begin(); next != eager.end(); ++next) ASSERT_OK(next->enqueue(comm, rank.stream));
      ASSERT_CUDA(cudaDeviceSynchronize());
      for (const Operation& operation : captured) operation.check();
      for (const Operation& operation : eager) operation.check();
    }
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_F(StreamsGpu, KernelsNumberReplayedCalls) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    const Array<float> buffer(rank, 8, 0);
    const auto call = [&](size_t count) {
      return ncclAllReduce(buffer.data(), buffer.data(), count, ncclFloat, ncclSum, comm, rank.stream);
    };
    const auto replay = capture(rank.stream, [&] { EXPECT_OK(call(8)); });
    for (int i = 0; i < 37; ++i) ASSERT_CUDA(cudaGraphLaunch(replay.get(), rank.stream));
    EXPECT_ERROR(rank.outcome(call(1 + rank.rank), comm), ncclInvalidUsage, "call 38 differs");
  });
}

TEST_F(StreamsGpu, SharingCanBeForbidden) {
  runJob({Device::gpu, 1, false, {{"NCCL_MULTI_RANK_GPU_ENABLE", "0"}}}, [](Rank&) {
    std::array<ncclComm_t, 2> comms{};
    EXPECT_ERROR(ncclCommInitAll(comms.data(), 2, std::array{0, 0}.data()), ncclInvalidUsage,
                 "Duplicate GPU detected: ranks 0,1");
  });
}

TEST_F(StreamsGpu, MoreThreadRanksThanQueuesAreRefusedUnlessGrouped) {
  runJob({Device::gpu, 1, false, {{"CUDA_DEVICE_MAX_CONNECTIONS", "2"}}}, [](Rank& rank) {
    constexpr int kRanks = 3;
    std::array<ncclComm_t, kRanks> comms{};
    ASSERT_OK(ncclCommInitAll(comms.data(), kRanks, std::array<int, kRanks>{}.data()));
    std::list<Operation> operations;
    for (int own = 0; own < kRanks; ++own) operations.emplace_back(rank, own, kRanks, Recipe{.count = 9});
    EXPECT_ERROR(operations.front().enqueue(comms[0], rank.stream), ncclInvalidUsage, "CUDA_DEVICE_MAX_CONNECTIONS=32");
    ncclGroupStart();
    size_t next = 0;
    for (const Operation& operation : operations) ASSERT_OK(operation.enqueue(comms[next++], rank.stream));
    ASSERT_OK(ncclGroupEnd());
    for (const Operation& operation : operations) operation.check();
    for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_F(StreamsGpu, AKernelThatLoadsLazilyBlocksNeitherASendNorAnAbort) {
  for (const bool aborts : {false, true}) {
    runJob({Device::gpu, 2, false, {{"CUDA_MODULE_LOADING", "LAZY"}}}, [&](Rank& rank) {
      ncclComm_t comm = rank.connect();
      const Array<int> message(rank, 1, rank.rank);
      const Array<int> flag(rank, 1, 0);
      const auto other = makeStream();
      rank.barrier();
      if (rank.rank == 0) {
        ASSERT_OK(ncclRecv(message.data(), 1, ncclInt32, 1, comm, rank.stream));
        const std::jthread aborter([&] {
          usleep(300'000);
          EXPECT_OK(aborts ? ncclCommAbort(comm) : ncclSuccess);
        });
        ASSERT_CUDA(launchUnloadedKernel(flag.at(0), other.get()));
        ASSERT_CUDA(cudaDeviceSynchronize());
        EXPECT_EQ(flag.values()[0], 1);
        EXPECT_EQ(message.values()[0], aborts ? 0 : 1);
      } else if (!aborts) {
        usleep(300'000);
        ASSERT_OK(ncclSend(message.data(), 1, ncclInt32, 0, comm, rank.stream));
      }
      rank.barrier();
      EXPECT_OK(ncclCommDestroy(rank.rank == 0 && aborts ? nullptr : comm));
    });
  }
}

TEST_F(StreamsGpu, LaunchesMayBlockAndQueuesBeFew) {
  for (const char* name : {"CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS"}) {
    runJob({Device::gpu, 2, false, {{name, "1"}}}, [](Rank& rank) {
      for (const Environment& transport : {Environment{}, Environment{{"NCCL_P2P_DISABLE", "1"}},
                                           Environment{{"NCCL_HOSTID", std::to_string(rank.rank)}}}) {
        rank.setEnvironment(transport);
        ncclComm_t comm = rank.connect();
        runRandomOperations(rank, comm, 11, 3, 1 << 20, false);
        EXPECT_OK(ncclCommDestroy(comm));
      }
    });
  }
}

TEST_F(StreamsGpu, RanksMayBeThreads) {
  runConnected({Device::gpu, 3, true}, [](Rank& rank, ncclComm_t comm) {
    for (uint64_t seed = 0; seed < 4; ++seed) {
      const auto operations = randomOperations(rank, seed, 6);
      // An allocation or a copy in one thread could wait for another's kernel, which waits for this thread's.
      rank.barrier();
      for (const Operation& operation : operations) ASSERT_OK(operation.enqueue(comm, rank.stream));
      rank.synchronize();
      rank.barrier();
      for (const Operation& operation : operations) operation.check();
    }
  });
}

// CUDA can give new streams one hardware queue if threads first use them at the same instant.
TEST_F(StreamsGpu, ThreadsMayStartOnNewStreamsAtTheSameInstant) {
  constexpr int kRanks = 4;
  std::atomic<int> arrivals = 0;
  runConnected({Device::gpu, kRanks, true, {{"CUDA_DEVICE_MAX_CONNECTIONS", "8"}}}, [&](Rank& rank, ncclComm_t comm) {
    const Array<int> one(rank, 1, 1);
    const Array<int> sum(rank, 1, 0);
    for (int round = 1; round <= 500; ++round) {
      const auto stream = makeStream();
      // A barrier that sleeps would wake the threads too far apart.
      arrivals.fetch_add(1, std::memory_order_relaxed);
      while (arrivals.load(std::memory_order_relaxed) < round * kRanks && !HasFailure()) std::this_thread::yield();
      for (int call = 0; call < 8; ++call)
        ASSERT_OK(ncclAllReduce(one.data(), sum.data(), 1, ncclInt, ncclSum, comm, stream.get()));
      ASSERT_CUDA(cudaStreamSynchronize(stream.get()));
    }
    rank.barrier();
    EXPECT_EQ(sum.values()[0], kRanks);
  });
}

}  // namespace
}  // namespace braid::test
