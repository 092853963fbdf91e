// Puts, signals and waits for signals, and the queries about windows and teams.
#include <braid.h>

#include <thread>

#include "api/device_api.hpp"
#include "support/faults.hpp"
#include "support/hosts.hpp"
#include "support/window.hpp"

namespace braid::test {
namespace {

using OneSided = OnEachDevice;
ON_EACH_DEVICE(OneSided);

std::vector<uint8_t> putPattern(size_t bytes, int seed) {
  std::vector<uint8_t> pattern(bytes);
  for (size_t i = 0; i < bytes; ++i) pattern[i] = static_cast<uint8_t>(i % 251 + seed);
  return pattern;
}

/// A barrier after which peers may put to what this rank has read. ThreadSanitizer sees no order that runs through
/// another process, so a signal to the rank itself orders its reads before the thread that receives puts.
void releaseWindows(Rank& rank, ncclComm_t comm) {
  EXPECT_OK(ncclSignal(rank.rank, 1, 0, 0, comm, rank.stream));
  rank.barrier();
}

/// Runs `body` on a communicator of one host, and then on one with a host for each rank.
void runOnEachRoute(const JobOptions& job, const std::function<void(Rank&, ncclComm_t)>& body) {
  runJob(job, [&](Rank& rank) {
    for (const char* hosts : {"aaaa", "abcd"})
      runWith(rank, onHost(rank, hosts), [&](ncclComm_t comm) { body(rank, comm); });
  });
}

/// Each rank puts to the next, at sizes and offsets that suit no vector.
void expectPutsAroundARing(Rank& rank, ncclComm_t comm) {
  constexpr size_t kLargest = 3'000'001;
  const int previous = (rank.rank + rank.size - 1) % rank.size;
  const TestWindow window(rank, comm, kLargest + 7);
  const Array<uint8_t> source(rank, putPattern(kLargest + 3, rank.rank));
  const std::vector<uint8_t> sent = putPattern(kLargest + 3, previous);
  std::vector<uint8_t> expected(window.size(), TestWindow::kUntouched);
  for (const auto& [bytes, from, to] :
       {std::array<size_t, 3>{0, 0, kLargest + 7}, {1, 3, 5}, {4096, 0, 16}, {70'001, 1, 2}, {kLargest, 3, 7}}) {
    EXPECT_OK(putBytes(rank, comm, source.at(from), bytes, (rank.rank + 1) % rank.size, window, to));
    EXPECT_OK(rank.outcome(awaitSignals(rank, comm, previous), comm));
    std::copy_n(sent.data() + from, bytes, expected.data() + to);
    EXPECT_TRUE(window.bytes() == expected) << bytes;
    releaseWindows(rank, comm);
  }
}

TEST_P(OneSided, PutsLandAtAnySizeAndOffset) {
  for (const int ranks : {1, 3}) runConnected({GetParam(), ranks}, expectPutsAroundARing);
  runConnected({GetParam(), 2, true}, expectPutsAroundARing);
}

/// GPUs map their host's windows only if all hosts can be cut into equal teams.
TEST_P(OneSided, PutsCrossHosts) {
  runJob({GetParam(), 4}, [](Rank& rank) {
    for (const auto& [hosts, transport, team] : {std::tuple{"aabb", "Socket", 2}, {"aaab", "TLS", 1}}) {
      runWith(rank, onHost(rank, hosts, {{"NCCL_NET", transport}}), [&, team = team](ncclComm_t comm) {
        EXPECT_EQ(device_abi::ncclTeamLsa(comm).ranks, rank.onGpu ? team : 1);
        expectPutsAroundARing(rank, comm);
      });
    }
  });
}

TEST_P(OneSided, PutsNeedNoCallOfTheirTargetAndKeepTheirOrder) {
  runOnEachRoute({GetParam(), 2}, [](Rank& rank, ncclComm_t comm) {
    constexpr int kPuts = 200;
    const TestWindow window(rank, comm, 8 << 20);
    const Array<uint8_t> large(rank, window.size(), 1);
    const Array<uint8_t> numbers(rank, putPattern(kPuts, 0));
    if (rank.rank == 0) {
      ncclGroupStart();
      EXPECT_OK(putBytes(rank, comm, large.data(), large.size(), 1, window, 0));
      for (int i = 0; i < kPuts; ++i) EXPECT_OK(putBytes(rank, comm, numbers.at(i), 1, 1, window, window.size() - 1));
      EXPECT_OK(rank.outcome(ncclGroupEnd(), comm));
    }
    rank.barrier();
    if (rank.rank == 0) return;
    // The signals have added up, and outlast their sender.
    EXPECT_OK(awaitSignals(rank, comm, 0, kPuts));
    EXPECT_OK(rank.outcome(awaitSignals(rank, comm, 0), comm));
    std::vector<uint8_t> expected(window.size(), 1);
    expected.back() = kPuts - 1;
    EXPECT_TRUE(window.bytes() == expected);
    EXPECT_ERROR(rank.outcome(awaitSignals(rank, comm, 0), comm), ncclRemoteError,
                 "left the communicator while rank 1 needed it for a put or a signal");
  });
}

TEST_P(OneSided, EachPeerContextAndIndexHasItsOwnSignal) {
  runOnEachRoute({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    const TestWindow window(rank, comm, 1);
    std::vector<ncclWaitSignalDesc_t> waits;
    for (const auto& [index, context] : {std::pair{0, 0}, {15, 0}, {0, 3}, {15, 3}}) {
      for (int peer = 0; peer < rank.size; ++peer) {
        for (int i = 0; i < 2; ++i) EXPECT_OK(ncclSignal(peer, index, context, 0, comm, rank.stream));
        waits.insert(waits.end(), 2, {1, peer, index, context});
      }
    }
    if (rank.rank == 0) {
      EXPECT_OK(ncclSignal(2, 0, 0, 0, comm, rank.stream));
    }
    if (rank.rank == 1) {
      EXPECT_OK(ncclSignal(2, 1, 0, 0, comm, rank.stream));
    }
    if (rank.rank == 1) {
      EXPECT_OK(ncclSignal(2, 0, 1, 0, comm, rank.stream));
    }
    EXPECT_OK(rank.outcome(ncclWaitSignal(static_cast<int>(waits.size()), waits.data(), comm, rank.stream), comm));
    rank.barrier();
    // None of the three that are left will do.
    if (rank.rank == 2) {
      EXPECT_ERROR(rank.outcome(awaitSignals(rank, comm, 1), comm), ncclRemoteError, "rank 1 (host");
    }
  });
}

TEST_P(OneSided, AGroupForwardsWhatItHasWaitedForAndThenRunsItsCollective) {
  runOnEachRoute({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    const TestWindow window(rank, comm, 1000);
    const Array<uint8_t> source(rank, window.size(), 7);
    const Array<uint8_t> sum(rank, window.size(), 0);
    ncclGroupStart();
    if (rank.rank > 0) {
      EXPECT_OK(awaitSignals(rank, comm, rank.rank - 1));
    }
    const std::byte* own = rank.rank == 0 ? source.data() : window.data();
    if (rank.rank < 2) {
      EXPECT_OK(putBytes(rank, comm, own, window.size(), rank.rank + 1, window, 0));
    }
    EXPECT_OK(ncclAllReduce(own, sum.data(), window.size(), ncclUint8, ncclSum, comm, rank.stream));
    EXPECT_OK(rank.outcome(ncclGroupEnd(), comm));
    EXPECT_THAT(sum.values(), testing::Each(21));
  });
}

TEST_P(OneSided, AGroupsSignalFollowsItsFirstWindow) {
  runOnEachRoute({GetParam(), 2}, [](Rank& rank, ncclComm_t comm) {
    const Array<int> number(rank, 1, 1);
    ncclGroupStart();
    EXPECT_OK(ncclAllReduce(number.data(), number.data(), 1, ncclInt, ncclSum, comm, rank.stream));
    const TestWindow window(rank, comm, 1);
    EXPECT_OK(ncclSignal(1 - rank.rank, 0, 0, 0, comm, rank.stream));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_OK(rank.outcome(awaitSignals(rank, comm, 1 - rank.rank), comm));
    EXPECT_EQ(number.values()[0], 2);
  });
}

TEST_P(OneSided, AnAbortEndsARegistrationThatWaitsForAPeer) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    if (rank.rank == 0) {
      const Array<int> buffer(rank, 1024, 0);
      const std::jthread aborter([&] {
        usleep(500'000);
        EXPECT_OK(ncclCommAbort(comm));
      });
      ncclWindow_t window = nullptr;
      EXPECT_NE(ncclCommWindowRegister(comm, buffer.data(), 4096, &window, 0), ncclSuccess);
    }
    rank.barrier();
    EXPECT_OK(rank.rank == 0 ? ncclSuccess : ncclCommAbort(comm));
  });
}

TEST(OneSidedOnCpus, TcpBesideRdmaDrawsOneLine) {
  const ScratchFile log;
  runJob({.ranks = 2}, [&](Rank& rank) {
    runWith(rank, onHost(rank, "ab", {{"NCCL_NET", "plugin"}, {"NCCL_DEBUG", "WARN"}, {"NCCL_DEBUG_FILE", log.path()}}),
            [&](ncclComm_t comm) {
              const TestWindow window(rank, comm, 1);
              for (int i = 0; i < 2; ++i)
                EXPECT_OK(rank.rank == 0 ? ncclSignal(1, 0, 0, 0, comm, nullptr) : awaitSignals(rank, comm, 0));
            });
  });
  EXPECT_EQ(log.count("puts between hosts use TCP"), 1);
}

TEST_P(OneSided, AWindowAfterAFailedInitIsNull) {
  runJob({GetParam(), 1, false, {{"BRAID_INIT_TIMEOUT", "0.2"}}}, [](Rank& rank) {
    ncclComm_t comm = nullptr;
    ncclConfig_t config = nonBlocking();
    ASSERT_EQ(ncclCommInitRankConfig(&comm, 2, rank.freshId(), 0, &config), ncclInProgress);
    ASSERT_TRUE(becomesTrue([&] { return stateOf(comm) != ncclInProgress; }));
    const Array<int> buffer(rank, 1024, 0);
    ncclWindow_t window = nullptr;
    std::ignore = ncclCommWindowRegister(comm, buffer.data(), 4096, &window, 0);
    EXPECT_EQ(window, nullptr);
    EXPECT_OK(ncclCommAbort(comm));
  });
}

TEST_P(OneSided, OneThreadPlaysPingPongInOneGroup) {
  runJob({GetParam(), 1}, [](Rank& rank) {
    std::array<ncclComm_t, 2> comms{};
    const ncclUniqueId id = rank.freshId();
    ncclGroupStart();
    for (const int own : {0, 1}) EXPECT_OK(ncclCommInitRank(&comms[own], 2, id, own));
    // These are registered once the init has ended.
    const std::array windows{TestWindow(rank, comms[0], 4), TestWindow(rank, comms[1], 4)};
    ASSERT_OK(ncclGroupEnd());
    const Array<uint8_t> ball(rank, 1, 9);
    ncclGroupStart();
    for (const int own : {1, 0}) {
      for (size_t hop = 0; hop < 4; ++hop) {
        const std::byte* from = hop == 0 ? ball.data() : windows[own].data() + hop - 1;
        EXPECT_OK(hop % 2 == size_t(own) ? putBytes(rank, comms[own], from, 1, 1 - own, windows[own], hop)
                                         : awaitSignals(rank, comms[own], 1 - own));
      }
    }
    EXPECT_OK(rank.outcome(ncclGroupEnd(), comms[0]));
    EXPECT_THAT(windows[0].bytes(), testing::ElementsAre(TestWindow::kUntouched, 9, TestWindow::kUntouched, 9));
    for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_P(OneSided, WindowsAndSignalsOutlastASuspend) {
  runOnEachRoute({GetParam(), 2}, [](Rank& rank, ncclComm_t comm) {
    const int peer = 1 - rank.rank;
    const TestWindow window(rank, comm, 100);
    const Array<uint8_t> source(rank, window.size(), rank.rank);
    EXPECT_OK(ncclSignal(peer, 0, 0, 0, comm, rank.stream));
    ASSERT_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    EXPECT_ERROR(putBytes(rank, comm, source.data(), 1, peer, window, 0), ncclInvalidUsage, "is suspended");
    ASSERT_OK(ncclCommResume(comm));
    EXPECT_OK(rank.outcome(awaitSignals(rank, comm, peer), comm));
    EXPECT_OK(putBytes(rank, comm, source.data(), source.size(), peer, window, 0));
    EXPECT_OK(rank.outcome(awaitSignals(rank, comm, peer), comm));
    EXPECT_THAT(window.bytes(), testing::Each(peer));
  });
}

TEST_P(OneSided, BadArgumentsAreRefusedAndWriteNothing) {
  runConnected({GetParam(), 2}, [](Rank& rank, ncclComm_t comm) {
    const TestWindow window(rank, comm, rank.rank == 0 ? 256 : 64);
    const TestWindow gone(rank, comm, 64);
    EXPECT_OK(ncclCommWindowDeregister(comm, gone.handle));
    const Array<int32_t> source(rank, 64, 1);
    const auto put = [&](const void* from, size_t count, int peer, ncclWindow_t to, size_t offset) {
      return ncclPutSignal(from, count, ncclInt32, peer, to, offset, 0, 0, 0, comm, rank.stream);
    };
    const auto refused = ncclInvalidArgument;
    EXPECT_ERROR(put(source.data(), 16, 1, window.handle, 1), refused,
                 "64 bytes at offset 1 do not fit rank 1's part of the window, which has 64 bytes");
    EXPECT_ERROR(put(source.data(), 1, 1, window.handle, SIZE_MAX - 1), refused, "do not fit");
    EXPECT_ERROR(put(source.data(), SIZE_MAX / 4 + 2, 1, window.handle, 0), refused, "more than any buffer");
    EXPECT_ERROR(put(source.data(), 1, 2, window.handle, 0), refused, "peer 2 is out of range");
    EXPECT_ERROR(put(nullptr, 1, 1, window.handle, 0), refused, "localbuff is NULL");
    EXPECT_ERROR(put(source.data(), 1, 1, nullptr, 0), refused, "the window is NULL");
    EXPECT_ERROR(put(source.data(), 1, 1, gone.handle, 0), refused, "is not a window of this communicator");
    EXPECT_ERROR(ncclSignal(1, 16, 0, 0, comm, rank.stream), refused, "sigIdx is 16");
    EXPECT_ERROR(ncclSignal(1, 0, -1, 0, comm, rank.stream), refused, "ctx is -1");
    EXPECT_ERROR(ncclSignal(1, 0, 0, 1, comm, rank.stream), refused, "flags is 1");
    EXPECT_ERROR(awaitSignals(rank, comm, 0, 0), refused, "opCnt is 0");
    EXPECT_ERROR(ncclWaitSignal(0, nullptr, comm, rank.stream), refused, "nDesc is 0");
    EXPECT_ERROR(ncclWaitSignal(1, nullptr, comm, rank.stream), refused, "signalDescs is NULL");
    ncclGroupStart();
    EXPECT_OK(put(source.data(), 1, 1, window.handle, 0));
    EXPECT_ERROR(put(source.data(), 17, 1, window.handle, 0), refused, "do not fit");
    EXPECT_EQ(ncclGroupEnd(), refused);
    expectWorking(rank, comm);
    EXPECT_THAT(window.bytes(), testing::Each(TestWindow::kUntouched));
    releaseWindows(rank, comm);
    // What counts is the size of the target's part.
    EXPECT_OK(
        rank.outcome(rank.rank == 1 ? put(source.data(), 64, 0, window.handle, 0) : awaitSignals(rank, comm, 1), comm));
    EXPECT_EQ(window.bytes().back(), rank.rank == 0 ? 0 : TestWindow::kUntouched);
  });
}

TEST_P(OneSided, AWaitNamesAPeerThatEndedAbruptly) {
  runConnected({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    const TestWindow window(rank, comm, 1);
    rank.barrier();
    if (rank.rank == 1) Rank::die();
    EXPECT_ERROR(rank.outcome(awaitSignals(rank, comm, 1), comm), ncclRemoteError, "rank 1 (host");
    EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("died or exited while rank"));
  });
}

TEST_P(OneSided, ARevokeOrATimeoutEndsAWait) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    for (const bool revokes : {true, false}) {
      ncclComm_t comm = rank.connect();
      const TestWindow window(rank, comm, 1);
      rank.barrier();
      if (rank.rank == 0 && revokes) {
        const std::jthread revoker([&] {
          usleep(50'000);
          EXPECT_OK(ncclCommRevoke(comm, 0));
        });
        const ncclResult_t result = awaitSignals(rank, comm, 1);
        rank.synchronize();
        if (!rank.onGpu) {
          EXPECT_ERROR(result, ncclInvalidUsage, "revoked");
        }
      } else if (rank.rank == 0) {
        EXPECT_OK(braidCommSetTimeout(comm, 0.3));
        EXPECT_ERROR(rank.outcome(awaitSignals(rank, comm, 1, 2), comm), ncclRemoteError,
                     "for a signal from rank 1 (latest: WaitSignal(count=2, peer=1))");
      }
      rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
    }
  });
}

TEST_P(OneSided, APutOverTcpNamesAPeerThatEndedAbruptly) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    rank.setEnvironment(onHost(rank, "ab"));
    ncclComm_t comm = rank.connect();
    const auto signal = [&] { return rank.outcome(ncclSignal(1 - rank.rank, 0, 0, 0, comm, rank.stream), comm); };
    EXPECT_ERROR(signal(), ncclInvalidUsage, "once they have registered a window");
    const TestWindow window(rank, comm, 1);
    if (rank.rank == 1 && rank.outcome(awaitSignals(rank, comm, 0), comm) == ncclSuccess) Rank::die();
    EXPECT_OK(signal());
    ncclResult_t result = ncclSuccess;
    EXPECT_TRUE(becomesTrue([&] { return result != ncclSuccess || (result = signal()) != ncclSuccess; }));
    EXPECT_ERROR(result, ncclRemoteError, "died or exited while rank 0 needed it for a put or a signal");
    EXPECT_OK(ncclCommAbort(comm));
  });
}

