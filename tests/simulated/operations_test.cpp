// The library's kernels, with checked results, on machines that CI does not have.
#include <set>

#include "simulated/checked_calls.hpp"

namespace braid::test {
namespace {

constexpr size_t kSmallBytes = 2 * kKiB;
constexpr size_t kMiddlingBytes = 100 * kKiB;
constexpr size_t kLargeBytes = kMiB;

Environment forced(const std::string& algorithm, const char* protocol) {
  const bool isPairwise = algorithm != "Ring" && algorithm != "Tree" && algorithm != "Hierarchical";
  return {{"NCCL_ALGO", algorithm}, {"NCCL_PROTO", protocol}, {"BRAID_DETERMINISTIC", isPairwise ? "1" : "0"}};
}

void runEverySize(const Rank& rank, ncclComm_t comm, uint64_t seed) {
  runAndCheck(rank, comm, everyKind(seed, rank.size, kSmallBytes), Issue::oneByOne);
  runAndCheck(rank, comm, everyKind(seed, rank.size, kMiddlingBytes), Issue::asGroup);
  runAndCheck(rank, comm, everyKind(seed, rank.size, kLargeBytes), Issue::oneByOne);
  if (isOverRealGpu()) runAndCheck(rank, comm, everyKind(seed, rank.size, 8 * kLargeBytes), Issue::oneByOne);
}

struct Server {
  const char* name;
  const char* variant;
  Environment environment;
  const char* fabric;
  int hosts = 1;
};

class KernelsOnAServer : public OnSimulatedGpus, public testing::WithParamInterface<Server> {
 protected:
  void runAs(JobOptions job, const std::function<void(Rank&)>& body) {
    job.environment = GetParam().environment;
    if (!isOverRealGpu()) job.environment["NCCL_MAX_CTAS"] = "2";
    job.environmentOf = [more = job.environmentOf, processes = job.ranks](int process) {
      Environment environment = more ? more(process) : Environment();
      environment["NCCL_HOSTID"] = std::to_string(process * GetParam().hosts / processes);
      return environment;
    };
    runKernels(GetParam().variant, job, body);
    EXPECT_THAT(linesWith(text("8 ranks on {},", GetParam().fabric)), testing::SizeIs(1));
    EXPECT_EQ(linesWith("through TCP").empty(), GetParam().hosts == 1);
  }
};

INSTANTIATE_TEST_SUITE_P(
    , KernelsOnAServer,
    testing::Values(Server{"NvSwitch", "switched", {}, "NVLink"}, Server{"Mesh", "mesh", {}, "PCIe"},
                    Server{"PcieWithP2p", "pcie", {{"NCCL_P2P_LEVEL", "SYS"}}, "PCIe"},
                    Server{"PcieWithoutP2p", "pcie", {{"SIMULATED_CUDA_FAULTS", "no-p2p"}}, "PCIe"},
                    Server{"TwoHosts", "switched", {}, "NVLink", 2}),
    [](const auto& each) { return each.param.name; });

TEST_P(KernelsOnAServer, AProcessForEachGpu) {
  runAs({.ranks = 8},
        [](Rank& rank) { withCommunicator(rank, {}, [&](ncclComm_t comm) { runEverySize(rank, comm, 1); }); });
}

TEST_P(KernelsOnAServer, EachProcessSeesOneGpu) {
  const auto oneGpu = [](int rank) { return Environment{{"CUDA_VISIBLE_DEVICES", std::to_string(rank)}}; };
  runAs({.ranks = 8, .environmentOf = oneGpu}, [](Rank& rank) {
    withCommunicator(rank, {}, [&](ncclComm_t comm) {
      isOverRealGpu() ? runEverySize(rank, comm, 2)
                      : runAndCheck(rank, comm, everyKind(2, rank.size, kMiddlingBytes), Issue::oneByOne);
    });
  });
}

TEST_P(KernelsOnAServer, OneThreadDrivesAll) {
  runAs({.ranks = GetParam().hosts}, [](Rank& rank) {
    constexpr int kGpus = 8;
    const int first = rank.rank * kGpus / rank.size;
    const int end = first + kGpus / rank.size;
    std::array<ncclComm_t, kGpus> comms{};
    std::array<cudaStream_t, kGpus> streams{};
    std::array<std::list<Operation>, kGpus> operations;
    const auto onEachGpu = [&](const std::function<void(int)>& body) {
      for (int gpu = end - 1; gpu >= first; --gpu) {
        simulated::setDevice(gpu);
        if (streams[gpu] == nullptr) cudaStreamCreateWithFlags(&streams[gpu], cudaStreamNonBlocking);
        rank.stream = streams[gpu];
        body(gpu);
      }
    };
    cudaStream_t ranksOwn = rank.stream;
    if (rank.size == 1) {
      ASSERT_OK(ncclCommInitAll(comms.data(), kGpus, nullptr));
    } else {
      const ncclUniqueId id = rank.freshId();
      ncclGroupStart();
      onEachGpu([&](int gpu) { EXPECT_OK(ncclCommInitRank(&comms[gpu], kGpus, id, gpu)); });
      ASSERT_OK(ncclGroupEnd());
    }
    onEachGpu([&](int gpu) {
      for (const size_t bytes : {kSmallBytes, kMiddlingBytes}) {
        for (const Recipe& recipe : everyKind(3, kGpus, bytes)) operations[gpu].emplace_back(rank, gpu, kGpus, recipe);
      }
    });
    ncclGroupStart();
    onEachGpu([&](int gpu) {
      for (const Operation& operation : operations[gpu]) EXPECT_OK(operation.enqueue(comms[gpu], rank.stream));
    });
    ASSERT_OK(ncclGroupEnd());
    onEachGpu([&](int gpu) {
      for (const Operation& operation : operations[gpu]) operation.check();
      operations[gpu].clear();
    });
    onEachGpu([&](int gpu) { EXPECT_OK(ncclCommDestroy(comms[gpu])); });
    simulated::setDevice(rank.rank);
    rank.stream = ranksOwn;
  });
}

class SimulatedKernels : public OnSimulatedGpus {
 protected:
  /// Runs calls of each kind, alone and in a group, under each of the algorithms and protocols.
  void runForced(JobOptions job, const std::vector<const char*>& algorithms, const std::vector<const char*>& protocols,
                 std::initializer_list<const char*> kernels) {
    job.environment.insert({"NCCL_MAX_CTAS", "2"});
    runKernels("switched", job, [&](Rank& rank) {
      uint64_t seed = 100 * uint64_t(rank.size);
      for (const char* algorithm : algorithms) {
        for (const char* protocol : protocols) {
          const Environment environment = forced(algorithm, protocol);
          const bool pairwise = environment.at("BRAID_DETERMINISTIC") == "1";
          withCommunicator(rank, environment, [&](ncclComm_t comm) {
            runAndCheck(rank, comm, everyKind(++seed, rank.size, kMiddlingBytes, pairwise), Issue::oneByOne);
            runAndCheck(rank, comm, everyKind(++seed, rank.size, kSmallBytes, pairwise), Issue::asGroup);
          });
        }
      }
      expectLaunched(kernels);
    });
    for (const char* algorithm : algorithms) {
      for (const char* protocol : protocols)
        EXPECT_FALSE(linesWith(text(": {}/{} on ", algorithm, protocol)).empty()) << algorithm << "/" << protocol;
    }
  }

