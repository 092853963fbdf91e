// Tagged messages between CPU ranks, through braid.hpp.
#include <sys/socket.h>

#include <csignal>
#include <numeric>

#include "support/cpp_ranks.hpp"
#include "support/faults.hpp"

namespace braid::test {
namespace {

TEST(Tagged, LargeMessagesCrossAndOvertake) {
  runRanks(3, [](Rank& rank, Communicator& comm) {
    const int next = (rank.rank + 1) % 3;
    const int previous = (rank.rank + 2) % 3;
    std::vector<Ints> sent{Ints(kLarge, rank.rank), Ints(2, 10 + rank.rank), Ints(2, 20 + rank.rank), {}};
    std::vector<Ints> got{Ints(kLarge), Ints(2), Ints(2), {}};
    const std::array tags{7, -1, -1, 0};
    std::vector<Request> sends;
    sends.reserve(sent.size());
    for (int i = 0; i < 4; ++i) sends.push_back(comm.send_tagged(sent[i], next, tags[i]));
    for (const int i : {3, 1, 2, 0}) poll(comm.recv_tagged(got[i], previous, tags[i]));
    for (int i = 0; i < 3; ++i) EXPECT_EQ(got[i], Ints(sent[i].size(), 10 * i + previous));
    for (const Request& send : sends) send.wait();
  });
}

TEST(Tagged, AReceiveFromAnyPeerNeedsOnlyOneToStay) {
  runRanks(4, [](Rank& rank, Communicator& comm) {
    Ints number{100 + rank.rank};
    if (rank.rank == 1) comm.abort();
    rank.barrier();
    if (rank.rank >= 2) comm.send_tagged(number, 0).wait();
    if (rank.rank != 0) return;
    Ints senders;
    for (int i = 0; i < 2; ++i) {
      const Request request = comm.recv_tagged(number);
      request.wait();
      EXPECT_EQ(number[0], 100 + senders.emplace_back(request.peer()));
    }
    EXPECT_THAT(senders, testing::UnorderedElementsAre(2, 3));
    EXPECT_THAT(errorOf([&] { comm.recv_tagged(number).wait(); }), HasSubstr("all other ranks have gone"));
  });
}

/// Scenario 35. The plain call has the size of a tagged message's envelope.
TEST(Tagged, NeitherPartOfAMessagePassesForAPlainSend) {
  runJob({}, [](Rank& rank) {
    for (const bool senderTags : {true, false}) {
      ncclComm_t comm = rank.connect();
      std::array<int64_t, 2> data{};
      if (rank.rank == 0) {
        senderTags ? braidSendTagged(data.data(), 8, 1, 9, comm, nullptr)
                   : ncclSend(data.data(), 2, ncclInt64, 1, comm, nullptr);
      } else {
        EXPECT_ERROR(senderTags ? ncclRecv(data.data(), 2, ncclInt64, 0, comm, nullptr)
                                : braidRecvTagged(nullptr, 0, 0, 0, comm, nullptr),
                     ncclInvalidUsage,
                     senderTags ? "rank 0 uses the communicator for tagged messages"
                                : "rank 1 uses the communicator for tagged messages");
        EXPECT_THAT(data, Each(0));
      }
      rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
    }
  });
}

TEST(Tagged, TheOldestReceiveAndTheOldestMessageMatch) {
  runRanks(1, [](Rank&, Communicator& comm) {
    const std::array peers{BRAID_ANY_PEER, 0, 0, BRAID_ANY_PEER, BRAID_ANY_PEER, 0};
    const Ints sent{1, 2, 3, 4, 5, 6};
    for (const bool postsFirst : {true, false}) {
      Ints got(sent.size());
      std::vector<Request> requests;
      for (const bool posts : {postsFirst, !postsFirst}) {
        for (size_t i = 0; i < sent.size(); ++i) {
          requests.push_back(posts ? comm.recv_tagged(std::span(got).subspan(i, 1), peers[i], 3)
                                   : comm.send_tagged(std::span(sent).subspan(i, 1), 0, 3));
        }
      }
      requests.clear();
      EXPECT_EQ(got, sent);
    }
  });
}

/// Passes `count` messages from rank 0, with all receives posted beforehand or with all messages unexpected. The
/// receives come, and are awaited, in the opposite order. Returns this process's CPU time.
clock_t passManyMessages(Rank& rank, Communicator& comm, int count, bool arePosted) {
  const clock_t start = clock();
  Ints numbers(count + 1, -1);
  if (rank.rank == 0) std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<Request> requests;
  requests.reserve(numbers.size());
  const auto place = [&](int tag) { return std::span(numbers).subspan(tag, 1); };
  if (rank.rank == 0) {
    rank.barrier();
    for (int tag = 0; tag <= count; ++tag) requests.push_back(comm.send_tagged(place(tag), 1, tag));
  } else {
    if (!arePosted) rank.barrier();
    for (int tag = count; tag >= 0; --tag) {
      requests.push_back(comm.recv_tagged(place(tag), tag % 2 == 0 ? 0 : BRAID_ANY_PEER, tag));
      if (!arePosted && tag == count) requests.back().wait();
    }
    if (arePosted) rank.barrier();
  }
  for (const Request& request : requests) request.wait();
  for (int tag = 0; tag <= count; ++tag) EXPECT_EQ(numbers[tag], tag);
  return clock() - start;
}

/// Scenario 45. A search through all the waiting entries would make the long run quadratic.
TEST(Tagged, ManyMessagesAtOnceCostLittleMoreThanFewAtATime) {
  runRanks(2, [](Rank& rank, Communicator& comm) {
    const int total = BRAID_SANITIZED ? 5'000 : 40'000;
    constexpr int kFew = 200;
    for (const bool arePosted : {true, false}) {
      clock_t inSmallRuns = 0;
      for (int done = 0; done < total; done += kFew) inSmallRuns += passManyMessages(rank, comm, kFew, arePosted);
      EXPECT_LT(passManyMessages(rank, comm, total, arePosted), 10 * inSmallRuns + CLOCKS_PER_SEC) << arePosted;
    }
  });
}

TEST(Tagged, AWrongSizeFailsOnlyItsReceiveAndADepartureAll) {
  runRanks(2, [](Rank& rank, Communicator& comm) {
    Ints numbers(3, rank.rank);
    if (rank.rank == 1) {
      for (int i = 0; i < 2; ++i) comm.send_tagged(numbers, 0, 4).wait();
      return;
    }
    EXPECT_THAT(errorOf([&] { comm.recv_tagged(std::span(numbers).first(2), 1, 4).wait(); }),
                HasSubstr("rank 1 sent 12 bytes with tag 4; rank 0 expected 8"));
    EXPECT_THAT(numbers, Each(0));
    comm.recv_tagged(numbers, 1, 4).wait();
    EXPECT_THAT(numbers, Each(1));
    EXPECT_THAT(errorOf([&] { comm.recv_tagged(numbers, 1, 4).wait(); }), HasSubstr("rank 1"));
  });
}

TEST(Tagged, AReceiveOverTcpEndsIfItsConnectionBreaksOrItsPeerRevokes) {
  for (const bool revokes : {false, true}) {
    runJob({.ranks = 2}, [&](Rank& rank) {
      rank.setEnvironment(over("Socket", rank));
      ncclComm_t handle = rank.connect();
      Communicator comm(handle);
      Ints number{1};
      rank.rank == 1 ? comm.send_tagged(number, 0).wait() : comm.recv_tagged(number, 1).wait();
      rank.barrier();
      if (rank.rank == 0) {
        EXPECT_THAT(errorOf([&] { std::ignore = comm.recv_tagged(number, 1).wait_for(30s); }),
                    HasSubstr(revokes ? "revoked" : " broke"));
      } else if (revokes) {
        EXPECT_OK(ncclCommRevoke(handle, NCCL_REVOKE_DEFAULT));
      } else {
        for (const int connection : ownConnections()) shutdown(connection, SHUT_RDWR);
      }
      rank.barrier();
      comm.abort();
    });
  }
}

TEST(Tagged, ASendToAStoppedRankHoldsUpNeitherAWaitsDeadlineNorOtherMessages) {
  runJob({.ranks = 3}, [](Rank& rank) {
    rank.setEnvironment(over("Socket", rank, {{"BRAID_TIMEOUT", "30"}}));
    ncclComm_t first = rank.connect();
    const std::vector<pid_t> processes = processesOf(rank, first);
    EXPECT_OK(ncclCommDestroy(first));
    // This communicator has no data connection yet, and a stopped rank cannot accept one.
    Communicator comm(rank.connect());
    Ints number{rank.rank == 0 ? 7 : 0};
    rank.barrier();
    if (rank.rank == 0) {
      kill(processes[1], SIGSTOP);
      EXPECT_TRUE(becomesTrue([&] { return isStopped(processes[1]); }));
      usleep(100'000);  // For its other threads.
      const Request held = comm.send_tagged(number, 1);
      EXPECT_EQ(errorOf([&] {
                  EXPECT_FALSE(held.wait_for(100ms));
                  comm.send_tagged(number, 2).wait();
                }),
                "no error");
      kill(processes[1], SIGCONT);
      held.wait();
    } else {
      comm.recv_tagged(number, 0).wait();
    }
    EXPECT_THAT(number, ElementsAre(7));
  });
}

}  // namespace
}  // namespace braid::test