TEST(OneSidedOnCpus, NothingWritesToADeregisteredWindow) {
  runConnected({.ranks = 2}, [](Rank& rank, ncclComm_t comm) {
    std::vector<uint8_t> memory(100'000, rank.rank);
    ncclWindow_t window = nullptr;
    ASSERT_OK(ncclCommWindowRegister(comm, memory.data(), memory.size(), &window, 0));
    if (rank.rank == 1) {
      EXPECT_OK(ncclCommWindowDeregister(comm, window));
    }
    rank.barrier();
    EXPECT_ERROR(rank.rank == 0
                     ? ncclPutSignal(memory.data(), memory.size(), ncclUint8, 1, window, 0, 0, 0, 0, comm, nullptr)
                     : awaitSignals(rank, comm, 0),
                 ncclRemoteError, "rank 1 has deregistered the window of a put");
    EXPECT_EQ(std::ranges::count(memory, rank.rank), memory.size());
  });
}

/// A GPU's part gets what came over TCP only in a wait, which may run after the deregistration.
TEST_P(OneSided, APutOverTcpNeverOutlivesItsWindow) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    for (const bool isPutLate : {false, true}) {
      rank.setEnvironment(onHost(rank, "ab"));
      ncclComm_t comm = rank.connect();
      const std::array windows{TestWindow(rank, comm, 100), TestWindow(rank, comm, 100)};
      const Array<uint8_t> source(rank, 100, 5);
      const auto put = [&](const TestWindow& window) {
        return rank.outcome(putBytes(rank, comm, source.data(), 100, 1, window, 0), comm);
      };
      for (size_t i = 0; rank.rank == 0 && i < (isPutLate ? 1 : 2); ++i) EXPECT_OK(put(windows[i]));
      rank.barrier();
      if (rank.rank == 1) {
        EXPECT_OK(awaitSignals(rank, comm, 0));
        for (const TestWindow& window : windows) EXPECT_OK(ncclCommWindowDeregister(comm, window.handle));
        EXPECT_THAT(windows[0].bytes(), testing::Each(5));
        Memory(rank, 100, [&](size_t) { return windows[1].data(); }).write(0, std::vector(100, std::byte{6}));
      }
      releaseWindows(rank, comm);
      const auto await = [&] { return rank.outcome(awaitSignals(rank, comm, 0), comm); };
      if (isPutLate) {
        EXPECT_ERROR(rank.rank == 0 ? put(windows[1]) : await(), ncclRemoteError,
                     "rank 1 has deregistered the window of a put");
      } else if (rank.rank == 1 && rank.onGpu) {
        EXPECT_ERROR(await(), ncclInvalidUsage, "rank 1 deregistered a window before it had waited for a put");
      }
      EXPECT_THAT(windows[1].bytes(), testing::Each(rank.rank == 1 ? 6 : TestWindow::kUntouched));
      rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
    }
  });
}

