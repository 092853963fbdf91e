// Stall reports, timeouts, the log's subsystems and the timeline; and sums that do not depend on timing.
#include <braid.h>

#include <csignal>
#include <random>
#include <thread>

#include "support/faults.hpp"

namespace braid::test {
namespace {

using Diagnostics = OnEachDevice;
ON_EACH_DEVICE(Diagnostics);

TEST_P(Diagnostics, ARankStoppedAbruptlyIsReportedOnceAndIsNotDead) {
  const ScratchFile log;
  const Environment settings{{"BRAID_STALL_WARN", "0.5"},
                             {"BRAID_PEER_TIMEOUT", "1"},
                             {"NCCL_DEBUG", "WARN"},
                             {"NCCL_DEBUG_FILE", log.path()}};
  runConnected({GetParam(), 4, false, settings}, [&](Rank& rank, ncclComm_t comm) {
    const Array<int32_t> process(rank, 1, getpid());
    ASSERT_OK(ncclBcast(process.data(), 1, ncclInt32, 2, comm, rank.stream));
    const pid_t stopped = process.values().front();
    const Array<float> buffer(rank, 1000, 1);
    rank.barrier();
    std::jthread waker;
    if (rank.rank == 2) raise(SIGSTOP);
    if (rank.rank == 0) {
      waker = std::jthread([&] {
        EXPECT_TRUE(becomesTrue([&] { return log.count("is stalled") > 0; }));
        usleep(1'200'000);
        kill(stopped, SIGCONT);
      });
    }
    EXPECT_OK(rank.outcome(sumFloats(rank, comm, buffer, 1000), comm));
    EXPECT_THAT(buffer.values(), testing::Each(4));
  });
  EXPECT_EQ(log.count("is stalled"), 1) << log.contents();
  EXPECT_THAT(log.contents(),
              testing::ContainsRegex("call 2, AllReduce.count=1000, float32, sum., has waited [0-9]+ s; "
                                     "rank 2 has not reached it.*process [0-9]+. does not answer"));
}

TEST_P(Diagnostics, ATimeoutSaysWhoIsMissing) {
  runJob({GetParam(), 3, false, {{"BRAID_TIMEOUT", "0.5"}}}, [](Rank& rank) {
    const Array<float> buffer(rank, 4, 1);
    const auto expectTimeout = [&](const std::function<ncclResult_t(ncclComm_t)>& call, const std::string& pattern) {
      ncclComm_t comm = rank.connect();
      rank.barrier();
      if (rank.rank != 1) {
        EXPECT_ERROR(rank.outcome(call(comm), comm), ncclRemoteError, "timed out after 0.5 s (BRAID_TIMEOUT)");
        EXPECT_THAT(ncclGetLastError(nullptr), testing::ContainsRegex(pattern));
      }
      rank.barrier();
      EXPECT_TRUE(becomesTrue([&] { return stateOf(comm) == ncclRemoteError; }));
      EXPECT_OK(ncclCommDestroy(comm));
    };
    expectTimeout([&](ncclComm_t comm) { return sumFloats(rank, comm, buffer, 4); },
                  "call 1, AllReduce.*rank 1 has not reached it");
    expectTimeout(
        [&](ncclComm_t comm) { return ncclRecv(buffer.data(), 4, ncclFloat, 2 - rank.rank, comm, rank.stream); },
        "to receive from rank . .latest: Recv.count=4.*they wait for each other");
    ncclComm_t child = nullptr;
    expectTimeout([&](ncclComm_t comm) { return ncclCommSplit(comm, 0, 0, &child, nullptr); },
                  "for all ranks to meet in ncclCommSplit.*rank 1 has not reached it");
  });
}

TEST(Stalls, ManyShortWaitsAreNoStall) {
  runConnected({.ranks = 2, .environment = {{"BRAID_TIMEOUT", "1.5"}}}, [](Rank& rank, ncclComm_t comm) {
    float value = 0;
    for (int message = 0; message < 20; ++message) {
      if (rank.rank == 0) usleep(100'000);
      ASSERT_OK(rank.rank == 0 ? ncclSend(&value, 1, ncclFloat, 1, comm, nullptr)
                               : ncclRecv(&value, 1, ncclFloat, 0, comm, nullptr));
    }
  });
}

TEST_P(Diagnostics, TheLogTakesSubsystemsAndSaysWhoCameLast) {
  const ScratchFile log;
  const Environment settings{{"NCCL_DEBUG", "sync, Credit"}, {"NCCL_DEBUG_FILE", log.path()}};
  runConnected({GetParam(), 3, false, settings}, [](Rank& rank, ncclComm_t comm) {
    const size_t count = (rank.onGpu ? 8 : 2) << 20;
    const Array<float> buffer(rank, count, 1);
    rank.barrier();
    if (rank.rank == 1) usleep(500'000);
    EXPECT_OK(sumFloats(rank, comm, buffer, 4));
    // A receiver that is late keeps its sender waiting for credits.
    if (rank.rank == 2) usleep(700'000);
    if (rank.rank == 1) return;
    EXPECT_OK(rank.rank == 0 ? ncclSend(buffer.data(), count, ncclFloat, 2, comm, rank.stream)
                             : ncclRecv(buffer.data(), count, ncclFloat, 0, comm, rank.stream));
    rank.synchronize();
  });
  EXPECT_EQ(log.count("came last"), 1) << log.contents();
  EXPECT_THAT(log.contents(), testing::HasSubstr("rank 1 came last to AllReduce(count=4, float32, sum)"));
  EXPECT_THAT(log.contents(),
              testing::ContainsRegex("rank 0 sent (8|32) MiB to rank 2 in all and waited [1-9][0-9]+\\."));
  EXPECT_EQ(log.count("is ready in job"), 0) << "INIT was not asked for";
}

TEST(Subsystems, RanksOfOneThreadPassTheSyncBarrier) {
  const ScratchFile log;
  runJob({.ranks = 1, .environment = {{"NCCL_DEBUG_FILE", log.path()}}}, [](Rank& rank) {
    std::array<ncclComm_t, 2> comms{};
    for (const char* debug : {"ALL", "INIT,GRAPH,SYNC"}) {
      rank.setEnvironment({{"NCCL_DEBUG", debug}});
      ASSERT_OK(ncclCommInitAll(comms.data(), 2, nullptr));
      std::array<float, 2> values{1, 2};
      ncclGroupStart();
      for (const int i : {0, 1}) ncclAllReduce(&values[i], &values[i], 1, ncclFloat, ncclSum, comms[i], nullptr);
      EXPECT_OK(ncclGroupEnd());
      EXPECT_THAT(values, testing::Each(3));
      for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
    }
  });
  EXPECT_EQ(log.count("is ready in job"), 4);
  EXPECT_EQ(log.count("came last"), 1) << "ALL must not turn the SYNC barrier on";
}

TEST_P(Diagnostics, AllRanksShareOneTimelineAndOtherFilesAreLeftAlone) {
  const ScratchFile trace;
  const ScratchFile notes;
  std::ofstream(notes.path()) << "my notes\n";
  runJob({GetParam(), 2}, [&](Rank& rank) {
    rank.setEnvironment({{"BRAID_TRACE", trace.path()}});
    ncclComm_t comm = rank.connect();
    const Array<float> buffer(rank, 8, 1);
    for (int call = 0; call < 3; ++call) EXPECT_OK(sumFloats(rank, comm, buffer, 4));
    ncclGroupStart();
    ncclSend(buffer.at(0), 4, ncclFloat, 1 - rank.rank, comm, rank.stream);
    ncclRecv(buffer.at(4), 4, ncclFloat, 1 - rank.rank, comm, rank.stream);
    EXPECT_OK(rank.outcome(ncclGroupEnd(), comm));
    EXPECT_OK(ncclCommDestroy(comm));
    rank.setEnvironment({{"BRAID_TRACE", notes.path()}});
    EXPECT_NE(ncclCommInitRank(&comm, 2, rank.freshId(), rank.rank), ncclSuccess);
    EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("holds something other than a timeline"));
  });
  EXPECT_EQ(trace.count(R"("name":"AllReduce")"), 6);
  EXPECT_EQ(trace.count(R"("name":"Group")"), 2);
  EXPECT_EQ(trace.count("\n]\n"), 1);
  EXPECT_EQ(notes.contents(), "my notes\n");
}

TEST(Timeline, ItHasAsynchronousCallsAndTaggedMessagesButNoAgreement) {
  const ScratchFile trace;
  runConnected({.environment = {{"BRAID_TRACE", trace.path()}}}, [](Rank& rank, ncclComm_t comm) {
    ncclComm_t mail = rank.connect();
    int number = 1;
    EXPECT_OK(braidAllReduceAsync(&number, &number, 1, ncclInt, ncclSum, comm, nullptr));
    EXPECT_OK(rank.rank == 0 ? braidSendTagged(&number, sizeof number, 1, -7, mail, nullptr)
                             : braidRecvTagged(&number, sizeof number, BRAID_ANY_PEER, -7, mail, nullptr));
    EXPECT_OK(ncclCommDestroy(mail));
  });
  EXPECT_EQ(trace.count(R"("name":"AllReduce")"), 2);
  EXPECT_EQ(trace.count(R"("name":"SendTagged")"), 1);
  EXPECT_EQ(trace.count(R"({"bytes":4,"peer":0,"tag":-7})"), 1);
}

TEST(Subsystems, AsynchronousCallsPassTheSyncBarrierAsBlockingOnesDo) {
  const ScratchFile log;
  const Environment settings{{"NCCL_DEBUG", "SYNC"}, {"NCCL_DEBUG_FILE", log.path()}, {"BRAID_TIMEOUT", "30"}};
  runConnected({.environment = settings}, [](Rank& rank, ncclComm_t comm) {
    int number = rank.rank + 1;
    ncclGroupStart();
    ncclBcast(&number, 1, ncclInt, 1, comm, nullptr);
    EXPECT_OK(rank.rank == 0 ? braidGroupEndAsync(nullptr) : ncclGroupEnd());
    EXPECT_OK(braidAllReduceAsync(&number, &number, 1, ncclInt, ncclSum, comm, nullptr));
    EXPECT_EQ(number, 4);
  });
  EXPECT_EQ(log.count("came last"), 2) << log.contents();
}

TEST_P(Diagnostics, SumsDoNotDependOnSizeOffsetOrTiming) {
  runConnected({GetParam(), 4, false, {{"BRAID_DETERMINISTIC", "1"}}}, [](Rank& rank, ncclComm_t comm) {
    std::mt19937 random(rank.rank);
    std::vector<float> terms(1000);
    for (float& term : terms) term = std::normal_distribution<float>()(random);
    const size_t largest = size_t{1} << (rank.onGpu || getenv("BRAID_TEST_LARGE") != nullptr ? 26 : 19);
    const Memory buffer(rank, largest * sizeof(float));
    const std::vector<std::byte> zeros(size_t{1} << 20);
    for (size_t offset = 0; offset < buffer.size(); offset += zeros.size()) buffer.write(offset, zeros);

    const Array<float> all(rank, 4 * terms.size(), 0);
    all.write(rank.rank * terms.size() * sizeof(float), std::as_bytes(std::span(terms)));
    ASSERT_OK(ncclAllGather(all.at(rank.rank * terms.size()), all.data(), terms.size(), ncclFloat, comm, rank.stream));
    const std::vector<float> each = all.values();
    std::vector<float> expected(terms.size());
    for (size_t i = 0; i < terms.size(); ++i)
      expected[i] = (each[i] + each[1000 + i]) + (each[2000 + i] + each[3000 + i]);

    for (size_t run = 0; run < 20; ++run) {
      const size_t count = run % 5 == 4 ? largest : run % 5 == 0 ? terms.size() : size_t{1} << 18;
      const size_t offset = (count - terms.size()) * run / 19 * sizeof(float);
      buffer.write(offset, std::as_bytes(std::span(terms)));
      usleep(random() % 2000);
      ASSERT_OK(sumFloats(rank, comm, buffer, count));
      std::vector<float> sums(terms.size());
      buffer.read(offset, std::as_writable_bytes(std::span(sums)));
      EXPECT_TRUE(sums == expected) << "count " << count << ", offset " << offset;
    }
  });
}

}  // namespace
}  // namespace braid::test
