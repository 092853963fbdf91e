// Calls that differ between ranks: each ends in an error, never in a hang or a wrong result.
#include "support/faults.hpp"

namespace braid::test {
namespace {

using Failure = OnEachDevice;  // failure_test.cpp instantiates the suite.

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

}  // namespace
}  // namespace braid::test
