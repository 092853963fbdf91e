// Lone calls take short cuts that grouped calls do not: cached plans, and on CPUs a faster path over the same links.
#include <unistd.h>

#include <list>

#include "support/operation.hpp"

namespace braid::test {
namespace {

using LoneCalls = OnEachDevice;
ON_EACH_DEVICE(LoneCalls);

TEST_P(LoneCalls, CallsOfOneCountKeepTheirOwnArguments) {
  runConnected({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    // Each call differs from the one before in one argument, or only in its buffers, which all stay alive.
    const std::vector<Recipe> recipes{{},
                                      {},
                                      {.op = ncclMax},
                                      {.type = ncclInt32, .op = ncclMax},
                                      {.type = ncclInt32, .op = ncclMax, .inPlace = true},
                                      {.kind = Kind::reduce},
                                      {.kind = Kind::reduce, .root = 2},
                                      {.kind = Kind::broadcast, .root = 2},
                                      {.kind = Kind::broadcast, .root = 1}};
    std::list<Operation> operations;
    for (size_t count = 1; count <= 20; ++count) {
      for (Recipe recipe : recipes) {
        recipe.count = count;
        recipe.seed = operations.size();
        ASSERT_OK(operations.emplace_back(rank, recipe).enqueue(comm, rank.stream));
      }
    }
    rank.synchronize();
    for (const Operation& operation : operations) operation.check();
  });
}

// On a GPU the group's calls run side by side as lone calls would, in several launches that leave some channels idle.
TEST_P(LoneCalls, AGroupHoldsMoreSmallCallsThanThereAreChannels) {
  runJob({GetParam(), 3}, [](Rank& rank) {
    std::mt19937_64 random(1);
    for (const char* channels : {"5", "32"}) {
      rank.setEnvironment({{"NCCL_MAX_CTAS", channels}});
      ncclComm_t comm = rank.connect();
      for (const size_t bytes : {256, 8192, 300'000}) {
        std::list<Operation> operations;
        for (int call = 0; call < 100; ++call)
          operations.emplace_back(rank, Recipe::random(random, rank.size, bytes, false));
        ASSERT_OK(ncclGroupStart());
        for (const Operation& operation : operations) ASSERT_OK(operation.enqueue(comm, rank.stream));
        ASSERT_OK(rank.outcome(ncclGroupEnd(), comm));
        for (const Operation& operation : operations) operation.check();
      }
      EXPECT_OK(ncclCommDestroy(comm));
    }
  });
}

/// An all-reduce lets the root infer its credits. The root then runs ahead by more broadcasts than a link has slots.
void runAheadOfALateRank(Rank& rank, ncclComm_t comm, size_t count, bool groupsEachCall) {
  constexpr int kBroadcasts = 40;
  std::list<Operation> operations;
  for (int call = 0; call < 3 * kBroadcasts; ++call) {
    const Kind kind = call % kBroadcasts == 0 ? Kind::allReduce : Kind::broadcast;
    operations.emplace_back(rank, Recipe{.kind = kind, .type = ncclInt32, .count = count, .seed = operations.size()});
  }
  int call = 0;
  for (const Operation& operation : operations) {
    if (call++ % kBroadcasts == 1 && rank.rank == 1) usleep(2000);
    if (groupsEachCall) {
      ASSERT_OK(ncclGroupStart());
    }
    ASSERT_OK(operation.enqueue(comm, rank.stream));
    if (groupsEachCall) {
      ASSERT_OK(ncclGroupEnd());
    }
  }
  for (const Operation& operation : operations) operation.check();
}

TEST(LoneCallsCpu, TheyMatchGroupedCallsAndNeverOverrunALateRank) {
  for (const int ranks : {2, 3}) {
    runJob({Device::cpu, ranks}, [](Rank& rank) {
      for (const char* algorithm : {"OneShot", "AllReduce:TwoShot"}) {
        for (const char* protocol : {"LL", "LL128", "Simple"}) {
          SCOPED_TRACE(testing::Message() << algorithm << ", " << protocol);
          rank.setEnvironment({{"NCCL_ALGO", algorithm}, {"NCCL_PROTO", protocol}});
          ncclComm_t comm = rank.connect();
          for (const int groupingRank : {-1, 0, 1}) runAheadOfALateRank(rank, comm, 33, rank.rank == groupingRank);
          EXPECT_OK(ncclCommDestroy(comm));
        }
      }
    });
  }
}

}  // namespace
}  // namespace braid::test
