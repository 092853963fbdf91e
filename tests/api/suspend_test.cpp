// ncclCommSuspend, ncclCommResume and ncclCommMemStats. tests/simulated checks what they do to a GPU's memory.
#include <braid.h>

#include <fstream>
#include <thread>

#include "support/hosts.hpp"
#include "support/operation.hpp"

namespace braid::test {
namespace {

class Suspend : public OnEachDevice {};
ON_EACH_DEVICE(Suspend);

constexpr const char* kIsSuspended = "the communicator is suspended; call ncclCommResume first";

uint64_t statisticOf(ncclComm_t comm, ncclCommMemStat_t which) {
  uint64_t value = 0;
  EXPECT_OK(ncclCommMemStats(comm, which, &value));
  return value;
}

/// The resident pages of this process's mappings of Braid's shared memory.
int64_t residentSharedKibibytes() {
  std::ifstream maps("/proc/self/smaps");
  int64_t sum = 0;
  bool isBraids = false;
  for (std::string line; std::getline(maps, line);) {
    isBraids |= line.find("memfd:braid") != std::string::npos;
    if (line.starts_with("Rss:") && std::exchange(isBraids, false)) sum += std::stol(line.substr(4));
  }
  return sum;
}

TEST_P(Suspend, CallsAndUnreceivedSendsGoOnAfterEachResume) {
  runJob({.device = GetParam(), .ranks = 3}, [](Rank& rank) {
    for (const char* layout : {"aaa", "aab"}) {
      runWith(rank, onHost(rank, layout), [&](ncclComm_t comm) {
        for (int round = 0; round < 3; ++round) {
          runRandomOperations(rank, comm, round, 2, 1 << 18, false);
          const Array<int> message(rank, 2000, 10 * round + rank.rank);
          const int sender = (rank.rank + 2) % 3;
          ASSERT_OK(ncclSend(message.data(), 2000, ncclInt, (rank.rank + 1) % 3, comm, rank.stream));
          ASSERT_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
          EXPECT_EQ(statisticOf(comm, ncclStatGpuMemSuspended), 1);
          ASSERT_OK(ncclCommResume(comm));
          EXPECT_EQ(statisticOf(comm, ncclStatGpuMemSuspended), 0);
          ASSERT_OK(rank.outcome(ncclRecv(message.data(), 2000, ncclInt, sender, comm, rank.stream), comm));
          EXPECT_THAT(message.values(), testing::Each(10 * round + sender));
        }
        expectWorking(rank, comm);
      });
    }
  });
}

TEST_P(Suspend, CallsMeanwhileAreRefusedByName) {
  runConnected({.device = GetParam(), .ranks = 2}, [](Rank& rank, ncclComm_t comm) {
    const Array<int> data(rank, 4, 1);
    uint64_t value = 0;
    EXPECT_ERROR(ncclCommSuspend(comm, 2), ncclInvalidArgument, "flags is 2");
    EXPECT_ERROR(ncclCommMemStats(comm, ncclCommMemStat_t{4}, &value), ncclInvalidArgument, "not a memory statistic");
    EXPECT_ERROR(ncclCommMemStats(comm, ncclStatGpuMemTotal, nullptr), ncclInvalidArgument, "value is NULL");
    EXPECT_OK(ncclCommSuspend(comm, 0));
    EXPECT_ERROR(ncclCommResume(comm), ncclInvalidUsage, "ncclCommResume: the communicator is not suspended");
    const auto sumLater = [&] {
      return braidAllReduceAsync(data.data(), data.data(), 4, ncclInt, ncclSum, comm, nullptr);
    };
    EXPECT_OK(rank.onGpu ? ncclSuccess : sumLater());

    ASSERT_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    EXPECT_ERROR(ncclAllReduce(data.data(), data.data(), 4, ncclInt, ncclSum, comm, rank.stream), ncclInvalidUsage,
                 std::string("ncclAllReduce: ") + kIsSuspended);
    EXPECT_ERROR(ncclSend(data.data(), 4, ncclInt, 1 - rank.rank, comm, rank.stream), ncclInvalidUsage, kIsSuspended);
    EXPECT_ERROR(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, kIsSuspended);
    ncclWindow_t window = nullptr;
    EXPECT_ERROR(ncclCommWindowRegister(comm, data.data(), 16, &window, 0), ncclInvalidUsage, kIsSuspended);
    void* handle = nullptr;
    EXPECT_OK(ncclCommRegister(comm, data.data(), 16, &handle));
    if (!rank.onGpu) EXPECT_ERROR(sumLater(), ncclInvalidUsage, kIsSuspended);
    ASSERT_OK(ncclCommResume(comm));
    expectWorking(rank, comm);
  });
}

TEST_P(Suspend, ASuspendedCommunicatorCanShrinkAndEnd) {
  runJob({.device = GetParam(), .ranks = 3}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    expectWorking(rank, comm);
    ASSERT_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    if (rank.rank == 2) {
      EXPECT_OK(ncclCommAbort(comm));
      return;
    }
    ncclComm_t child = nullptr;
    ASSERT_OK(ncclCommShrink(comm, std::array{2}.data(), 1, &child, nullptr, NCCL_SHRINK_DEFAULT));
    EXPECT_OK(rank.rank == 0 ? ncclCommFinalize(comm) : ncclSuccess);
    EXPECT_OK(ncclCommDestroy(comm));
    EXPECT_OK(rank.outcome(braidBarrier(child, rank.stream), child));
    EXPECT_OK(ncclCommDestroy(child));
  });
}

TEST_P(Suspend, APeerThatNeverCallsIsNamedAndTheWaitCanBeAborted) {
  runJob({.device = GetParam(), .ranks = 2}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    EXPECT_OK(braidCommSetTimeout(comm, 0.1));
    if (rank.rank == 0)
      EXPECT_ERROR(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclRemoteError, "rank 1 has not reached");
    rank.barrier();
    EXPECT_OK(ncclCommAbort(comm));

    comm = rank.connect();
    ASSERT_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    if (rank.rank == 0) {
      const std::jthread aborter([&] {
        usleep(50'000);
        EXPECT_OK(ncclCommAbort(comm));
      });
      EXPECT_NE(ncclCommResume(comm), ncclSuccess);
    }
    rank.barrier();
    EXPECT_OK(ncclCommDestroy(rank.rank == 0 ? nullptr : comm));
  });
}

TEST(SuspendOnCpus, APeerThatDiesIsNamed) {
  for (const bool whileSuspended : {false, true}) {
    runJob({.ranks = 3}, [&](Rank& rank) {
      ncclComm_t comm = rank.connect();
      EXPECT_OK(whileSuspended ? ncclCommSuspend(comm, NCCL_SUSPEND_MEM) : ncclSuccess);
      rank.barrier();
      if (rank.rank == 1) Rank::die();
      EXPECT_ERROR(whileSuspended ? ncclCommResume(comm) : ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclRemoteError,
                   "rank 1 (host");
      EXPECT_OK(ncclCommDestroy(comm));
    });
  }
}

TEST_P(Suspend, ACollectiveThatWaitsForASuspendingRankIsAMismatch) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    const Array<int> value(rank, 1, 1);
    const auto sum = [&] {
      return rank.outcome(ncclAllReduce(value.data(), value.data(), 1, ncclInt, ncclSum, comm, rank.stream), comm);
    };
    ASSERT_OK(sum());
    EXPECT_ERROR(rank.rank == 1 ? sum() : ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage,
                 "call 2 differs: rank 1 made a collective; rank 0 called ncclCommSuspend");
    EXPECT_OK(ncclCommAbort(comm));
  });
}

