// The plans that only wires, many hosts or many links lead to, with checked results.
#include <sched.h>

#include <chrono>
#include <numeric>
#include <regex>

#include "executor/cuda/kernel_arguments.hpp"
#include "simulated/checked_calls.hpp"
#include "support/memory.hpp"

namespace braid::test {
namespace {

using SimulatedWires = OnSimulatedGpus;

JobOptions onHostsOfTwoGpus(int hosts) {
  return {.ranks = 2 * hosts, .environment = {{"CUDA_VISIBLE_DEVICES", "0,1"}}, .environmentOf = [](int rank) {
            return Environment{{"NCCL_HOSTID", std::to_string(rank / 2)}};
          }};
}

// Beyond 16 ranks the knomial route takes the direct algorithms' ports, and without PXN all-to-all has links of three
// sizes.
TEST_F(SimulatedWires, NineHosts) {
  runKernels("switched", onHostsOfTwoGpus(9), [](Rank& rank) {
    for (const char* protocol : {"LL", "Simple"}) {
      const Environment forced{
          {"NCCL_ALGO", "Knomial"}, {"NCCL_PROTO", protocol}, {"NCCL_MAX_CTAS", "1"}, {"NCCL_PXN_DISABLE", "1"}};
      const std::vector<Recipe> recipes{
          {.kind = Kind::allReduce, .type = ncclBfloat16, .op = ncclAvg, .count = 9001, .pairwise = true},
          {.kind = Kind::allReduce, .count = 3, .inPlace = true, .pairwise = true},
          {.kind = Kind::allToAll, .count = 700, .inPlace = true}};
      withCommunicator(rank, forced, [&](ncclComm_t comm) { runAndCheck(rank, comm, recipes, Issue::oneByOne); });
    }
  });
  EXPECT_FALSE(linesWith(": Knomial/LL on ").empty());
}

// The larger blocks outgrow a link's slots, so a rank's receive along the rail could overtake its send.
TEST_F(SimulatedWires, AllToAllKeepsToTheRails) {
  runKernels("switched", onHostsOfTwoGpus(9), [](Rank& rank) {
    const std::vector<Recipe> recipes{{.kind = Kind::allToAll, .type = ncclUint8, .count = 3, .aligned = false},
                                      {.kind = Kind::gather, .count = 5, .root = 9},
                                      {.kind = Kind::allToAll, .count = 3000, .inPlace = rank.rank % 3 == 0}};
    withCommunicator(rank, {{"NCCL_MAX_CTAS", "2"}, {"NCCL_BUFFSIZE", "4096"}}, [&](ncclComm_t comm) {
      runAndCheck(rank, comm, {recipes.front()}, Issue::oneByOne);
      EXPECT_EQ(std::ranges::count(kernelsLaunched(), "SendRecvAdmitted"), 2);
      runAndCheck(rank, comm, recipes, Issue::asGroup);
    });
  });
}

// A ring that leaves the host has slots that are too large for the Ring kernel, and the calls outgrow all its links.
TEST_F(SimulatedWires, LargeCallsBetweenThreeHosts) {
  runKernels("switched", onHostsOfTwoGpus(3), [](Rank& rank) {
    for (const char* algorithm : {"Ring", "Hierarchical"}) {
      std::vector<Recipe> recipes;
      for (const Kind kind : {Kind::allReduce, Kind::broadcast, Kind::reduce})
        recipes.push_back({.kind = kind, .type = ncclInt64, .count = 350'001, .root = 3});
      // The planner could otherwise fill the slots only in part, for the Ring kernel's sake.
      withCommunicator(
          rank, {{"NCCL_ALGO", algorithm}, {"NCCL_MAX_CTAS", "1"}, {"BRAID_COST_MODEL", "ring_step_simple=1000"}},
          [&](ncclComm_t comm) { runAndCheck(rank, comm, recipes, Issue::oneByOne); });
      expectLaunched({"Collective_Simple"});
    }
  });
}

// With one NVLink for each GPU, the plugin's NICs outrun a root that sends to all its neighbours.
TEST_F(SimulatedWires, ChainsThatSpareTheirRoot) {
  std::ostringstream machine;
  machine << std::ifstream(describe("switched")).rdbuf();
  put("slow.xml", std::regex_replace(machine.str(), std::regex(R"((\s*<nvlink [^>]*>)+)"),
                                     R"(<nvlink target="fffffff:ff:ff.0" count="1" tclass="0x068000"/>)"));
  const JobOptions job{
      .ranks = 8,
      .environment = {{"NCCL_ALGO", "Hierarchical"},
                      {"NCCL_MAX_CTAS", "1"},
                      {"NCCL_NET_PLUGIN", builtLibrary("nccl-net-strict12")},
                      {"NCCL_TOPO_FILE", root_ + "/slow.xml"},
                      {"CUDA_VISIBLE_DEVICES", "0,1,4,5"}},
      .environmentOf = [](int rank) { return Environment{{"NCCL_HOSTID", std::to_string(rank / 4)}}; }};
  runKernels("switched", job, [](Rank& rank) {
    std::vector<Recipe> recipes;
    for (const Kind kind : {Kind::broadcast, Kind::reduce}) {
      for (const int root : {2, 7})
        recipes.push_back({.kind = kind, .type = ncclInt64, .count = 300'001, .root = root});
    }
    withCommunicator(rank, {}, [&](ncclComm_t comm) { runAndCheck(rank, comm, recipes, Issue::oneByOne); });
    gpu::CollectiveArguments last;
    std::ranges::copy(simulated::record().launches.back().arguments, reinterpret_cast<std::byte*>(&last));
    EXPECT_TRUE(last.tasks[0].task.shape.sparesRoot);
  });
}

// A link passes its slots once in a round trip, which takes two delays. No call can be quicker, however fast the
// machine.
TEST_F(SimulatedWires, ALocalDelayHoldsEachWindowBackAndTheModelCountsIt) {
  if (isOverRealGpu()) GTEST_SKIP() << "nvcc's kernels have the delay only in a build for it";
  constexpr double kDelay = 20'000;
  constexpr size_t kWindow = 8 * kKiB;
  constexpr size_t kWindows = 8;
  runKernels("switched", {.ranks = 2}, [&](Rank& rank) {
    for (const auto& [kind, algorithm] :
         {std::pair(Kind::shift, "Ring"), {Kind::allToAll, "OneShot"}, {Kind::allGather, "Ring"}}) {
      const Environment slow{{"BRAID_LOCAL_DELAY", std::to_string(kDelay)},
                             {"NCCL_BUFFSIZE", std::to_string(kWindow)},
                             {"NCCL_ALGO", algorithm},
                             {"NCCL_MAX_CTAS", "1"}};
      withCommunicator(rank, slow, [&](ncclComm_t comm) {
        const Operation operation(rank, {.kind = kind, .type = ncclUint8, .count = kWindows * kWindow, .root = 1});
        ncclSimInfo_t model = NCCL_SIM_INFO_INITIALIZER;
        ncclGroupStart();
        EXPECT_OK(operation.enqueue(comm, rank.stream));
        ASSERT_OK(ncclGroupSimulateEnd(&model));
        const auto start = std::chrono::steady_clock::now();
        rank.barrier();
        ASSERT_OK(rank.outcome(operation.enqueue(comm, rank.stream), comm));
        const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
        operation.check();
        EXPECT_GT(taken.count(), (kWindows - 1) * 2 * kDelay);
        EXPECT_NEAR(model.estimatedTime, kWindows * 2 * kDelay, 2 * kDelay);
      });
    }
    expectLaunched({"Ring_Simple", "Collective_Simple"});
  });
}

TEST_F(SimulatedWires, KernelsWithoutTheDelayRefuseIt) {
  run("switched", 2, {{"BRAID_LOCAL_DELAY", "5"}}, [](Rank& rank) {
    simulated::setDevice(rank.rank);
    ncclComm_t comm = nullptr;
    EXPECT_NE(ncclCommInitRank(&comm, rank.size, rank.freshId(), rank.rank), ncclSuccess);
    EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("-DBRAID_DELAYS_LINKS=ON"));
  });
}

// Linux places a page near the thread that first touches it, which pinning does.
TEST_F(SimulatedWires, HostMemoryForSlotsIsPinnedFromTheCoresOfTheGpu) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  if (!CPU_ISSET(0, &allowed) || CPU_COUNT(&allowed) == 1) GTEST_SKIP() << "needs core 0 and another";
  put("sys/devices/system/node/node0/cpumap", "00000001");
  for (const char* setting : {"NCCL_P2P_DISABLE", "NCCL_HOSTID"}) {
    run("switched", 2, {}, [&](Rank& rank) {
      rank.setEnvironment({{setting, setting == std::string("NCCL_HOSTID") ? std::to_string(rank.rank) : "1"}});
      simulated::setDevice(rank.rank);
      ncclComm_t comm = rank.connect();
      EXPECT_EQ(std::ranges::max(simulated::record().pinnings).second, 1) << setting;
      cpu_set_t after;
      ASSERT_EQ(sched_getaffinity(0, sizeof after, &after), 0);
      EXPECT_TRUE(CPU_EQUAL(&after, &allowed));
      EXPECT_OK(ncclCommDestroy(comm));
    });
  }
}

// One block serves 64 links, and five communicators have 70.
TEST_F(SimulatedWires, AGroupWithTooManyLinksRunsInWaves) {
  runKernels("switched", {.ranks = 8, .environment = {{"NCCL_MAX_CTAS", "1"}}}, [](Rank& rank) {
    constexpr int kComms = 5;
    std::array<ncclComm_t, kComms> comms{};
    for (ncclComm_t& comm : comms) comm = rank.connect();
    std::vector<int32_t> values(size_t{kComms} * rank.size);
    std::iota(values.begin(), values.end(), 100 * rank.rank);
    const Array<int32_t> sent(rank, values);
    const Array<int32_t> received(rank, std::vector<int32_t>(values.size()));
    ncclGroupStart();
    for (int i = 0; i < std::ssize(values); ++i) {
      // Ranks name the communicators in different orders.
      const int at = (i + rank.rank * rank.size) % std::ssize(values);
      const int peer = at % rank.size;
      EXPECT_OK(ncclSend(sent.at(at), 1, ncclInt32, peer, comms[at / rank.size], rank.stream));
      EXPECT_OK(ncclRecv(received.at(at), 1, ncclInt32, peer, comms[at / rank.size], rank.stream));
      values[at] = 100 * peer + at - peer + rank.rank;
    }
    ASSERT_OK(rank.outcome(ncclGroupEnd(), comms.front()));
    EXPECT_EQ(received.values(), values);
    const std::vector<std::string> launched = kernelsLaunched();
    EXPECT_EQ(
        std::ranges::count_if(
            launched, [](const std::string& name) { return name.starts_with("SendRecv") && name != "SendRecvUpload"; }),
        2);
    for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
  });
}

}  // namespace
}  // namespace braid::test
