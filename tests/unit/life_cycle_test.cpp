// The states of a communicator's life, and what each refuses.
#include "comm/life_cycle.hpp"

#include <gmock/gmock.h>

#include <thread>

namespace braid {
namespace {

auto refusesWith(ncclResult_t code, const char* cause) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::code, code), testing::Property(&Error::what, testing::StrEq(cause))));
}

TEST(LifeCycleState, AcceptsCallsFromInitUntilFinalizeHasRun) {
  LifeCycle life;
  const FirstError healthy;
  const auto call = [&] { life.requireOpen(healthy); };
  EXPECT_TRUE(life.isLive());
  EXPECT_THAT(call, refusesWith(ncclInvalidUsage, "the communicator's init has not finished"));
  life.finishInit();
  EXPECT_EQ(life.state(), LifeCycle::ready);
  EXPECT_NO_THROW(call());
  life.beginFinalize();
  EXPECT_EQ(life.state(), LifeCycle::finalizing);
  EXPECT_NO_THROW(call());
  life.finishFinalize();
  EXPECT_THAT(call, refusesWith(ncclInvalidUsage, "the communicator was finalized"));
  EXPECT_NO_THROW(life.requireInitialized(healthy));
  EXPECT_TRUE(life.isLive());
}

TEST(LifeCycleState, GivesTheCauseOfAFailedInit) {
  const LifeCycle life;
  FirstError failure;
  failure.set({ncclRemoteError, "rank 1 failed"});
  EXPECT_THAT([&] { life.requireInitialized(failure); }, refusesWith(ncclRemoteError, "rank 1 failed"));
  EXPECT_THAT([&] { life.requireOpen(failure); }, refusesWith(ncclRemoteError, "rank 1 failed"));
}

TEST(LifeCycleState, RemembersOneFinalizeDuringInit) {
  LifeCycle life;
  const auto finalize = [&] { life.beginFinalize(); };
  const auto isRefused = refusesWith(ncclInvalidArgument, "the communicator was finalized already");
  finalize();
  EXPECT_FALSE(life.isInitialized());
  EXPECT_THAT(finalize, isRefused);
  life.finishInit();
  EXPECT_EQ(life.state(), LifeCycle::finalizing);
  EXPECT_THAT(finalize, isRefused);
  life.finishFinalize();
  EXPECT_THAT(finalize, isRefused);
}

TEST(LifeCycleState, StaysClosed) {
  LifeCycle life;
  life.close();
  life.finishInit();
  life.beginFinalize();
  life.finishFinalize();
  EXPECT_FALSE(life.isLive());
  EXPECT_FALSE(life.isInitialized());
}

TEST(LifeCycleState, LosesNoTransitionThatRacesWithInit) {
  for (int round = 0; round < 200; ++round) {
    LifeCycle finalized;
    LifeCycle aborted;
    std::thread init([&] {
      finalized.finishInit();
      aborted.finishInit();
    });
    finalized.beginFinalize();
    aborted.close();
    init.join();
    ASSERT_EQ(finalized.state(), LifeCycle::finalizing);
    ASSERT_EQ(aborted.state(), LifeCycle::closed);
  }
}

}  // namespace
}  // namespace braid