TEST_P(OneSided, CallsShowInTheTrace) {
  const ScratchFile trace;
  runConnected({GetParam(), 1, false, {{"BRAID_TRACE", trace.path()}}}, [](Rank& rank, ncclComm_t comm) {
    const TestWindow window(rank, comm, 64);
    EXPECT_OK(ncclPutSignal(window.data(), 2, ncclFloat, 0, window.handle, 32, 5, 1, 0, comm, rank.stream));
    EXPECT_OK(ncclSignal(0, 0, 0, 0, comm, rank.stream));
    EXPECT_OK(rank.outcome(awaitSignals(rank, comm, 0), comm));
  });
  EXPECT_EQ(trace.count(R"x("bytes":8,"calls":"PutSignal(count=2, float32, peer=0, sigIdx=5, ctx=1)")x"), 1);
  EXPECT_EQ(trace.count(R"x("name":"CommWindowRegister")x"), 1);
  EXPECT_EQ(trace.count(R"x("bytes":0,"calls":"Signal(peer=0)")x"), 1);
  EXPECT_EQ(trace.count(R"x("bytes":0,"calls":"WaitSignal(count=1, peer=0)")x"), 1);
}

TEST_P(OneSided, QueriesSayWhichRanksAreMapped) {
  runConnected({GetParam(), 2}, [](Rank& rank, ncclComm_t comm) {
    device_abi::Properties properties{.version = NCCL_VERSION(2, 32, 3), .hasMultimem = true, .ginType = 2};
    ASSERT_OK(ncclCommQueryProperties(comm, &properties));
    EXPECT_EQ(std::tuple(properties.rank, properties.ranks, properties.hasDeviceApi, properties.lsaTeams),
              std::tuple(rank.rank, 2, rank.onGpu, rank.onGpu ? 1 : 2));
    EXPECT_TRUE(properties.hasOneSided && !properties.hasMultimem && properties.ginType == 0);
    EXPECT_EQ(device_abi::ncclTeamWorld(comm).rank, rank.rank);
    EXPECT_EQ(device_abi::ncclTeamLsa(comm).ranks, rank.onGpu ? 2 : 1);
    EXPECT_EQ(ncclTeamRankToWorld(comm, device_abi::ncclTeamRail(comm), 0), rank.onGpu ? rank.rank : 0);
    EXPECT_EQ(ncclTeamRankToLsa(comm, device_abi::ncclTeamWorld(comm), rank.rank), rank.onGpu ? rank.rank : 0);
    EXPECT_EQ(device_abi::ncclTeamCft(comm, 0).ranks, 1);
    EXPECT_EQ(device_abi::ncclTeamCftMultimem(comm).ranks, 1);
    EXPECT_EQ(device_abi::ncclTeamWorld(nullptr).ranks, 0);

    const TestWindow window(rank, comm, 100);
    void* address = nullptr;
    EXPECT_OK(ncclWinGetUserPtr(comm, window.handle, &address));
    EXPECT_EQ(address, window.data());
    EXPECT_OK(device_abi::ncclGetLsaMultimemDevicePointer(window.handle, 0, &address));
    EXPECT_EQ(address, nullptr);
    EXPECT_ERROR(device_abi::ncclGetPeerDevicePointer(window.handle, 100, 0, &address), ncclInvalidArgument, "outside");
    EXPECT_OK(device_abi::ncclGetPeerDevicePointer(window.handle, 0, 1 - rank.rank, &address));
    EXPECT_EQ(address != nullptr, rank.onGpu);
    // On a GPU each rank writes to the other's part, and on a CPU to its own.
    ASSERT_OK(device_abi::ncclGetLsaDevicePointer(window.handle, 99, rank.onGpu ? 1 - rank.rank : 0, &address));
    Memory(rank, 1, [&](size_t) {
      return static_cast<std::byte*>(address);
    }).write(0, std::array{std::byte(rank.rank)});
    rank.barrier();
    EXPECT_EQ(window.bytes()[99], rank.onGpu ? 1 - rank.rank : rank.rank);
    EXPECT_OK(ncclCommWindowDeregister(comm, window.handle));
    EXPECT_ERROR(device_abi::ncclGetPeerDevicePointer(window.handle, 0, 0, &address), ncclInvalidArgument,
                 "not a window");

    const device_abi::Requirements wanted{.version = NCCL_VERSION(2, 32, 3)};
    device_abi::DevComm231 made;
    if (!rank.onGpu) {
      EXPECT_ERROR(ncclDevCommCreate(comm, &wanted, &made), ncclInvalidUsage, "needs a GPU communicator");
    }
  });
}

}  // namespace
}  // namespace braid::test
