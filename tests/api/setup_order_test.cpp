// Set-up calls among a group's other calls: the kinds of scenarios 39 and 46.
#include <cmath>
#include <random>

#include "braid.h"
#include "support/faults.hpp"
#include "support/reserved_port.hpp"

namespace braid::test {
namespace {

using SetupOrder = OnEachDevice;
ON_EACH_DEVICE(SetupOrder);

JobOptions orderJob(Device device, int ranks) {
  return {device, ranks, false, {{"BRAID_INIT_TIMEOUT", "60"}, {"BRAID_TIMEOUT", "60"}}};
}

void expectAccepted(ncclResult_t result) {
  EXPECT_THAT(result, testing::AnyOf(ncclSuccess, ncclInProgress)) << ncclGetLastError(nullptr);
}

/// Checks that the communicator has these ranks of the job, in this order, and destroys it.
void expectMembersAndDestroy(const Rank& rank, ncclComm_t comm, const std::vector<int32_t>& members) {
  ASSERT_NE(comm, nullptr);
  ASSERT_OK(settle(comm));
  const Array<int32_t> own(rank, 1, rank.rank);
  const Array<int32_t> all(rank, rank.size, -1);
  EXPECT_OK(ncclAllGather(own.data(), all.data(), 1, ncclInt32, comm, rank.stream));
  std::vector<int32_t> expected = members;
  expected.resize(rank.size, -1);
  EXPECT_EQ(all.values(), expected);
  EXPECT_OK(ncclCommDestroy(comm));
}

/// One group on a parent of ranks 0 to 3, in a job of five. Every rank draws the same order.
void runMixedGroup(Rank& rank, uint64_t seed) {
  SCOPED_TRACE(testing::Message() << "seed " << seed);
  const int own = rank.rank;
  const ncclUniqueId first = rank.freshId();
  const ncclUniqueId second = rank.freshId();
  ncclComm_t grown = nullptr;
  if (own == 4) {
    ASSERT_OK(ncclCommGrow(nullptr, 5, &second, 4, &grown, nullptr));
    return expectMembersAndDestroy(rank, grown, {0, 1, 2, 3, 4});
  }
  ncclComm_t parent = nullptr;
  ncclComm_t row = nullptr;
  ncclComm_t column = nullptr;
  std::array<ncclComm_t, 4> without{};
  const Array<int32_t> sum(rank, 4, 1);
  const Array<int32_t> message(rank, {own, -1});
  const auto shrink = [&](int excluded) {
    return own == excluded ? ncclSuccess : ncclCommShrink(parent, &excluded, 1, &without[excluded], nullptr, 0);
  };
  std::vector<std::function<ncclResult_t()>> calls{
      [&] { return ncclAllReduce(sum.data(), sum.data(), 4, ncclInt32, ncclSum, parent, rank.stream); },
      [&] { return ncclSend(message.at(0), 1, ncclInt32, (own + 1) % 4, parent, rank.stream); },
      [&] { return ncclRecv(message.at(1), 1, ncclInt32, (own + 3) % 4, parent, rank.stream); },
      [&] { return ncclCommSplit(parent, own / 2, 0, &row, nullptr); },
      [&] { return ncclCommSplit(parent, own % 2, -own, &column, nullptr); },
      [&] { return shrink(0); },
      [&] { return shrink(2); },
      [&] { return ncclCommGrow(parent, 5, &second, -1, &grown, nullptr); },
      [&] { return ncclCommFinalize(parent); }};
  std::ranges::shuffle(calls, std::mt19937_64(seed));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = static_cast<int>(seed % 2);
  const bool initsInGroup = seed % 3 == 0;
  const bool destroysInGroup = seed % 4 < 2;
  if (initsInGroup) ncclGroupStart();
  expectAccepted(ncclCommInitRankConfig(&parent, 4, first, own, &config));
  if (!initsInGroup) ncclGroupStart();
  for (const auto& call : calls) expectAccepted(call());
  expectAccepted(ncclCommDestroy(destroysInGroup ? parent : nullptr));
  expectAccepted(ncclGroupEnd());
  if (!destroysInGroup) {
    EXPECT_OK(settle(parent));
    EXPECT_OK(ncclCommDestroy(parent));
  }
  EXPECT_THAT(sum.values(), testing::Each(4));
  EXPECT_THAT(message.values(), testing::ElementsAre(own, (own + 3) % 4));
  expectMembersAndDestroy(rank, row, {own & 2, own | 1});
  expectMembersAndDestroy(rank, column, {own | 2, own & 1});
  if (own != 0) expectMembersAndDestroy(rank, without[0], {1, 2, 3});
  if (own != 2) expectMembersAndDestroy(rank, without[2], {0, 1, 3});
  expectMembersAndDestroy(rank, grown, {0, 1, 2, 3, 4});
}

TEST_P(SetupOrder, EveryMixtureInOneGroupRuns) {
  runJob(orderJob(GetParam(), 5), [](Rank& rank) {
    const uint64_t seeds = rank.onGpu || BRAID_SANITIZED ? 4 : 12;
    for (uint64_t seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) runMixedGroup(rank, seed);
  });
}

/// Rank 0 groups a send with a split. Rank 1 makes its two calls in the same order, and waits for each.
void expectGroupMeetsLoneCalls(Rank& rank, ncclComm_t comm, bool splitsFirst) {
  const Array<int32_t> message(rank, 1, rank.rank);
  ncclComm_t child = nullptr;
  const auto split = [&] {
    expectAccepted(ncclCommSplit(comm, 0, -rank.rank, &child, nullptr));
    if (rank.rank == 1) {
      EXPECT_OK(settle(comm));
    }
  };
  if (rank.rank == 0) ncclGroupStart();
  if (splitsFirst) split();
  // Whichever rank is not held up by a split has to receive, since a small send would end without its peer.
  const bool receives = (rank.rank == 0) == splitsFirst;
  EXPECT_OK(receives ? ncclRecv(message.data(), 1, ncclInt32, 1 - rank.rank, comm, rank.stream)
                     : ncclSend(message.data(), 1, ncclInt32, 1 - rank.rank, comm, rank.stream));
  if (rank.rank == 1) rank.synchronize();
  if (!splitsFirst) split();
  if (rank.rank == 0) expectAccepted(ncclGroupEnd());
  EXPECT_OK(settle(comm));
  EXPECT_THAT(message.values(), testing::ElementsAre(splitsFirst ? 1 : 0));
  expectMembersAndDestroy(rank, child, {1, 0});
}

TEST_P(SetupOrder, AGroupMeetsTheSameCallsMadeOneByOne) {
  runJob(orderJob(GetParam(), 2), [](Rank& rank) {
    for (const char* blocking : {"1", "0"}) {
      rank.setEnvironment({{"NCCL_COMM_BLOCKING", blocking}});
      ncclComm_t comm = nullptr;
      expectAccepted(ncclCommInitRank(&comm, 2, rank.freshId(), rank.rank));
      for (const bool splitsFirst : {true, false}) expectGroupMeetsLoneCalls(rank, comm, splitsFirst);
      EXPECT_OK(ncclCommDestroy(comm));
    }
  });
}

/// Rank 0 groups a shrink with a receive on the parent and a sum on the child. Rank 1 makes its calls one by one, and
/// its message on the parent is too large to leave before it is received.
void expectGroupWithChildMeetsLoneCalls(Rank& rank, ncclComm_t parent, bool parentFirst) {
  constexpr size_t kCount = 4'000'000;
  const Array<int32_t> message(rank, kCount, rank.rank);
  const Array<int32_t> sum(rank, 1, 1);
  const auto transfer = [&] {
    EXPECT_OK(rank.rank == 0 ? ncclRecv(message.data(), kCount, ncclInt32, 1, parent, rank.stream)
                             : ncclSend(message.data(), kCount, ncclInt32, 0, parent, rank.stream));
    if (rank.rank == 1) rank.synchronize();
  };
  ncclComm_t child = nullptr;
  int excluded = 2;
  if (rank.rank == 0) ncclGroupStart();
  if (parentFirst) transfer();
  expectAccepted(ncclCommShrink(parent, &excluded, 1, &child, nullptr, 0));
  EXPECT_OK(ncclAllReduce(sum.data(), sum.data(), 1, ncclInt32, ncclSum, child, rank.stream));
  if (!parentFirst) transfer();
  if (rank.rank == 0) expectAccepted(ncclGroupEnd());
  EXPECT_TRUE(message.values() == std::vector<int32_t>(kCount, 1));
  EXPECT_THAT(sum.values(), testing::Each(2));
  expectMembersAndDestroy(rank, child, {0, 1});
}

TEST_P(SetupOrder, AGroupThatUsesItsChildMeetsTheSameCallsMadeOneByOne) {
  runJob(orderJob(GetParam(), 3), [](Rank& rank) {
    for (const char* blocking : {"1", "0"}) {
      rank.setEnvironment({{"NCCL_COMM_BLOCKING", blocking}});
      ncclComm_t parent = nullptr;
      expectAccepted(ncclCommInitRank(&parent, 3, rank.freshId(), rank.rank));
      ASSERT_OK(settle(parent));
      for (const bool parentFirst : {true, false}) {
        if (rank.rank != 2) expectGroupWithChildMeetsLoneCalls(rank, parent, parentFirst);
      }
      rank.barrier();
      EXPECT_OK(ncclCommDestroy(parent));
    }
  });
}

TEST_P(SetupOrder, AChildCanBeUsedAndBeAParentInTheGroupThatMakesIt) {
  runJob(orderJob(GetParam(), 4), [](Rank& rank) {
    for (int blocking = 0; blocking < 4; ++blocking) {
      std::array<ncclConfig_t, 2> configs{nonBlocking(), nonBlocking()};
      configs[0].blocking = blocking % 2;
      configs[1].blocking = blocking / 2;
      ncclComm_t parent = nullptr;
      expectAccepted(ncclCommInitRankConfig(&parent, 4, rank.freshId(), rank.rank, configs.data()));
      if (rank.rank != 0) {
        const Array<int32_t> sum(rank, 4, 1);
        ncclComm_t child = nullptr;
        ncclComm_t grandchild = nullptr;
        int excluded = 0;
        ncclGroupStart();
        expectAccepted(ncclCommShrink(parent, &excluded, 1, &child, &configs[1], 0));
        expectAccepted(ncclCommSplit(child, 0, -rank.rank, &grandchild, nullptr));
        EXPECT_OK(ncclAllReduce(sum.data(), sum.data(), 4, ncclInt32, ncclSum, child, rank.stream));
        expectAccepted(ncclGroupEnd());
        EXPECT_THAT(sum.values(), testing::Each(3));
        expectMembersAndDestroy(rank, child, {1, 2, 3});
        expectMembersAndDestroy(rank, grandchild, {3, 2, 1});
      }
      rank.barrier();
      EXPECT_OK(ncclCommDestroy(parent));
    }
  });
}

TEST_P(SetupOrder, OneThreadSplitsAndEndsAllItsRanksInOneGroup) {
  runJob(orderJob(GetParam(), 1), [](Rank& rank) {
    constexpr int kRanks = 4;
    for (const char* blocking : {"1", "0"}) {
      rank.setEnvironment({{"NCCL_COMM_BLOCKING", blocking}});
      std::array<ncclComm_t, kRanks> parents{};
      std::array<std::array<ncclComm_t, kRanks>, 2> children{};
      const std::array<int, kRanks> devices{};
      expectAccepted(ncclCommInitAll(parents.data(), kRanks, devices.data()));
      const Array<int32_t> sums(rank, {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3});
      const auto sumAndEnd = [&](ncclComm_t comm, int index) {
        EXPECT_OK(ncclAllReduce(sums.at(index), sums.at(index), 1, ncclInt32, ncclSum, comm, rank.stream));
        expectAccepted(ncclCommFinalize(comm));
        EXPECT_OK(ncclCommDestroy(comm));
      };
      ncclGroupStart();
      for (int own = 0; own < kRanks; ++own) {
        expectAccepted(ncclCommSplit(parents[own], own / 2, 0, &children[0][own], nullptr));
        expectAccepted(ncclCommSplit(parents[own], own % 2, 0, &children[1][own], nullptr));
        sumAndEnd(parents[own], own);
      }
      expectAccepted(ncclGroupEnd());
      for (int child = 0; child < 2; ++child) {
        ncclGroupStart();
        for (int own = 0; own < kRanks; ++own) sumAndEnd(children[child][own], (child + 1) * kRanks + own);
        expectAccepted(ncclGroupEnd());
      }
      EXPECT_THAT(sums.values(), testing::ElementsAre(6, 6, 6, 6, 1, 1, 5, 5, 2, 4, 2, 4));
    }
  });
}

TEST(SetupOrders, AFinalizeInARefusedGroupHasNotHappened) {
  runConnected({.ranks = 2}, [](Rank&, ncclComm_t comm) {
    ncclGroupStart();
    EXPECT_OK(ncclCommFinalize(comm));
    EXPECT_EQ(ncclSend(nullptr, 1, ncclInt32, 7, comm, nullptr), ncclInvalidArgument);
    EXPECT_EQ(ncclGroupEnd(), ncclInvalidArgument);
    EXPECT_OK(ncclCommFinalize(comm));
  });
}

// Scenario 44.
TEST_P(SetupOrder, AScalableInitTakesIdsThatAreEqual) {
  const ReservedPort port;
  runJob({GetParam(), 3}, [&](Rank& rank) {
    for (const Environment& environment : {port.asCommId(), Environment()}) {
      rank.setEnvironment(environment);
      std::array ids{rank.freshId(), ncclUniqueId{}};
      ids[1] = environment.empty() ? ids[0] : rank.freshId();
      if (rank.rank == 1) usleep(50'000);  // The root is listening by then.
      ncclComm_t comm = nullptr;
      ASSERT_OK(ncclCommInitRankScalable(&comm, 3, rank.rank, 2, ids.data(), nullptr));
      expectMembersAndDestroy(rank, comm, {0, 1, 2});
    }
  });
}

TEST(SetupOrders, InitsAtOneFixedRootMeetInTheOrderOfTheCalls) {
  const ReservedPort port;
  runJob({.ranks = 3, .environment = port.asCommId()}, [](Rank& rank) {
    ncclUniqueId id;
    ASSERT_OK(ncclGetUniqueId(&id));
    std::array<ncclComm_t, 3> comms{};
    ncclGroupStart();
    for (ncclComm_t& comm : comms) EXPECT_OK(ncclCommInitRank(&comm, 3, id, rank.rank));
    ASSERT_OK(ncclGroupEnd());
    for (ncclComm_t comm : comms) expectMembersAndDestroy(rank, comm, {0, 1, 2});
  });
}

/// Rank 1 receives a message that is too large to leave by itself, and only then splits.
void expectSendBeforeSplit(Rank& rank, ncclComm_t comm, const std::function<void()>& before,
                           const std::function<void()>& endGroup) {
  constexpr size_t kCount = 4'000'000;
  const Array<int32_t> message(rank, kCount, rank.rank == 0 ? 7 : 0);
  ncclComm_t child = nullptr;
  if (rank.rank == 0) ncclGroupStart();
  before();
  EXPECT_OK(rank.rank == 0 ? ncclSend(message.data(), kCount, ncclInt32, 1, comm, rank.stream)
                           : ncclRecv(message.data(), kCount, ncclInt32, 0, comm, rank.stream));
  if (rank.rank == 1) rank.synchronize();
  EXPECT_OK(ncclCommSplit(comm, 0, 0, &child, nullptr));
  if (rank.rank == 0) endGroup();
  EXPECT_TRUE(message.values() == std::vector<int32_t>(kCount, 7));
  expectMembersAndDestroy(rank, child, {0, 1});
}

TEST_P(SetupOrder, ASendBetweenTwoSplitsMeetsTheSameCallsMadeOneByOne) {
  runConnected(orderJob(GetParam(), 2), [](Rank& rank, ncclComm_t comm) {
    ncclComm_t first = nullptr;
    expectSendBeforeSplit(
        rank, comm, [&] { EXPECT_OK(ncclCommSplit(comm, 0, 0, &first, nullptr)); }, [] { EXPECT_OK(ncclGroupEnd()); });
    expectMembersAndDestroy(rank, first, {0, 1});
  });
}

TEST_P(SetupOrder, AGroupWithCallsOnACpuTooMeetsTheSameCallsMadeOneByOne) {
  runConnected(orderJob(GetParam(), 2), [](Rank& rank, ncclComm_t comm) {
    rank.setEnvironment({{"BRAID_DEVICE", "cpu"}});
    ncclComm_t onCpu = rank.connect();
    rank.setEnvironment({{"BRAID_DEVICE", rank.onGpu ? "gpu" : "cpu"}});
    int32_t sum = 1;
    expectSendBeforeSplit(
        rank, comm, [&] { EXPECT_OK(ncclAllReduce(&sum, &sum, 1, ncclInt32, ncclSum, onCpu, nullptr)); },
        [] { EXPECT_OK(ncclGroupEnd()); });
    EXPECT_EQ(sum, 2);
    EXPECT_OK(ncclCommDestroy(onCpu));
  });
}

TEST(SetupOrders, AnAsynchronousGroupsCallsDoNotWaitForItsLaterSplit) {
  runConnected(orderJob(Device::cpu, 2), [](Rank& rank, ncclComm_t comm) {
    expectSendBeforeSplit(
        rank, comm, [] {},
        [] {
          braidRequest_t request = nullptr;
          ASSERT_OK(braidGroupEndAsync(&request));
          EXPECT_OK(braidRequestWait(request, INFINITY));
          braidRequestFree(request);
        });
  });
}

TEST(SetupOrders, ASplitDoesNotWaitForTheEarlierCallsOfItsAsynchronousGroup) {
  runConnected(orderJob(Device::cpu, 2), [](Rank& rank, ncclComm_t comm) {
    int32_t message = rank.rank;
    ncclComm_t child = nullptr;
    if (rank.rank == 0) {
      ncclGroupStart();
      EXPECT_OK(ncclRecv(&message, 1, ncclInt32, 1, comm, nullptr));
    }
    EXPECT_OK(ncclCommSplit(comm, 0, 0, &child, nullptr));
    EXPECT_OK(rank.rank == 0 ? braidGroupEndAsync(nullptr) : ncclSend(&message, 1, ncclInt32, 0, comm, nullptr));
    EXPECT_EQ(message, 1);
    expectMembersAndDestroy(rank, child, {0, 1});
  });
}

TEST(SetupOrders, ANonBlockingSplitDoesNotWaitForALaterAsynchronousCall) {
  runJob(orderJob(Device::cpu, 2), [](Rank& rank) {
    ncclComm_t comm = nullptr;
    ncclConfig_t config = nonBlocking();
    expectAccepted(ncclCommInitRankConfig(&comm, 2, rank.freshId(), rank.rank, &config));
    ASSERT_OK(settle(comm));
    int32_t sum = 1;
    const auto addUp = [&] { EXPECT_OK(braidAllReduceAsync(&sum, &sum, 1, ncclInt32, ncclSum, comm, nullptr)); };
    addUp();
    for (int round = 0; round < 10 && !testing::Test::HasFailure(); ++round) {
      ncclComm_t child = nullptr;
      expectAccepted(ncclCommSplit(comm, 0, 0, &child, nullptr));
      EXPECT_OK(rank.rank == 1 ? settle(comm) : ncclSuccess);
      addUp();
      EXPECT_OK(settle(comm));
      expectMembersAndDestroy(rank, child, {0, 1});
    }
    EXPECT_EQ(sum, 1 << 11);
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

}  // namespace
}  // namespace braid::test
