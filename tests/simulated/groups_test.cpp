// The kernels that only groups, registered buffers, crowded GPUs and faults reach, with checked results.
#include <thread>

#include "simulated/checked_calls.hpp"

namespace braid::test {
namespace {

using SimulatedGroups = OnSimulatedGpus;

const JobOptions kThreeGpus{.ranks = 3, .environment = {{"NCCL_MAX_CTAS", "2"}}};  // NOLINT(*-static-initialization)

std::vector<Recipe> smallSums(size_t calls, size_t count) {
  std::vector<Recipe> recipes(calls);
  for (size_t i = 0; i < calls; ++i)
    recipes[i] = {.type = ncclBfloat16, .count = count + i % 7, .aligned = i % 2 == 0, .seed = i};
  return recipes;
}

/// Sums that each read the one before, on rank 0 alone. The others' inputs are ones.
void runChainOfSums(const Rank& rank, ncclComm_t comm, size_t calls) {
  constexpr size_t kCount = 40;
  const Array<int> sums(rank, (calls + 1) * kCount, 1);
  ncclGroupStart();
  for (size_t i = 0; i < calls; ++i)
    ncclAllReduce(sums.at(rank.rank == 0 ? i * kCount : 0), sums.at((i + 1) * kCount), kCount, ncclInt, ncclSum, comm,
                  rank.stream);
  ASSERT_OK(rank.outcome(ncclGroupEnd(), comm));
  const std::vector<int> values = sums.values();
  for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(values[i], 1 + i / kCount * (rank.size - 1)) << i;
}

TEST_F(SimulatedGroups, TheFusedKernel) {
  runKernels("switched", kThreeGpus, [](Rank& rank) {
    withCommunicator(rank, {{"NCCL_NVLS_ENABLE", "0"}}, [&](ncclComm_t comm) {
      runAndCheck(rank, comm, smallSums(20, 200), Issue::asGroup);
      runChainOfSums(rank, comm, 4);
    });
    EXPECT_THAT(kernelsLaunched(), testing::AllOf(testing::Each("Fused_LL"), testing::SizeIs(rank.rank == 0 ? 5 : 2)));
  });
}

TEST_F(SimulatedGroups, StagedSumsAndTheirReplay) {
  runKernels("switched", kThreeGpus, [](Rank& rank) {
    withCommunicator(rank, {}, [&](ncclComm_t comm) {
      runAndCheck(rank, comm, smallSums(12, 3000), Issue::asGroup);
      runChainOfSums(rank, comm, 140);
    });
    EXPECT_THAT(kernelsLaunched(), testing::Contains("Unstage").Times(2));
  });
}

TEST_F(SimulatedGroups, MoreSendsThanFitAKernelsArguments) {
  runKernels("switched", kThreeGpus, [](Rank& rank) {
    std::vector<Recipe> recipes(90);
    for (size_t i = 0; i < recipes.size(); ++i)
      recipes[i] = {
          .kind = Kind::shift, .type = ncclInt8, .count = i * i, .root = int(i % 3), .aligned = false, .seed = i};
    withCommunicator(rank, {}, [&](ncclComm_t comm) {
      runAndCheck(rank, comm, {recipes[1], recipes[2]}, Issue::asGroup);
      EXPECT_THAT(kernelsLaunched(), testing::ElementsAre("SendRecv")) << "two neighbours fit the short arguments";
      runAndCheck(rank, comm, {recipes.begin(), recipes.begin() + 12}, Issue::asGroup);
      EXPECT_EQ(kernelsLaunched().back(), "SendRecvLong");
      runAndCheck(rank, comm, recipes, Issue::asGroup);
    });
    expectLaunched({"SendRecvUpload"});
  });
}

TEST_F(SimulatedGroups, AGroupWithTooManySendsIsRefusedBeforeItsCollectivesRun) {
  // Under SYNC the refused groups have passed a barrier, which the peers pass only for the call that follows.
  for (const char* level : {"WARN", "SYNC"}) {
    runKernels("switched", {.ranks = 3, .environment = {{"NCCL_MAX_CTAS", "2"}, {"NCCL_DEBUG", level}}},
               [](Rank& rank) {
                 withCommunicator(rank, {}, [&](ncclComm_t comm) {
                   const Array<int32_t> number(rank, 1, 1);
                   for (int attempt = 0; attempt < 2 && rank.rank == 0; ++attempt) {
                     ncclGroupStart();
                     EXPECT_OK(ncclAllReduce(number.data(), number.data(), 1, ncclInt32, ncclSum, comm, rank.stream));
                     for (int i = 0; i < 20'000; ++i)
                       EXPECT_OK(ncclSend(number.data(), 1, ncclInt32, 1, comm, rank.stream));
                     EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
                     EXPECT_THAT(ncclGetLastError(comm), testing::HasSubstr("at most about 16000 sends"));
                     EXPECT_THAT(kernelsLaunched(), testing::IsEmpty());
                   }
                   runAndCheck(rank, comm, {{.count = 100}, {.count = 200}}, Issue::oneByOne);
                 });
               });
  }
}

TEST_F(SimulatedGroups, ZeroCopyBetweenGpus) {
  runKernels("switched", {.ranks = 8, .environment = {{"NCCL_MAX_CTAS", "2"}}}, [](Rank& rank) {
    void* heap = nullptr;
    ASSERT_OK(ncclMemAlloc(&heap, 8 * kMiB));
    const Placer registered = [next = static_cast<std::byte*>(heap)](size_t bytes) mutable {
      return std::exchange(next, next + roundUp<size_t>(bytes, 256));
    };
    withCommunicator(rank, {{"NCCL_PROTO", "Simple"}, {"NCCL_ALGO", "OneShot,TwoShot"}}, [&](ncclComm_t comm) {
      void* handle = nullptr;
      ASSERT_OK(ncclCommRegister(comm, heap, 8 * kMiB, &handle));
      std::vector<Recipe> recipes(8);
      for (int kind = 0; kind < 8; ++kind)
        recipes[kind] = {.kind = static_cast<Kind>(kind),
                         .type = kind == 0 ? ncclBfloat16 : ncclInt64,
                         .count = 4000,
                         .root = 5,
                         .pairwise = true};
      runAndCheck(rank, comm, recipes, Issue::oneByOne, registered);
      // One rank that refuses makes all take the planned kernel.
      runAndCheck(rank, comm, {recipes[0]}, Issue::oneByOne, rank.rank == 3 ? Placer() : registered);
    });
    EXPECT_OK(ncclMemFree(heap));
  });
  EXPECT_THAT(linesWith("ran 8 calls with zero copy"), testing::SizeIs(8));
}

/// Each communicator's calls go on a stream of its own, and the two ranks take the communicators in opposite orders.
void runInOppositeOrders(Rank& rank, const std::vector<ncclComm_t>& comms, const std::vector<Recipe>& group) {
  std::vector<std::list<Operation>> operations(comms.size());
  for (auto& each : operations) {
    for (const Recipe& recipe : group) each.emplace_back(rank, recipe);
  }
  rank.barrier();
  for (size_t turn = 0; turn < comms.size(); ++turn) {
    const size_t index = rank.rank == 0 ? turn : comms.size() - 1 - turn;
    cudaStream_t stream = nullptr;
    ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    ncclGroupStart();
    for (const Operation& operation : operations[index]) EXPECT_OK(operation.enqueue(comms[index], stream));
    EXPECT_OK(ncclGroupEnd());
  }
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  for (const auto& each : operations) {
    for (const Operation& operation : each) operation.check();
  }
}

/// Three communicators' blocks fill a GPU, so without admission the ranks would have none in common.
TEST_F(SimulatedGroups, CrowdedGpusAdmitBlocks) {
  const Environment small{{"SIMULATED_CUDA_MULTIPROCESSORS", "12"}, {"NCCL_MIN_CTAS", "4"}, {"NCCL_MAX_CTAS", "4"}};
  runKernels("switched", {.ranks = 2, .environment = small}, [](Rank& rank) {
    const Recipe sum{.type = ncclInt, .count = 20'000};
    const Recipe gather{.kind = Kind::allGather, .count = 20'000};
    for (const char* algorithm : {"OneShot", "Ring"}) {
      for (const char* protocol : {"LL", "LL128", "Simple"}) {
        rank.setEnvironment({{"NCCL_ALGO", algorithm}, {"NCCL_PROTO", protocol}});
        std::vector<ncclComm_t> comms(6);
        for (ncclComm_t& comm : comms) comm = rank.connect();
        runInOppositeOrders(rank, comms, {sum});
        runInOppositeOrders(rank, comms, {{.count = 2000}, {.kind = Kind::allGather, .count = 500}, gather});
        if (std::string_view(protocol) == "LL") runInOppositeOrders(rank, comms, smallSums(8, 300));
        if (std::string_view(protocol) == "Simple")
          runInOppositeOrders(rank, comms, {{.kind = Kind::shift, .count = 200'000, .root = 1}});
        for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
      }
    }
    expectLaunched({"DirectAdmitted_LL", "DirectAdmitted_LL128", "DirectGroupAdmitted_LL", "DirectGroupAdmitted_LL128",
                    "RingAdmitted_LL", "RingAdmitted_LL128", "RingAdmitted_Simple", "Collective_LL", "Collective_LL128",
                    "CollectiveAdmitted_Simple", "FusedAdmitted_LL", "SendRecvAdmitted"});
  });
}

TEST_F(SimulatedGroups, AnAbortEndsKernelsThatWaitForAPeer) {
  runKernels("switched", kThreeGpus, [](Rank& rank) {
    const Operation sum(rank, {.count = 20'000});
    const Operation shift(rank, {.kind = Kind::shift, .count = 20'000, .root = 2});
    for (const auto& [algorithm, protocol, operation] : {std::tuple{"OneShot", "LL128", &sum},
                                                         {"Ring", "Simple", &sum},
                                                         {"Tree", "LL", &sum},
                                                         {"Ring", "LL", &shift}}) {
      rank.setEnvironment({{"NCCL_ALGO", algorithm}, {"NCCL_PROTO", protocol}});
      ncclComm_t comm = rank.connect();
      if (rank.rank == 0) {
        ASSERT_OK(operation->enqueue(comm, rank.stream));
        std::this_thread::sleep_for(std::chrono::milliseconds(30));
        EXPECT_EQ(cudaStreamQuery(rank.stream), cudaErrorNotReady);
        EXPECT_OK(ncclCommAbort(comm));
        rank.synchronize();
      }
      rank.barrier();
      EXPECT_OK(rank.rank == 0 ? ncclSuccess : ncclCommAbort(comm));
    }
    expectAllFreed();
  });
}

TEST_F(SimulatedGroups, OneThreadsLongGroupOutlastsEachGpusLaunchQueue) {
  const JobOptions job{.ranks = 1, .environment = {{"SIMULATED_CUDA_FAULTS", "short-queues"}, {"NCCL_MAX_CTAS", "1"}}};
  runKernels("switched", job, [](Rank& rank) {
    constexpr int kCalls = 150;
    std::array<ncclComm_t, 2> comms{};
    ASSERT_OK(ncclCommInitAll(comms.data(), 2, nullptr));
    std::array<cudaStream_t, 2> streams{rank.stream};
    simulated::setDevice(1);
    ASSERT_EQ(cudaStreamCreateWithFlags(&streams[1], cudaStreamNonBlocking), cudaSuccess);
    const auto enter = [&](int gpu) {
      simulated::setDevice(gpu);
      rank.stream = streams[gpu];
    };
    std::array<std::unique_ptr<Array<int>>, 2> values;
    ncclGroupStart();
    for (const int gpu : {0, 1}) {
      enter(gpu);
      values[gpu] = std::make_unique<Array<int>>(rank, 4, gpu + 1);
      const Array<int>& own = *values[gpu];
      // Each call reads what the one before wrote, and so has a launch of its own.
      for (int i = 0; i < kCalls; ++i)
        ncclBroadcast(own.data(), own.data(), 4, ncclInt, i % 2, comms[gpu], rank.stream);
    }
    ASSERT_OK(ncclGroupEnd());
    EXPECT_THAT(kernelsLaunched(), testing::SizeIs(testing::Ge(2 * kCalls)));
    for (const int gpu : {1, 0}) {
      enter(gpu);
      EXPECT_THAT(values[gpu]->values(), testing::Each(1));
      values[gpu].reset();
    }
    for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
  });
}

}  // namespace
}  // namespace braid::test