  /// The first `ranksOnFirst` ranks are on one host, and the rest on another.
  static JobOptions onTwoHosts(int ranks, int ranksOnFirst) {
    return {.ranks = ranks,
            .environmentOf = [=](int rank) { return Environment{{"NCCL_HOSTID", rank < ranksOnFirst ? "a" : "b"}}; }};
  }
};

TEST_F(SimulatedKernels, DirectAlgorithmsOverNvlink) {
  runForced({.ranks = 5}, {"OneShot", "TwoShot"}, {"LL", "LL128", "Simple"},
            {"Direct_LL", "Direct_LL128", "DirectGroup_LL", "DirectGroup_LL128", "Collective_Simple", "SendRecv"});
}

TEST_F(SimulatedKernels, RingsAndTreesOverNvlink) {
  runForced({.ranks = 4}, {"Ring", "Tree"}, {"LL", "LL128", "Simple"},
            {"Ring_LL", "Ring_LL128", "Ring_Simple", "Collective_LL", "Collective_LL128", "Collective_Simple"});
}

TEST_F(SimulatedKernels, EveryAlgorithmOnTwoHosts) {
  runForced(onTwoHosts(4, 2), {"OneShot", "TwoShot", "Ring", "Tree", "Hierarchical", "Doubling", "Halving"},
            {"LL", "Simple"}, {});
  EXPECT_FALSE(linesWith("through TCP").empty());
}

/// Doubling and Halving pad the ranks to a power of two.
TEST_F(SimulatedKernels, HostsOfUnequalSize) {
  runForced(onTwoHosts(5, 3), {"Hierarchical", "Doubling", "Halving"}, {"Simple"}, {"Collective_Simple"});
}

/// Short rows share a column, and long ones take several rounds. The narrow floats are widened in the scratch.
TEST_F(SimulatedKernels, HalvingMovesColumnsOfAnyWidth) {
  runKernels("switched", onTwoHosts(6, 3), [](Rank& rank) {
    Environment environment = forced("Halving", "Simple");
    environment["NCCL_MAX_CTAS"] = "1";
    std::vector<Recipe> recipes;
    for (const Kind kind : {Kind::reduceScatter, Kind::allGather}) {
      for (const auto& [type, count] :
           {std::pair{ncclFloat8e4m3, 1}, {ncclBfloat16, 37}, {ncclFloat32, 1024}, {ncclFloat64, 40'001}}) {
        recipes.push_back({kind, type, count == 37 ? ncclAvg : ncclSum, size_t(count), 0, count == 1024, count != 37,
                           true, recipes.size()});
      }
    }
    withCommunicator(rank, environment, [&](ncclComm_t comm) { runAndCheck(rank, comm, recipes, Issue::oneByOne); });
  });
  for (const char* call : {"ReduceScatter(count=40001", "AllGather(count=40001"}) {
    EXPECT_THAT(linesWith(call),
                testing::Contains(testing::ContainsRegex("Halving/Simple on 1 channels, ([2-9]|[0-9][0-9]+) rounds")));
  }
}

/// Beyond 16 ranks they run as sends and receives.
TEST_F(SimulatedKernels, LoweredCollectives) {
  const auto hostOf = [](int rank) { return Environment{{"NCCL_HOSTID", std::to_string(rank / 8)}}; };
  runKernels("switched", {.ranks = 17, .environmentOf = hostOf}, [](Rank& rank) {
    withCommunicator(rank, {{"NCCL_MAX_CTAS", "1"}}, [&](ncclComm_t comm) {
      runAndCheck(rank, comm,
                  {{.kind = Kind::allToAll, .count = 300},
                   {.kind = Kind::allToAll, .count = 33, .inPlace = true},
                   {.kind = Kind::gather, .count = 5, .root = 9},
                   {.count = 100}},
                  Issue::oneByOne);
    });
    expectLaunched({"SendRecvAdmitted"});
  });
}

/// The other tests keep to few channels, for speed.
TEST_F(SimulatedKernels, AsManyChannelsAsTheMachineHas) {
  runKernels("switched", {.ranks = 2}, [](Rank& rank) {
    withCommunicator(
        rank, {}, [&](ncclComm_t comm) { runAndCheck(rank, comm, {{.count = 1}, {.count = kMiB}}, Issue::oneByOne); });
    expectLaunched({"DirectTiny_LL"});
    EXPECT_GE(simulated::record().launches.back().blocks, isOverRealGpu() ? 12 : 16)
        << "a share of a real GPU is small";
  });
}

/// All of a ring of sends must run at once, also where one rank has few multiprocessors.
TEST_F(SimulatedKernels, SendsFinishInAGreenContext) {
  runKernels("switched", {.ranks = 3}, [](Rank& rank) {
    cudaStream_t ranksOwn = rank.stream;
    if (rank.rank == 1) {
      simulated::enterGreenContext(1, 2);
      cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking);
    }
    withCommunicator(rank, {}, [&](ncclComm_t comm) {
      runAndCheck(rank, comm, {{.kind = Kind::shift, .count = kMiB, .root = 1}}, Issue::oneByOne);
    });
    simulated::setDevice(rank.rank);
    rank.stream = ranksOwn;
  });
}

TEST_F(SimulatedKernels, RanksShareAGpuInTimeSlices) {
  runKernels("switched", {.ranks = 3, .environment = {{"CUDA_VISIBLE_DEVICES", "5"}, {"NCCL_MAX_CTAS", "2"}}},
             [](Rank& rank) {
               withCommunicator(rank, {}, [&](ncclComm_t comm) { runEverySize(rank, comm, 4); });
               expectLaunched({"BarrierArrive", "BarrierCheckSender", "BarrierCheckRoom"});
             });
}

/// Ranks that share a GPU make the choices of the machine that a topology file describes.
TEST_F(SimulatedKernels, RanksThatStandInUseThatMachinesConstants) {
  const auto planOf = [&](const char* variant, Environment environment) {
    environment.insert({{"SIMULATED_CUDA_FAULTS", "mps"}, {"NCCL_MAX_CTAS", "2"}, {"NCCL_P2P_LEVEL", "SYS"}});
    environment["NCCL_NVLS_ENABLE"] = "0";  // Nothing can stand in for the switch.
    runKernels(variant, {.ranks = 4, .environment = environment}, [](Rank& rank) {
      withCommunicator(rank, {}, [&](ncclComm_t comm) {
        runAndCheck(rank, comm, everyKind(5, rank.size, kMiddlingBytes), Issue::oneByOne);
      });
    });
    std::set<std::string> plan;
    for (const char* part : {"4 ranks on ", "AllReduce: ", "AllGather: "}) {
      for (const std::string& line : linesWith(part)) plan.insert(line.substr(line.find(part)));
    }
    return plan;
  };
  const auto shared = planOf("switched", {{"CUDA_VISIBLE_DEVICES", "0"}});
  for (const char* variant : {"switched", "pcie"}) {
    // In another PCI domain, the file's GPUs are not the one that the ranks have.
    std::string file = (std::ostringstream() << std::ifstream(describe(variant)).rdbuf()).str();
    for (size_t at = 0; (at = file.find("\"0000:", at)) != std::string::npos;) file[at + 4] = '1';
    put("other.xml", file);
    const auto standingIn =
        planOf("switched", {{"CUDA_VISIBLE_DEVICES", "0"}, {"NCCL_TOPO_FILE", root_ + "/other.xml"}});
    EXPECT_THAT(linesWith("4 ranks stand in"), testing::SizeIs(1));
    EXPECT_EQ(standingIn, planOf(variant, {}));
    EXPECT_NE(standingIn, shared);
  }
}

}  // namespace
}  // namespace braid::test
