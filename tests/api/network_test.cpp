// Jobs on several hosts, simulated over loopback by giving ranks different values of NCCL_HOSTID. A layout such as
// "abba" has a letter for each rank, which names its host.
#include <braid.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "support/faults.hpp"
#include "support/hosts.hpp"
#include "support/operation.hpp"

namespace braid::test {
namespace {

struct Setting {
  const char* name;
  Device device;
  const char* layout;
  Environment environment;
};

class Hosts : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    const auto net = GetParam().environment.find("NCCL_NET");
    if (net != GetParam().environment.end() && net->second != "plugin" && net->second != "TLS" && !hasUcx())
      GTEST_SKIP() << "this build has no UCX";
    requireDevice(GetParam().device);
  }

  static void run(const std::function<void(Rank&, const Environment&)>& body) {
    const Setting& setting = GetParam();
    runJob({setting.device, static_cast<int>(std::strlen(setting.layout))},
           [&](Rank& rank) { body(rank, onHost(rank, setting.layout, setting.environment)); });
  }
};

INSTANTIATE_TEST_SUITE_P(
    , Hosts,
    testing::Values(
        Setting{"CpuTcp", Device::cpu, "abbcb"},
        Setting{"CpuTcpByThread", Device::cpu, "aba", {{"BRAID_ALWAYS_PROXY", "1"}, {"NCCL_SOCKET_NTHREADS", "2"}}},
        Setting{"CpuTls", Device::cpu, "aba", {{"NCCL_NET", "TLS"}, {"NCCL_NSOCKS_PERTHREAD", "2"}}},
        Setting{"GpuTls", Device::gpu, "aba", {{"NCCL_NET", "TLS"}}},
        Setting{"CpuUcx", Device::cpu, "abab", {{"NCCL_NET", "UCX"}}},
        Setting{"CpuMixedByThread", Device::cpu, "abca", {{"NCCL_NET", "mixed"}, {"BRAID_ALWAYS_PROXY", "1"}}},
        Setting{"CpuPlugin", Device::cpu, "abab", {{"NCCL_NET", "plugin"}}},
        Setting{"CpuPluginByThread", Device::cpu, "aba", {{"NCCL_NET", "plugin"}, {"BRAID_ALWAYS_PROXY", "1"}}},
        Setting{"GpuPlugin", Device::gpu, "aba", {{"NCCL_NET", "plugin"}}}, Setting{"GpuTcp", Device::gpu, "abba"},
        Setting{"GpuUcx", Device::gpu, "aba", {{"NCCL_NET", "UCX"}}}),
    [](const auto& setting) { return setting.param.name; });

TEST_P(Hosts, EveryAlgorithmAndProtocol) {
  run([](Rank& rank, const Environment& host) {
    constexpr size_t kBytes = (BRAID_SANITIZED ? 32 : 256) << 10;
    uint64_t seed = 0;
    for (const std::string algorithm : {"OneShot", "TwoShot", "Ring", "Tree", "Hierarchical", "Doubling", "Halving"}) {
      for (const std::string protocol : {"LL", "Simple"}) {
        if (++seed % 2 == 0 && BRAID_SANITIZED) continue;
        const bool exact = algorithm.ends_with("Shot") || algorithm == "Doubling" || algorithm == "Halving";
        Environment environment = host;
        environment.insert({{"NCCL_ALGO", algorithm},
                            {"NCCL_PROTO", protocol},
                            {"BRAID_DETERMINISTIC", exact ? "1" : "0"},
                            {rank.onGpu ? "NCCL_MAX_CTAS" : "NCCL_MIN_CTAS", std::to_string(1 + seed % 3)},
                            // Some runs start just before the counters and LL's flags wrap.
                            {"BRAID_FIRST_SEQUENCE", std::to_string(seed % 3 == 0 ? UINT64_MAX - 63 : 0)}});
        const size_t bytes = protocol == "LL" && !rank.onGpu ? kBytes / 8 : 8 * kBytes;
        runWith(rank, environment, [&](ncclComm_t comm) { runRandomOperations(rank, comm, seed, 4, bytes, exact); });
      }
    }
    runWith(rank, host, [&](ncclComm_t comm) { runRandomOperations(rank, comm, 99, 8, 32 * kBytes, false); });
  });
}

// Beyond 16 ranks on a network there are no direct links, so these collectives run as sends and receives.
using AsSends = OnEachDevice;
ON_EACH_DEVICE(AsSends);

