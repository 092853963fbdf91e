// Calls that differ, peers that leave, and aborts: each ends in an error, never in a hang or a wrong result.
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

constexpr float kUntouched = -5;

std::string sumOf(size_t count) { return "AllReduce(count=" + std::to_string(count) + ", float32, sum)"; }

TEST_P(Failure, UnequalCountsFailEveryRankAndStayInBounds) {
  runJob({GetParam(), 3}, [](Rank& rank) {
    for (const char* algorithm : {"OneShot", "TwoShot", "Ring", "Tree"}) {
      for (const size_t count : {8, 512'000}) {
        SCOPED_TRACE(testing::Message() << algorithm << ", count " << count);
        rank.setEnvironment({{"NCCL_ALGO", algorithm}});
        ncclComm_t comm = rank.connect();
        expectWorking(rank, comm);
        const Array<float> buffer(rank, count, kUntouched);
        rank.barrier();
        const size_t own = rank.rank == 0 ? count / 2 : count;
        EXPECT_ERROR(
            rank.outcome(ncclAllReduce(buffer.data(), buffer.data(), own, ncclFloat, ncclSum, comm, rank.stream), comm),
            ncclInvalidUsage, "call 2 differs");
        EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("rank 0 " + sumOf(count / 2)));
        EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr(sumOf(count)));
        const auto values = buffer.values();
        EXPECT_EQ(std::count(values.begin() + static_cast<ptrdiff_t>(own), values.end(), kUntouched), count - own);
        EXPECT_EQ(ncclAllReduce(buffer.data(), buffer.data(), 1, ncclFloat, ncclSum, comm, rank.stream),
                  ncclInvalidUsage);
        rank.barrier();
        EXPECT_OK(ncclCommDestroy(comm));
      }
    }
  });
}

TEST_P(Failure, EveryPartOfTheSignatureIsCompared) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    const Array<float> buffer(rank, 64, 1);
    void* data = buffer.data();
    const bool odd = rank.rank == 1;
    const std::vector<std::function<ncclResult_t(ncclComm_t)>> calls{
        [&](ncclComm_t comm) {
          return ncclAllReduce(data, data, 4, odd ? ncclInt32 : ncclFloat, ncclSum, comm, rank.stream);
        },
        [&](ncclComm_t comm) {
          return ncclAllReduce(data, data, 4, ncclFloat, odd ? ncclMax : ncclSum, comm, rank.stream);
        },
        [&](ncclComm_t comm) {
          return odd ? ncclAllGather(data, buffer.at(16), 4, ncclFloat, comm, rank.stream)
                     : ncclAllReduce(data, data, 4, ncclFloat, ncclSum, comm, rank.stream);
        },
        // Two roots need nothing from each other, so the difference shows at the next call in which they do.
        [&](ncclComm_t comm) {
          ncclBcast(data, 4, ncclFloat, rank.rank, comm, rank.stream);
          return ncclAllReduce(data, data, 4, ncclFloat, ncclSum, comm, rank.stream);
        }};
    for (const auto& call : calls) {
      ncclComm_t comm = rank.connect();
      EXPECT_ERROR(rank.outcome(call(comm), comm), ncclInvalidUsage, "differs");
      rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
    }
  });
}

TEST_P(Failure, EveryRankGetsTheNumberAndBothVersions) {
  runJob({GetParam(), 3}, [](Rank& rank) {
    const Array<float> buffer(rank, 3 * 5120, 0);
    for (const std::string& transport : everyTransport()) {
      rank.setEnvironment(over(transport, rank));
      ncclComm_t comm = rank.connect();
      for (int call = 1; call < 38; ++call) ASSERT_OK(sumFloats(rank, comm, buffer, 4));
      rank.synchronize();
      rank.barrier();
      EXPECT_ERROR(rank.outcome(sumFloats(rank, comm, buffer, rank.rank == 1 ? 2560 : 5120), comm), ncclInvalidUsage,
                   "call 38 differs: ranks 0,2 " + sumOf(5120) + "; rank 1 " + sumOf(2560));
      EXPECT_OK(ncclCommDestroy(comm));
    }
  });
}

