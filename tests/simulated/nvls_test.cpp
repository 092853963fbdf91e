// NVLS, with the real kernel on simulated multicast objects.
#include "executor/cuda/nvls_arguments.hpp"
#include "simulated/machines.hpp"
#include "support/operation.hpp"

namespace braid::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;

constexpr const char* kProved = "has proved NVLS";
constexpr std::array kThroughSwitch{Kind::allReduce, Kind::reduceScatter, Kind::allGather};

void runAndCheck(const Rank& rank, ncclComm_t comm, const Recipe& recipe, const Placer& place = {}) {
  const Operation operation(rank, recipe, place);
  ASSERT_OK(rank.outcome(operation.enqueue(comm, rank.stream), comm));
  operation.check();
}

class SimulatedNvls : public OnSimulatedGpus {
 protected:
  /// With NCCL_ALGO=NVLS on two channels, unless `job` says otherwise. `prepare` runs before the rank's init.
  void runForced(
      JobOptions job, const std::function<void(Rank&, ncclComm_t)>& body,
      const std::function<void(Rank&)>& prepare = [](Rank&) {}) {
    job.environment.insert({{"NCCL_ALGO", "NVLS"}, {"NCCL_MAX_CTAS", "2"}});
    runKernels("switched", job, [&](Rank& rank) {
      prepare(rank);
      ncclComm_t comm = rank.connect();
      body(rank, comm);
      rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
      expectAllFreed();
    });
  }

  static void runEachKind(Rank& rank, ncclComm_t comm) {
    for (const Kind kind : kThroughSwitch) runAndCheck(rank, comm, {.kind = kind, .count = 5000});
  }
};

TEST_F(SimulatedNvls, GivesRightResultsAtAnySizeAndAlignment) {
  runForced({.ranks = 3}, [](Rank& rank, ncclComm_t comm) {
    uint64_t calls = 0;
    for (const Kind kind : kThroughSwitch) {
      for (const ncclDataType_t type : {ncclFloat32, ncclFloat16, ncclBfloat16}) {
        // The largest takes more rounds than a channel has slots.
        const size_t large = (kind == Kind::allReduce ? 900'002 : 300'002) / (type == ncclFloat32 ? 4 : 2);
        for (const size_t count : {size_t{1}, size_t{1003}, large}) {
          ++calls;
          runAndCheck(rank, comm,
                      {.kind = kind,
                       .type = type,
                       .count = count,
                       .inPlace = calls % 2 == 0,
                       .aligned = calls % 4 < 2,
                       .seed = calls});
        }
      }
    }
    runAndCheck(rank, comm, {.kind = Kind::allGather, .type = ncclInt8, .count = 777, .aligned = false});
    EXPECT_THAT(kernelsLaunched(), Contains("Nvls").Times(calls + 1));
  });
  EXPECT_THAT(linesWith(kProved), SizeIs(3));
  EXPECT_THAT(linesWith("WARN"), IsEmpty());
}

JobOptions onTwoHosts() {
  return {.ranks = 4, .environmentOf = [](int rank) {
            return Environment{{"NCCL_HOSTID", std::to_string(rank / 2)}, {"NCCL_BUFFSIZE", "32768"}};
          }};
}