TEST_P(AsSends, WorkInPlace) {
  runJob({GetParam(), 17}, [](Rank& rank) {
    runWith(rank, onHost(rank, "aaaaaaaaabbbbbbbb"), [&](ncclComm_t comm) {
      // The larger blocks outgrow a link's slots, so a rank's receive can overtake its send.
      for (const size_t count : {5, 600'000}) {
        for (const Kind kind : {Kind::allToAll, Kind::gather, Kind::scatter}) {
          const Operation operation(rank,
                                    {.kind = kind, .type = ncclUint8, .count = count, .root = 3, .inPlace = true});
          ASSERT_OK(operation.enqueue(comm, rank.stream));
          operation.check();
        }
      }
    });
  });
}

// A rank's blocks for another host go through its neighbours, so it talks only to the ranks of its own rail.
TEST(AllToAll, KeepsToTheRailsUnlessAnyRankTurnsThatOff) {
  constexpr int kPlaces = 6;
  for (const Environment& setting :
       std::vector<Environment>{{}, {{"NCCL_PXN_DISABLE", "1"}}, {{"NCCL_P2P_PXN_LEVEL", "0"}}}) {
    const ScratchFile log;
    runJob({.ranks = 3 * kPlaces}, [&](Rank& rank) {
      Environment environment = rank.rank == 7 ? setting : Environment();
      if (rank.rank == 0)
        environment = {{"NCCL_DEBUG", "INFO"}, {"NCCL_DEBUG_SUBSYS", "NET"}, {"NCCL_DEBUG_FILE", log.path()}};
      runWith(rank, onHost(rank, "aaaaaabbbbbbcccccc", environment), [&](ncclComm_t comm) {
        for (const size_t count : {1, 333, 4096}) {
          // Ranks differ in whether their calls are in place.
          const Operation operation(rank,
                                    {.kind = Kind::allToAll, .count = count, .inPlace = (rank.rank + count) % 3 == 0});
          ASSERT_OK(operation.enqueue(comm, rank.stream));
          operation.check();
        }
      });
    });
    for (int peer = kPlaces; peer < 3 * kPlaces; ++peer) {
      const int connections = log.count("has connection 0 with rank " + std::to_string(peer) + "\n");
      EXPECT_EQ(connections > 0, !setting.empty() || peer % kPlaces == 0) << peer;
    }
  }
}

using ManyHosts = OnEachDevice;
ON_EACH_DEVICE(ManyHosts);

// Nine hosts of two ranks have two digits, and a last radix that is no power of two.
TEST_P(ManyHosts, KnomialSumsHaveTheBitsOfOneHost) {
  runJob({GetParam(), 18}, [](Rank& rank) {
    runWith(rank, onHost(rank, "aabbccddeeffgghhii", {{"NCCL_ALGO", "Knomial"}}), [&](ncclComm_t comm) {
      for (const size_t count : {1, 7, 1001, 9'001}) {
        const Operation operation(rank, {.kind = Kind::allReduce,
                                         .type = count % 10 == 1 ? ncclBfloat16 : ncclFloat32,
                                         .op = ncclAvg,
                                         .count = count,
                                         .inPlace = count > 2000,
                                         .pairwise = true,
                                         .seed = count});
        ASSERT_OK(operation.enqueue(comm, rank.stream));
        operation.check();
      }
    });
  });
}

// Only one rank has the sizes, as where a plugin sets them on the hosts that have it.
TEST_P(ManyHosts, SmallSlotsAndLateCreditsLoseNothing) {
  runJob({GetParam(), 3}, [](Rank& rank) {
    Environment environment = onHost(rank, "aab", {{"BRAID_NETWORK_DELAY", "200"}});
    if (rank.rank == 1) environment.insert({{"NCCL_BUFFSIZE", "16384"}, {"NCCL_P2P_NET_CHUNKSIZE", "2048"}});
    runWith(rank, environment, [&](ncclComm_t comm) { runRandomOperations(rank, comm, 5, 24, 100'000, false); });
  });
}

using Columns = OnEachDevice;
ON_EACH_DEVICE(Columns);

// Six ranks fold at one level. The larger blocks take several rounds, and their exchanges several slots.
TEST_P(Columns, GatherAndScatterBlocksOfAnySize) {
  runJob({GetParam(), 6}, [](Rank& rank) {
    for (const char* protocol : {"LL", "Simple"}) {
      const Environment forced{{"NCCL_ALGO", "Halving"}, {"NCCL_PROTO", protocol}, {"NCCL_MIN_CTAS", "2"}};
      runWith(rank, onHost(rank, "aabbcc", forced), [&](ncclComm_t comm) {
        for (const size_t count : {1, 7, 1001, BRAID_SANITIZED ? 20'003 : 70'001}) {
          for (const Kind kind : {Kind::allGather, Kind::reduceScatter}) {
            const Operation operation(rank, {.kind = kind,
                                             .type = count % 10 == 1 ? ncclBfloat16 : ncclFloat32,
                                             .op = ncclAvg,
                                             .count = count,
                                             .inPlace = count > 2000,
                                             .pairwise = true,
                                             .seed = count});
            ASSERT_OK(operation.enqueue(comm, rank.stream));
            operation.check();
          }
        }
      });
    }
  });
}

TEST_P(Hosts, DeterministicSumsHaveTheBitsOfOneHost) {
  run([](Rank& rank, Environment environment) {
    environment["BRAID_DETERMINISTIC"] = "1";
    for (const char* algorithm : {"Doubling", "Halving"}) {
      environment["NCCL_ALGO"] = algorithm;
      runWith(rank, environment, [&](ncclComm_t comm) {
        for (int i = 0; i < int{ncclNumTypes} * ncclNumOps; i += BRAID_SANITIZED ? 7 : 1) {
          const Operation operation(rank, {.kind = i % 3 == 0 ? Kind::reduceScatter : Kind::allReduce,
                                           .type = static_cast<ncclDataType_t>(i / ncclNumOps),
                                           .op = static_cast<ncclRedOp_t>(i % ncclNumOps),
                                           .count = 333,
                                           .pairwise = true,
                                           .seed = uint64_t(i)});
          ASSERT_OK(operation.enqueue(comm, rank.stream));
          operation.check();
        }
      });
    }
  });
}

TEST_P(Hosts, ASendOutlivesItsSenderAndAMissingOneIsNamed) {
  run([](Rank& rank, const Environment& environment) {
    rank.setEnvironment(environment);
    ncclComm_t comm = rank.connect();
    std::vector<int32_t> sent(20'000);
    std::iota(sent.begin(), sent.end(), 7);
    const Array<int32_t> buffer(rank, rank.rank == 1 ? sent : std::vector<int32_t>(sent.size()));
    if (rank.rank == 1) {
      ASSERT_OK(ncclSend(buffer.data(), sent.size(), ncclInt32, 0, comm, rank.stream));
      EXPECT_OK(ncclCommDestroy(std::exchange(comm, nullptr)));
    }
    rank.barrier();
    if (rank.rank == 0) {
      usleep(100'000);
      const auto receive = [&] {
        return rank.outcome(ncclRecv(buffer.data(), sent.size(), ncclInt32, 1, comm, rank.stream), comm);
      };
      ASSERT_OK(receive());
      EXPECT_EQ(buffer.values(), sent);
      EXPECT_ERROR(receive(), ncclRemoteError, "rank 1");
    }
    EXPECT_OK(ncclCommAbort(comm));
  });
}

/// The proxy thread's scheduling state and its counts of context switches, which stay the same while it sleeps.
std::string proxyActivity() {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string line;
    if (!std::getline(std::ifstream(task.path() / "comm"), line) || line != "braid-proxy") continue;
    std::string activity;
    for (std::ifstream status(task.path() / "status"); std::getline(status, line);) {
      if (line.starts_with("State") || line.find("ctxt_switches") != std::string::npos) activity += line;
    }
    return activity;
  }
  throw std::runtime_error("there is no proxy");
}

TEST_P(Hosts, AnIdleProxySleeps) {
  run([](Rank& rank, const Environment& environment) {
    runWith(rank, environment, [&](ncclComm_t comm) {
      expectWorking(rank, comm);
      rank.barrier();
      bool slept = false;
      for (int tries = 0; tries < 100 && !slept; ++tries) {
        const std::string before = proxyActivity();
        usleep(100'000);
        slept = before == proxyActivity() && before.find("sleeping") != std::string::npos;
      }
      EXPECT_TRUE(slept);
      expectWorking(rank, comm);
    });
  });
}

TEST(Network, AbruptDeathOnAnotherHostIsNamed) {
  runJob({.ranks = 3}, [](Rank& rank) {
    rank.setEnvironment(onHost(rank, "abc"));
    ncclComm_t comm = rank.connect();
    expectWorking(rank, comm);
    rank.barrier();
    if (rank.rank == 2) Rank::die();
    std::vector<float> values(1 << 20);
    EXPECT_ERROR(ncclAllReduce(values.data(), values.data(), values.size(), ncclFloat, ncclSum, comm, nullptr),
                 ncclRemoteError, "rank 2");
    EXPECT_OK(ncclCommAbort(comm));
  });
}

TEST(Network, ASendToAStoppedRankTimesOut) {
  runJob({.ranks = 2}, [](Rank& rank) {
    rank.setEnvironment(onHost(rank, "ab"));
    ncclComm_t first = rank.connect();
    const std::vector<pid_t> processes = processesOf(rank, first);
    // The second communicator has no data connection yet, and a stopped rank cannot accept one.
    ncclComm_t second = rank.connect();
    rank.barrier();
    if (rank.rank == 0) {
      kill(processes[1], SIGSTOP);
      EXPECT_TRUE(becomesTrue([&] { return isStopped(processes[1]); }));
      usleep(100'000);  // For its other threads.
      EXPECT_OK(braidCommSetTimeout(second, 0.3));
      EXPECT_NE(ncclSend(processes.data(), 1, ncclInt32, 1, second, nullptr), ncclSuccess);
      EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("rank 1"));
      kill(processes[1], SIGCONT);
    }
    rank.barrier();
    for (ncclComm_t comm : {first, second}) EXPECT_OK(ncclCommAbort(comm));
  });
}

TEST(Network, ManyCommunicatorsFitTheUsualFileLimit) {
  const bool isFull = getenv("BRAID_TEST_LARGE") != nullptr;
  for (const std::string layout : {"aaaaaaaaaaaaaaaa", "abcdabcdabcdabcd"}) {
    runJob({.ranks = isFull ? 16 : 5}, [&](Rank& rank) {
      // The test holds enough descriptors to pass select()'s range, and leaves Braid the usual 1024 beyond them.
      constexpr rlim_t kHeld = 1100;
      const rlimit limit{kHeld + 1024, kHeld + 1024};
      ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
      for (rlim_t held = 0; held < kHeld; ++held) ASSERT_GE(dup(1), 0);
      rank.setEnvironment(onHost(rank, layout));
      std::vector<ncclComm_t> comms(isFull ? 32 : 2);
      for (ncclComm_t& comm : comms) {
        const Operation operation(rank, {.kind = Kind::allToAll, .count = 100});
        ASSERT_OK(operation.enqueue(comm = rank.connect(), nullptr));
        operation.check();
      }
      for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
    });
  }
}

ptrdiff_t openDescriptors() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

TEST(Network, LargeMessagesTakeSeveralSocketsAndLeaveNoneBehind) {
  runJob({.ranks = 2}, [](Rank& rank) {
    const Environment environment = onHost(rank, "ab", {{"NCCL_NSOCKS_PERTHREAD", "2"}, {"NCCL_SOCKET_NTHREADS", "2"}});
    const auto settlesAt = [](ptrdiff_t count) {
      for (int tries = 0; tries < 2000 && openDescriptors() != count; ++tries) usleep(5'000);
      return openDescriptors();
    };
    const ptrdiff_t atFirst = openDescriptors();
    runWith(rank, environment, [&](ncclComm_t comm) {
      expectWorking(rank, comm);
      EXPECT_TRUE(becomesTrue([] { return !hasThread("braid-bootstrap"); }));
      usleep(500'000);  // A second control connection may still be on its way.
      const ptrdiff_t withOne = openDescriptors();
      rank.barrier();
      for (uint64_t seed = 0; seed < 3; ++seed) {
        const Operation operation(rank, {.count = 3 << 19, .seed = seed});
        ASSERT_OK(operation.enqueue(comm, nullptr));
        operation.check();
      }
      EXPECT_EQ(settlesAt(withOne + 3), withOne + 3);
      rank.barrier();
    });
    EXPECT_LE(settlesAt(atFirst), atFirst);
  });
}

TEST(Network, ManyRanksConnectAndSumExactlyUnderAFileLimit) {
  // There are more ranks than the bootstrap root keeps connections to, and than the direct algorithms serve.
  if (BRAID_SANITIZED) GTEST_SKIP() << "too many processes for a sanitizer";
  runJob({.ranks = 70}, [](Rank& rank) {
    const rlimit limit{110, 110};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    std::string layout;
    for (int other = 0; other < rank.size; ++other) layout += static_cast<char>('a' + other % 9);
    runWith(rank, onHost(rank, layout, {{"BRAID_DETERMINISTIC", "1"}}), [&](ncclComm_t comm) {
      for (const Kind kind : {Kind::allReduce, Kind::reduceScatter, Kind::allGather, Kind::broadcast, Kind::reduce}) {
        const Operation operation(rank, {kind, ncclBfloat16, ncclAvg, 50, 69, false, true, true});
        ASSERT_OK(operation.enqueue(comm, nullptr));
        operation.check();
      }
    });
  });
}

TEST(Network, BadSettingsAreRefusedByName) {
  runJob({.ranks = 1}, [](Rank& rank) {
    const auto expectRefusal = [&](const std::string& name, const std::string& value, const std::string& cause) {
      rank.setEnvironment({{name, value}});
      ncclUniqueId id;
      EXPECT_NE(ncclGetUniqueId(&id), ncclSuccess);
      EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr(cause));
    };
    expectRefusal("NCCL_SOCKET_IFNAME", "=l", "fits NCCL_SOCKET_IFNAME==l; there are lo (127.0.0.1)");
    expectRefusal("NCCL_COMM_ID", "::1:5000", "expected host:port");
    expectRefusal("NCCL_COMM_ID", "127.0.0.1:70000", "from 1 to 65535");
  });
}

}  // namespace
}  // namespace braid::test