TEST_P(Failure, CallsThatExchangeNoDataAreFoundToDiffer) {
  runJob({GetParam(), 4}, [](Rank& rank) {
    const Array<float> buffer(rank, 64, 1);
    void* data = buffer.data();
    for (const std::string& transport : everyTransport()) {
      rank.setEnvironment(over(transport, rank, {{"NCCL_ALGO", "Ring;allreduce:Tree"}}));
      ncclComm_t comm = rank.connect();
      // The rank whose call differs comes when the others have long been waiting.
      if (rank.rank == 2 && transport.empty()) usleep(700'000);
      const ncclResult_t result = rank.rank == 2 ? ncclAllGather(buffer.at(8), data, 4, ncclFloat, comm, rank.stream)
                                                 : sumFloats(rank, comm, buffer, 4);
      EXPECT_ERROR(rank.outcome(result, comm), ncclInvalidUsage,
                   "call 1 differs: ranks 0,1,3 " + sumOf(4) + "; rank 2 AllGather(count=4, float32)");
      EXPECT_OK(ncclCommAbort(comm));

      comm = rank.connect();
      // No rank is the root that it names, so none sends.
      EXPECT_ERROR(rank.outcome(ncclBcast(data, 4, ncclFloat, rank.rank == 0 ? 1 : 0, comm, rank.stream), comm),
                   ncclInvalidUsage, "rank 0 Broadcast(count=4, float32, root=1); ranks 1-3 Broadcast(");
      EXPECT_OK(ncclCommAbort(comm));
    }
  });
}

TEST_P(Failure, ADifferenceThatHeldNobodyUpShowsAtTheNextCall) {
  runConnected({GetParam(), 2, false, {{"NCCL_ALGO", "OneShot;allreduce:Ring"}}}, [](Rank& rank, ncclComm_t comm) {
    const Array<float> buffer(rank, 4, 1);
    EXPECT_OK(ncclBcast(buffer.data(), 4, ncclFloat, rank.rank, comm, rank.stream));
    EXPECT_ERROR(
        rank.outcome(sumFloats(rank, comm, buffer, 4), comm), ncclInvalidUsage,
        "call 1 differs: rank 0 Broadcast(count=4, float32, root=0); rank 1 Broadcast(count=4, float32, root=1)");
  });
}

TEST_P(Failure, TheOddRankIsQuotedAfterItHasLeft) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    const Array<float> buffer(rank, 8, 1);
    ncclComm_t comm = rank.connect();
    if (rank.rank == 0) {
      EXPECT_OK(ncclBcast(buffer.data(), 8, ncclFloat, 0, comm, rank.stream));
      EXPECT_OK(ncclCommDestroy(comm));
    }
    rank.barrier();
    if (rank.rank == 0) return;
    EXPECT_ERROR(rank.outcome(sumFloats(rank, comm, buffer, 8), comm), ncclInvalidUsage,
                 "call 1 differs: rank 0 Broadcast(count=8, float32, root=0); rank 1 " + sumOf(8));
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_P(Failure, GroupsThatDifferAreNamed) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    const Array<float> first(rank, 64, 1);
    const Array<float> second(rank, 64, 1);
    for (const bool lacksOne : {false, true}) {
      ncclComm_t comm = rank.connect();
      ncclGroupStart();
      ncclBcast(first.data(), 4, ncclFloat, 0, comm, rank.stream);
      if (rank.rank == 0 || !lacksOne) sumFloats(rank, comm, second, 8 + rank.rank);
      ncclAllGather(first.at(32 + 4 * rank.rank), first.at(32), 4, ncclFloat, comm, rank.stream);
      EXPECT_ERROR(rank.outcome(ncclGroupEnd(), comm), ncclInvalidUsage, lacksOne ? "of 2 in a group" : sumOf(9));
      EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("of 3 in a group"));
      EXPECT_OK(ncclCommAbort(comm));
    }
  });
}

TEST_P(Failure, ASendAndItsReceiveMustHaveOneSize) {
  runConnected({GetParam(), 2}, [](Rank& rank, ncclComm_t comm) {
    const Array<float> buffer(rank, 4'000'000, rank.rank == 0 ? 1 : kUntouched);
    const ncclResult_t result = rank.rank == 0 ? ncclSend(buffer.data(), 4'000'000, ncclFloat, 1, comm, rank.stream)
                                               : ncclRecv(buffer.data(), 10, ncclFloat, 0, comm, rank.stream);
    EXPECT_ERROR(rank.outcome(result, comm), ncclInvalidUsage,
                 "rank 0 sent 16000000 bytes; rank 1 expected 40; message 1 between them differs: "
                 "rank 0 Send(count=4000000, float32, peer=1); rank 1 Recv(count=10, float32, peer=0)");
    EXPECT_EQ(buffer.values()[10], rank.rank == 0 ? 1 : kUntouched);
  });
}

TEST_P(Failure, AWrongSizeShowsWhileAnotherSenderIsMissing) {
  for (const int odd : {1, 2}) {
    runConnected({GetParam(), 3}, [&](Rank& rank, ncclComm_t comm) {
      const Array<float> buffer(rank, 20, 1);
      ASSERT_OK(ncclGroupStart());
      if (rank.rank == odd) ncclSend(buffer.data(), 20, ncclFloat, 0, comm, rank.stream);
      for (int sender = 1; rank.rank == 0 && sender < rank.size; ++sender)
        ncclRecv(buffer.at(size_t{10} * (sender - 1)), 10, ncclFloat, sender, comm, rank.stream);
      ncclGroupEnd();
      ASSERT_TRUE(becomesTrue([&] { return stateOf(comm) != ncclSuccess; }));
      EXPECT_ERROR(stateOf(comm), ncclInvalidUsage,
                   "rank " + std::to_string(odd) + " sent 80 bytes; rank 0 expected 40");
      rank.barrier();
    });
  }
}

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
