// Calls that differ, peers that leave, and aborts: each ends in an error, never in a hang or a wrong result.
#include <thread>

#include "support/memory.hpp"

namespace braid::test {
namespace {

using Failure = OnEachDevice;
ON_EACH_DEVICE(Failure);

constexpr float kUntouched = -5;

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
        EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("AllReduce(count="));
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
        // Two roots need nothing from each other, so it shows at the next call that does.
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

TEST_P(Failure, ASendAndItsReceiveMustHaveOneSize) {
  runConnected({GetParam(), 2}, [](Rank& rank, ncclComm_t comm) {
    const Array<float> buffer(rank, 4'000'000, rank.rank == 0 ? 1 : kUntouched);
    const ncclResult_t result = rank.rank == 0 ? ncclSend(buffer.data(), 4'000'000, ncclFloat, 1, comm, rank.stream)
                                               : ncclRecv(buffer.data(), 10, ncclFloat, 0, comm, rank.stream);
    EXPECT_ERROR(rank.outcome(result, comm), ncclInvalidUsage, "rank 0 sent 16000000 bytes; rank 1 expected 40");
    EXPECT_EQ(buffer.values()[10], rank.rank == 0 ? 1 : kUntouched);
  });
}

TEST_P(Failure, APeerThatIsGoneIsNamed) {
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
          const std::jthread aborter([&] {
            usleep(rank.onGpu ? 50'000 : 200'000);
            EXPECT_OK(ncclCommAbort(comm));
          });
          EXPECT_EQ(callAlone(rank, comm, buffer, kind), rank.onGpu ? ncclSuccess : ncclInvalidUsage)
              << protocol << kind;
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

}  // namespace
}  // namespace braid::test