// A broadcast between the calls leaves a host's links at unlike slots, and uses the same memory.
TEST_F(SimulatedNvls, IsTheStepInsideEachHostOfSeveral) {
  runForced(onTwoHosts(), [](Rank& rank, ncclComm_t comm) {
    uint64_t calls = 0;
    for (const Kind kind : kThroughSwitch) {
      for (const auto& [type, count] :
           {std::pair{ncclFloat32, size_t{100'001}}, {ncclBfloat16, 1003}, {ncclFloat16, 1}}) {
        ++calls;
        runAndCheck(rank, comm,
                    {.kind = kind,
                     .type = type,
                     .count = count,
                     .inPlace = calls % 2 == 0,
                     .aligned = calls % 4 < 2,
                     .seed = calls});
        const Operation broadcast(rank,
                                  {.kind = Kind::broadcast, .count = 50'000 * (calls % 3), .root = int(calls % 4)});
        ASSERT_OK(rank.outcome(broadcast.enqueue(comm, rank.stream), comm));
        broadcast.check();
      }
    }
    EXPECT_THAT(kernelsLaunched(), Contains("NvlsHosts").Times(calls));
    ASSERT_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    ASSERT_OK(ncclCommResume(comm));
    runEachKind(rank, comm);
  });
  EXPECT_THAT(linesWith(kProved), SizeIs(4));
}

TEST_F(SimulatedNvls, BetweenHostsAMismatchOrADepartureEndsIt) {
  runForced(onTwoHosts(), [](Rank& rank, ncclComm_t comm) {
    const Operation unlike(rank, {.count = rank.rank == 1 ? 6000U : 5000U});
    EXPECT_NE(rank.outcome(unlike.enqueue(comm, rank.stream), comm), ncclSuccess);
    ncclComm_t second = rank.connect();
    const Operation operation(rank, {.count = 5000});
    if (rank.rank != 1) {
      EXPECT_EQ(rank.outcome(operation.enqueue(second, rank.stream), second), ncclRemoteError);
    }
    EXPECT_OK(ncclCommAbort(second));
  });
}

TEST_F(SimulatedNvls, MixesWithOtherCallsBetweenThreads) {
  runForced({.ranks = 4, .asThreads = true}, [](Rank& rank, ncclComm_t comm) {
    runEachKind(rank, comm);
    runRandomOperations(rank, comm, 3, 4, 1 << 16, false);
    runEachKind(rank, comm);
  });
  EXPECT_THAT(linesWith(kProved), SizeIs(4));
}

/// The rounds that the first channel has run so far. A call in place counts as one, whatever its size.
uint32_t roundsOnFirstChannel(const Rank& rank) {
  const auto launches = simulated::record().launches;
  const auto last = std::ranges::find(launches.rbegin(), launches.rend(), "Nvls", &simulated::Launch::kernel);
  if (last == launches.rend()) return 0;
  const auto* arguments = reinterpret_cast<const gpu::NvlsArguments*>(last->arguments.data());
  uint32_t rounds = 0;
  EXPECT_EQ(cudaMemcpyAsync(&rounds, arguments->own->flags[rank.rank].rounds.data(), sizeof rounds, cudaMemcpyDefault,
                            rank.stream),
            cudaSuccess);
  rank.synchronize();
  return rounds;
}

TEST_F(SimulatedNvls, RunsInPlaceOnWindowsOnlyIfAllRanksAgree) {
  constexpr size_t kWindowBytes = size_t{4} << 20;
  runForced({.ranks = 3, .environment = {{"NCCL_MAX_CTAS", "9"}}}, [](Rank& rank, ncclComm_t comm) {
    std::array<void*, 2> memory{};
    std::array<ncclWindow_t, 2> windows{};
    for (size_t i = 0; i < memory.size(); ++i) {
      ASSERT_OK(ncclMemAlloc(&memory[i], kWindowBytes));
      ASSERT_OK(ncclCommWindowRegister(comm, memory[i], kWindowBytes, &windows[i], NCCL_WIN_COLL_SYMMETRIC));
    }
    const auto at = [&](int window, size_t offset) -> Placer {
      return [&memory, window, offset](size_t) { return static_cast<std::byte*>(memory[window]) + offset; };
    };
    // Each takes two rounds on each of nine channels if it goes through the slots.
    const auto roundsOf = [&](Kind kind, bool inPlace, const Placer& place) {
      const uint32_t before = roundsOnFirstChannel(rank);
      runAndCheck(rank, comm,
                  {.kind = kind,
                   .count = size_t{kind == Kind::allReduce ? 3U : 1U} * 60'000,
                   .inPlace = inPlace,
                   .seed = before},
                  place);
      return roundsOnFirstChannel(rank) - before;
    };
    for (const Kind kind : kThroughSwitch) {
      for (const bool inPlace : {false, true}) EXPECT_EQ(roundsOf(kind, inPlace, at(inPlace ? 1 : 0, 4096)), 1);
    }
    const bool isOdd = rank.rank == 1;
    for (const Placer& place : {at(isOdd ? 1 : 0, 0), at(0, isOdd ? 4096 : 0), isOdd ? Placer() : at(0, 0)})
      EXPECT_EQ(roundsOf(Kind::allReduce, true, place), 2);
    for (size_t i = 0; i < memory.size(); ++i) {
      EXPECT_OK(ncclCommWindowDeregister(comm, windows[i]));
      EXPECT_OK(ncclMemFree(memory[i]));
    }
  });
  EXPECT_THAT(linesWith("has bound a window"), SizeIs(6));
}

TEST_F(SimulatedNvls, ReplaysInAGraph) {
  runForced({.ranks = 2}, [](Rank& rank, ncclComm_t comm) {
    const Operation operation(rank, {.count = 5000, .inPlace = true});
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    ASSERT_EQ(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeThreadLocal), cudaSuccess);
    EXPECT_OK(operation.enqueue(comm, rank.stream));
    ASSERT_EQ(cudaStreamEndCapture(rank.stream, &graph), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiate(&replay, graph, 0), cudaSuccess);
    for (int i = 0; i < 3; ++i) {
      operation.reset();
      ASSERT_EQ(cudaGraphLaunch(replay, rank.stream), cudaSuccess);
      operation.check();
    }
    EXPECT_EQ(cudaGraphExecDestroy(replay), cudaSuccess);
    EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
    EXPECT_THAT(kernelsLaunched(), Contains("Nvls").Times(3));
  });
}

TEST_F(SimulatedNvls, SpansTwoTrays) {
  const auto trayOf = [](int rank) { return Environment{{"NCCL_HOSTID", rank < 4 ? "a" : "b"}}; };
  const Environment forced{{"NCCL_ALGO", "NVLS"}, {"NCCL_MAX_CTAS", "1"}};
  runKernels("tray", {.ranks = 8, .environment = forced, .environmentOf = trayOf}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    runEachKind(rank, comm);
    runRandomOperations(rank, comm, 5, 2, 1 << 14, false);
    EXPECT_THAT(kernelsLaunched(), Contains("Nvls").Times(testing::Ge(3)));
    EXPECT_OK(ncclCommDestroy(comm));
  });
  EXPECT_THAT(linesWith(" reaches "), AllOf(SizeIs(8), testing::Each(HasSubstr("by fabric handles"))));
  EXPECT_THAT(linesWith("WARN"), IsEmpty());
}

TEST_F(SimulatedNvls, IsPlannedByDefaultForLargeSumsOnEightGpus) {
  runKernels("switched", {.ranks = 8}, [](Rank& rank) { EXPECT_OK(ncclCommDestroy(rank.connect())); });
  EXPECT_THAT(linesWith(kProved), SizeIs(8));
  EXPECT_THAT(linesWith("; NVLS on up to"),
              ElementsAre(testing::ContainsRegex("AllReduce: .*; NVLS on up to 1[56] channels for")))
      << "an eighth of a real GPU has room for only 15";
}

TEST_F(SimulatedNvls, AFailureOfSetUpFallsBackWithOneLine) {
  for (const auto& [fault, cause] : {std::pair{"no-multicast-objects", "cannot make a multicast object"},
                                     std::pair{"refuses-multicast-gpu", "cannot add the GPU"},
                                     std::pair{"refuses-multicast-memory", "cannot bind memory"},
                                     std::pair{"switch-skips-a-gpu", "wrong trial sum"}}) {
    SCOPED_TRACE(fault);
    runForced({.ranks = 3, .environment = {{"SIMULATED_CUDA_FAULTS", fault}}}, [](Rank& rank, ncclComm_t comm) {
      runEachKind(rank, comm);
      EXPECT_THAT(kernelsLaunched(), Not(Contains("Nvls")));
    });
    EXPECT_THAT(linesWith("NVLS does not work"), ElementsAre(AllOf(HasSubstr(cause), HasSubstr("NCCL_NVLS_ENABLE=0"))));
  }
}

TEST_F(SimulatedNvls, IsNotSetUpWhereItCannotOrMayNotRun) {
  const auto body = [](Rank& rank, ncclComm_t comm) {
    runAndCheck(rank, comm, {.count = 100});
    EXPECT_THAT(kernelsLaunched(), Not(Contains(testing::StartsWith("Nvls"))));
  };
  const auto expectUnused = [&] {
    EXPECT_THAT(linesWith("multicast memory"), IsEmpty());
    EXPECT_THAT(linesWith("WARN"), testing::Each(HasSubstr("NCCL_ALGO=NVLS: it leaves nothing")));
  };
  for (const Environment& environment :
       {Environment{{"SIMULATED_CUDA_FAULTS", "no-multicast"}}, Environment{{"BRAID_DETERMINISTIC", "1"}}}) {
    runForced({.environment = environment}, body);
    expectUnused();
  }
  runForced({}, body, [](Rank& rank) { setenv("NCCL_NVLS_ENABLE", rank.rank == 1 ? "0" : "1", 1); });
  expectUnused();
  runForced({.ranks = 3, .environment = {{"CUDA_VISIBLE_DEVICES", "0,1"}}}, body);
  expectUnused();
}

TEST_F(SimulatedNvls, ACallThatDiffersIsAnError) {
  runForced({}, [](Rank& rank, ncclComm_t comm) {
    const Operation operation(rank, {.count = size_t{100} + rank.rank});
    EXPECT_ERROR(rank.outcome(operation.enqueue(comm, rank.stream), comm), ncclInvalidUsage, "count=101");
  });
}

TEST_F(SimulatedNvls, APeerThatLeavesEndsTheWait) {
  runKernels("switched", {.environment = {{"NCCL_ALGO", "NVLS"}}}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    if (rank.rank == 0) {
      const Operation operation(rank, {.count = 100});
      EXPECT_ERROR(rank.outcome(operation.enqueue(comm, rank.stream), comm), ncclRemoteError, "rank 1");
    }
    EXPECT_OK(ncclCommAbort(comm));
  });
}

}  // namespace
}  // namespace braid::test