TEST(SuspendOnCpus, ACollectiveThatOnlyOneRankHasMadeIsAMismatch) {
  runConnected({.ranks = 2}, [](Rank& rank, ncclComm_t comm) {
    int value = 0;
    EXPECT_OK(rank.rank == 1 ? ncclBcast(&value, 1, ncclInt, 1, comm, nullptr) : ncclSuccess);
    EXPECT_ERROR(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage,
                 "call 1 differs: rank 1 made a collective; rank 0 called ncclCommSuspend");
  });
}

TEST(SuspendOnCpus, SlotsAreFreedUnlessZeroIsAboutToBeAFlag) {
  runJob({.ranks = 2}, [](Rank& rank) {
    for (const uint64_t first : {uint64_t{0}, (uint64_t{1} << 32) - 256}) {
      runWith(rank, {{"BRAID_FIRST_SEQUENCE", std::to_string(first)}}, [&](ncclComm_t comm) {
        const Array<int> data(rank, 1 << 20, 0);
        ASSERT_OK(ncclAllReduce(data.data(), data.data(), 1 << 20, ncclInt, ncclSum, comm, nullptr));
        rank.barrier();
        const int64_t before = residentSharedKibibytes();
        const uint64_t suspendable = statisticOf(comm, ncclStatGpuMemSuspend);
        EXPECT_EQ(suspendable + statisticOf(comm, ncclStatGpuMemPersist), statisticOf(comm, ncclStatGpuMemTotal));
        EXPECT_GE(2 * suspendable, before * 1024 - (256 << 10));
        ASSERT_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
        rank.barrier();
        EXPECT_GT(before, 1024);
        EXPECT_EQ(residentSharedKibibytes() < before / 4, first == 0);
        ASSERT_OK(ncclCommResume(comm));
        for (int call = 0; call < 300; ++call) expectWorking(rank, comm);
      });
    }
  });
}

