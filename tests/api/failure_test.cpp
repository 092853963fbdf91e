// Peers that leave, connections that break, and aborts: each ends in an error, never in a hang or a wrong result.
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "support/faults.hpp"

namespace braid::test {
namespace {

using Failure = OnEachDevice;
ON_EACH_DEVICE(Failure);

TEST_P(Failure, APeerThatIsGoneAbruptlyOrNotIsNamed) {
  for (const bool crashes : {false, true}) {
    runJob({GetParam(), 3}, [&](Rank& rank) {
      ncclComm_t comm = rank.connect();
      expectWorking(rank, comm);
      rank.barrier();
      if (rank.rank == 1) {
        if (!crashes) ncclCommDestroy(comm);
        Rank::die();
      }
      const Array<float> buffer(rank, 4, 1);
      EXPECT_ERROR(
          rank.outcome(ncclAllReduce(buffer.data(), buffer.data(), 4, ncclFloat, ncclSum, comm, rank.stream), comm),
          ncclRemoteError, "rank 1 (host ");
      EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr(crashes ? "died" : "left the communicator"));
      EXPECT_OK(ncclCommAbort(comm));
    });
  }
}

TEST_P(Failure, AnAbruptDeathShowsDespiteAForkedChild) {
  for (const std::string& transport : everyTransport()) {
    std::array<int, 2> childsLife{};
    ASSERT_EQ(pipe(childsLife.data()), 0);
    runJob({GetParam(), 3}, [&](Rank& rank) {
      rank.setEnvironment(over(transport, rank));
      const Array<float> buffer(rank, 100'000, 0);
      ncclComm_t comm = rank.connect();
      EXPECT_OK(rank.outcome(sumFloats(rank, comm, buffer, 100'000), comm));
      rank.barrier();
      if (rank.rank == 0) {  // This rank made the id.
        // A raw clone runs no atfork handler, so the child keeps its copies of the sockets.
        const bool isRaw = transport.empty() && !BRAID_SANITIZED;
        if ((isRaw ? syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) : fork()) == 0) {
          close(childsLife[1]);
          char nothing = 0;
          _exit(static_cast<int>(read(childsLife[0], &nothing, 1)));
        }
        std::thread([] {
          usleep(50'000);
          Rank::die();
        }).detach();
      }
      ncclResult_t result = ncclSuccess;
      while (result == ncclSuccess) result = rank.outcome(sumFloats(rank, comm, buffer, 100'000), comm);
      EXPECT_ERROR(result, ncclRemoteError, "rank 0 (host ");
      EXPECT_THAT(ncclGetLastError(nullptr), testing::ContainsRegex("process [0-9]+\\) died"));
      EXPECT_OK(ncclCommAbort(comm));
    });
    for (const int end : childsLife) close(end);
  }
}

TEST_P(Failure, ARankThatSentAndLeftIsNoErrorUntilItIsNeeded) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    for (const std::string& transport : everyTransport()) {
      rank.setEnvironment(over(transport, rank));
      const Array<float> buffer(rank, 1000, static_cast<float>(rank.rank));
      ncclComm_t comm = rank.connect();
      if (rank.rank == 1) {
        EXPECT_OK(ncclSend(buffer.data(), 1000, ncclFloat, 0, comm, rank.stream));
        EXPECT_OK(ncclCommDestroy(comm));
      }
      rank.barrier();
      if (rank.rank == 1) continue;
      usleep(500'000);
      const auto receive = [&] {
        return rank.outcome(ncclRecv(buffer.data(), 1000, ncclFloat, 1, comm, rank.stream), comm);
      };
      EXPECT_OK(stateOf(comm));
      EXPECT_OK(receive());
      EXPECT_THAT(buffer.values(), testing::Each(1));
      EXPECT_ERROR(receive(), ncclRemoteError, "left the communicator while rank 0 needed it");
      EXPECT_OK(ncclCommDestroy(comm));
    }
  });
}

TEST(Departures, TheLastTwoOfManyStillHearEachOther) {
  // Ranks 0 and 6 of 13 have no control connection to each other.
  runJob({.ranks = 13}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    rank.barrier();
    if (rank.rank % 6 != 0 || rank.rank == 12) {
      if (rank.rank % 2 == 0) ncclCommDestroy(comm);
      Rank::die();
    }
    usleep(300'000);
    float value = 0;
    if (rank.rank == 6) Rank::die();
    EXPECT_ERROR(ncclRecv(&value, 1, ncclFloat, 6, comm, nullptr), ncclRemoteError, "rank 6 (host ");
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_P(Failure, ACutControlConnectionHealsAndACutDataConnectionIsNamed) {
  runJob({GetParam(), 3}, [](Rank& rank) {
    const Array<float> buffer(rank, 4, 1);
    for (const std::string transport : {"", "Socket"}) {
      rank.setEnvironment(over(transport, rank));
      ncclComm_t comm = rank.connect();
      expectWorking(rank, comm);
      rank.barrier();
      for (const int connection : rank.rank == 1 ? ownConnections() : std::vector<int>())
        shutdown(connection, SHUT_RDWR);
      rank.barrier();
      if (transport.empty()) {
        ncclComm_t child = nullptr;
        EXPECT_OK(ncclCommSplit(comm, 0, 0, &child, nullptr));
        expectWorking(rank, child);
        EXPECT_OK(ncclCommDestroy(child));
      } else {
        EXPECT_ERROR(rank.outcome(sumFloats(rank, comm, buffer, 4), comm), ncclRemoteError, " broke");
      }
      EXPECT_OK(ncclCommDestroy(comm));
    }
  });
}

/// Must be called inside a network namespace of the test's own.
void switchInterface(std::string_view name, bool on) {
  ifreq request{};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_flags = on ? IFF_UP : 0;
  const int any = socket(AF_INET, SOCK_DGRAM, 0);
  EXPECT_EQ(ioctl(any, SIOCSIFFLAGS, &request), 0);
  close(any);
}

/// Needs no ip(8), unlike the next test.
TEST_P(Failure, ANetworkThatFallsSilentIsReported) {
  const auto isolate = [] { return unshare(CLONE_NEWNET) == 0 || unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0; };
  const pid_t probe = fork();
  if (probe == 0) _exit(isolate() ? 0 : 1);
  int status = 1;
  waitpid(probe, &status, 0);
  if (status != 0) GTEST_SKIP() << "this user may not make a network namespace";
  runJob({.ranks = 1}, [&](Rank&) {
    ASSERT_TRUE(isolate());
    switchInterface("lo", true);
    runConnected({GetParam(), 2, false, {{"BRAID_PEER_TIMEOUT", "1"}}}, [](Rank& rank, ncclComm_t comm) {
      const Array<float> buffer(rank, 4, 1);
      rank.barrier();
      if (rank.rank == 0) {
        switchInterface("lo", false);
        EXPECT_ERROR(rank.outcome(sumFloats(rank, comm, buffer, 4), comm), ncclRemoteError, "fell silent");
      }
      rank.barrier();
    });
  });
}

TEST(Departures, AHostThatFallsSilentIsNamedAndLeftOut) {
  Lab::run([](Lab& lab) {
    for (const std::string host : {"1", "2"}) lab.addHost("", "addr add 10.1.0." + host + "/24 dev eth0\n");
    runJob({Device::cpu, 3, false, {{"BRAID_PEER_TIMEOUT", "1"}}}, [&](Rank& rank) {
      lab.enter(rank.rank / 2);
      const Array<float> buffer(rank, 4, 1);
      ncclComm_t comm = rank.connect();
      expectWorking(rank, comm);
      rank.barrier();
      if (rank.rank == 2) switchInterface("eth0", false);
      rank.barrier();
      if (rank.rank < 2) {
        EXPECT_ERROR(rank.outcome(sumFloats(rank, comm, buffer, 4), comm), ncclRemoteError, "rank 2 (host ");
        EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("fell silent"));
        int silent = 2;
        ncclComm_t rest = nullptr;
        ASSERT_OK(ncclCommShrink(comm, &silent, 1, &rest, nullptr, NCCL_SHRINK_ABORT));
        expectPlace(rank, rest, rank.rank, 2);
        EXPECT_OK(ncclCommDestroy(rest));
      }
      rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
    });
  });
}

/// A call that waits for a peer which never comes.
ncclResult_t callAlone(const Rank& rank, ncclComm_t comm, const Array<float>& buffer, int kind) {
  const size_t count = buffer.size() / sizeof(float);
  if (kind == 0) return ncclRecv(buffer.data(), count, ncclFloat, 1, comm, rank.stream);
  if (kind == 1) return ncclSend(buffer.data(), count, ncclFloat, 1, comm, rank.stream);
  if (kind == 2) return ncclBcast(buffer.data(), count, ncclFloat, 0, comm, rank.stream);
  return ncclAllReduce(buffer.data(), buffer.data(), kind == 3 ? 1 : count, ncclFloat, ncclSum, comm, rank.stream);
}

TEST_P(Failure, AbortEndsEveryKindOfWait) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    const Array<float> buffer(rank, 8'000'000, 1);
    for (const char* protocol : {"LL", "Simple"}) {
      rank.setEnvironment({{"NCCL_PROTO", protocol}});
      for (int kind = 0; kind < 5; ++kind) {
        ncclComm_t comm = rank.connect();
        if (rank.rank == 0) {
          // A GPU's call returns before it waits.
          if (rank.onGpu) {
            EXPECT_OK(callAlone(rank, comm, buffer, kind)) << protocol << kind;
          }
          const std::jthread aborter([&] {
            usleep(rank.onGpu ? 50'000 : 400'000);
            EXPECT_OK(ncclCommAbort(comm));
          });
          if (!rank.onGpu) {
            EXPECT_EQ(callAlone(rank, comm, buffer, kind), ncclInvalidUsage) << protocol << kind;
          }
          rank.synchronize();
        }
        rank.barrier();
        if (rank.rank == 1) {
          EXPECT_OK(ncclCommDestroy(comm));
        }
      }
    }
    ncclComm_t comm = rank.connect();
    expectWorking(rank, comm);
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_P(Failure, TeardownNeedsNoOtherRankAndFailsItsNextCall) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    const Array<float> buffer(rank, 4, 1);
    for (const auto end : {ncclCommAbort, ncclCommDestroy}) {
      ncclComm_t comm = rank.connect();
      if (rank.rank == 0) {
        EXPECT_OK(end(comm));
      }
      rank.barrier();
      if (rank.rank == 0) continue;
      EXPECT_ERROR(rank.outcome(sumFloats(rank, comm, buffer, 4), comm), ncclRemoteError, "left the communicator");
      EXPECT_OK(end(comm));
    }
  });
}

TEST_P(Failure, TwoStuckCommunicatorsAreAbortedOneByOneOrInAGroup) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    const std::array buffers{Array<float>(rank, 4, 1), Array<float>(rank, 4, 1)};
    for (const bool together : {false, true}) {
      const std::array comms{rank.connect(), rank.connect()};
      if (rank.rank == 0) {
        std::atomic<bool> started{false};
        const std::jthread aborter([&] {
          EXPECT_TRUE(becomesTrue([&] { return started.load(std::memory_order_relaxed); }));
          usleep(200'000);
          if (together) ncclGroupStart();
          for (ncclComm_t comm : comms) EXPECT_OK(ncclCommAbort(comm));
          if (together) ncclGroupEnd();
        });
        ncclGroupStart();
        for (const int i : {0, 1}) sumFloats(rank, comms[i], buffers[i], 4);
        started.store(true, std::memory_order_relaxed);
        EXPECT_EQ(ncclGroupEnd(), rank.onGpu ? ncclSuccess : ncclInvalidUsage);
        rank.synchronize();
      }
      rank.barrier();
      for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(rank.rank == 1 ? comm : nullptr));
    }
    ncclComm_t comm = rank.connect();
    expectWorking(rank, comm);
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST(Abort, ACallThatComesJustAfterIsRefused) {
  runJob({.ranks = 1}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    EXPECT_OK(ncclCommAbort(comm));
    EXPECT_ERROR(sumFloats(rank, comm, Array<float>(rank, 4, 1), 4), ncclInvalidArgument, "is destroyed");
  });
}

TEST(Fork, AChildsCallsAreRefusedAndReachNoPeer) {
  runConnected({.ranks = 2}, [](Rank& rank, ncclComm_t comm) {
    if (const pid_t child = rank.rank == 0 ? forkBesideThreads() : -1; child == 0) {
      int number = 1000;
      ncclComm_t split = nullptr;
      const bool isRefused = ncclSend(&number, 1, ncclInt, 1, comm, nullptr) == ncclInvalidUsage &&
                             ncclBroadcast(&number, &number, 1, ncclInt, 0, comm, nullptr) == ncclInvalidUsage &&
                             ncclCommSplit(comm, 0, 0, &split, nullptr) == ncclInvalidUsage &&
                             std::string_view(ncclGetLastError(nullptr)).find("forked child") != std::string_view::npos;
      _exit(isRefused && ncclCommCount(comm, &number) == ncclSuccess && number == 2 ? 0 : 1);
    } else if (child > 0) {
      int status = 1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
    expectWorking(rank, comm);
  });
}

TEST(Abort, InAForkedChildItLeavesTheParentAlone) {
  runConnected({.ranks = 2}, [](Rank& rank, ncclComm_t comm) {
    const pid_t child = fork();
    if (child == 0) _exit(ncclCommAbort(comm));
    int status = 1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    expectWorking(rank, comm);
  });
}

TEST_P(Failure, AFailedCommunicatorDropsNoneOfAGroupsCallsOnAnother) {
  runJob({GetParam(), 2, false, {{"BRAID_TIMEOUT", "30"}}}, [](Rank& rank) {
    ncclComm_t healthy = rank.connect();
    ncclComm_t failed = rank.connect();
    const Array<float> sum(rank, 4, 1);
    const Array<float> lost(rank, 4, 1);
    // Only rank 1 knows of the failure as it ends its group.
    EXPECT_OK(rank.rank == 1 ? ncclCommRevoke(failed, NCCL_REVOKE_DEFAULT) : ncclSuccess);
    ncclGroupStart();
    EXPECT_OK(sumFloats(rank, failed, lost, 4));
    EXPECT_OK(sumFloats(rank, healthy, sum, 4));
    EXPECT_NE(rank.outcome(ncclGroupEnd(), failed), ncclSuccess);
    EXPECT_THAT(sum.values(), testing::Each(2));
    expectWorking(rank, healthy);
    rank.barrier();
    for (ncclComm_t comm : {healthy, failed}) EXPECT_OK(ncclCommAbort(comm));
  });
}

TEST(Failures, AGroupThatAbortsOneOfItsOwnRanksEnds) {
  runJob({.ranks = 1, .environment = {{"BRAID_TIMEOUT", "30"}}}, [](Rank& rank) {
    const ncclUniqueId id = rank.freshId();
    std::array<ncclComm_t, 2> comms{};
    ncclGroupStart();
    for (const int own : {0, 1}) EXPECT_OK(ncclCommInitRank(&comms[own], 2, id, own));
    ASSERT_OK(ncclGroupEnd());
    const Array<float> sum(rank, 4, 1);
    ncclGroupStart();
    for (ncclComm_t comm : comms) EXPECT_OK(sumFloats(rank, comm, sum, 4));
    EXPECT_OK(ncclCommAbort(comms[0]));
    EXPECT_ERROR(ncclGroupEnd(), ncclInvalidUsage, "aborted");
    EXPECT_ERROR(stateOf(comms[1]), ncclRemoteError, "while rank 1 needed it");
    EXPECT_OK(ncclCommAbort(comms[1]));
  });
}

TEST_P(Failure, AFinalizeReportsTheCallThatFailedWhileItWaited) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    const Array<float> sum(rank, 4, 1);
    rank.barrier();
    if (rank.rank == 0) {
      std::ignore = sumFloats(rank, comm, sum, 4);  // On a CPU the call itself waits and fails.
      EXPECT_ERROR(ncclCommFinalize(comm), ncclRemoteError, "rank 1");
    } else {
      usleep(300'000);
    }
    EXPECT_OK(ncclCommAbort(comm));
  });
}

}  // namespace
}  // namespace braid::test