TEST(SuspendOnCpus, OneThreadNeedsAGroupOrNonBlockingCommunicators) {
  runJob({.ranks = 1}, [](Rank& rank) {
    std::array<ncclComm_t, 2> comms{};
    std::array values{1, 2};
    const ncclUniqueId id = rank.freshId();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    for (int own = 0; own < 2; ++own)
      EXPECT_EQ(ncclCommInitRankConfig(&comms[own], 2, id, own, &config), ncclInProgress);
    for (ncclComm_t comm : comms) EXPECT_EQ(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInProgress);
    for (ncclComm_t comm : comms) EXPECT_ERROR(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, kIsSuspended);
    for (ncclComm_t comm : comms) EXPECT_EQ(ncclCommResume(comm), ncclInProgress);
    for (const bool resumes : {false, true}) {
      EXPECT_OK(ncclGroupStart());
      for (int own = 0; own < 2; ++own) {
        EXPECT_OK(resumes ? ncclCommResume(comms[own]) : ncclSuccess);
        EXPECT_OK(ncclAllReduce(&values[own], &values[own], 1, ncclInt, ncclSum, comms[own], nullptr));
        EXPECT_EQ(ncclCommSuspend(comms[own], NCCL_SUSPEND_MEM), ncclInProgress);
      }
      EXPECT_EQ(ncclGroupEnd(), ncclInProgress) << ncclGetLastError(nullptr);
      for (ncclComm_t comm : comms) EXPECT_EQ(statisticOf(comm, ncclStatGpuMemSuspended), 1);
    }
    EXPECT_THAT(values, testing::Each(6));
    for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST(SuspendOnCpus, APeerThatHasRevokedIsNamedAndCanStillSplit) {
  for (const bool whileSuspended : {false, true}) {
    runJob({.ranks = 3, .environment = {{"BRAID_TIMEOUT", "30"}}}, [&](Rank& rank) {
      ncclComm_t comm = rank.connect();
      EXPECT_OK(whileSuspended ? ncclCommSuspend(comm, NCCL_SUSPEND_MEM) : ncclSuccess);
      if (rank.rank != 1) {
        EXPECT_ERROR(whileSuspended ? ncclCommResume(comm) : ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclRemoteError,
                     "while the others needed it");
        EXPECT_THAT(ncclGetLastError(nullptr), testing::ContainsRegex("rank 1 .* revoked"));
      }
      EXPECT_OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
      rank.barrier();
      ncclComm_t child = nullptr;
      if (!whileSuspended) {
        ASSERT_OK(ncclCommSplit(comm, 0, 0, &child, nullptr));
        expectWorking(rank, child);
      }
      for (ncclComm_t each : {child, comm}) EXPECT_OK(ncclCommDestroy(each));
    });
  }
}

}  // namespace
}  // namespace braid::test
