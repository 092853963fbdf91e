// What braid.h and braid.hpp add to NCCL's collectives: a barrier, uneven counts, bitwise operators, scalars and
// complex numbers.
#include <braid.hpp>
#include <numeric>

#include "support/faults.hpp"
#include "support/operation.hpp"

namespace braid::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Additions : public OnEachDevice {};
ON_EACH_DEVICE(Additions);

TEST_P(Additions, ABarrierWaitsForTheLastRank) {
  const ScratchFile arrivals;
  runConnected({GetParam(), 3}, [&](Rank& rank, ncclComm_t comm) {
    for (int late = 0; late < rank.size; ++late) {
      if (rank.rank == late) usleep(30'000);
      std::ofstream(arrivals.path(), std::ios::app) << std::to_string(late);
      ASSERT_OK(rank.outcome(braidBarrier(comm, rank.stream), comm));
      EXPECT_EQ(arrivals.count(std::to_string(late)), rank.size);
    }
  });
}

TEST_P(Additions, AllGatherAndReduceScatterTakeUnevenCounts) {
  runConnected({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    for (const auto& counts : std::vector<std::vector<size_t>>{{70'001, 0, 3}, {5, 5, 5}, {0, 0, 0}}) {
      const size_t start = std::accumulate(counts.begin(), counts.begin() + rank.rank, size_t{0});
      const size_t own = counts[rank.rank];
      std::vector<int> all(counts[0] + counts[1] + counts[2] + 1);  // The last element of each buffer is a guard.
      std::iota(all.begin(), all.end(), 1);
      all.back() = -1;
      std::vector<int> part(&all[start], &all[start] + own);
      part.push_back(-1);
      const Array<int> small(rank, part);
      const Array<int> whole(rank, all.size(), -1);
      ASSERT_OK(braidAllGatherv(small.data(), whole.data(), counts.data(), ncclInt, comm, rank.stream));
      EXPECT_TRUE(whole.values() == all);

      for (int& each : std::span(part).first(own)) each *= 3;
      ASSERT_OK(braidReduceScatterv(whole.data(), small.data(), counts.data(), ncclInt, ncclSum, comm, rank.stream));
      EXPECT_TRUE(small.values() == part);

      // In place, the two make an all-reduce.
      ASSERT_OK(ncclGroupStart());
      EXPECT_OK(braidReduceScatterv(whole.data(), whole.at(start), counts.data(), ncclInt, ncclSum, comm, rank.stream));
      EXPECT_OK(braidAllGatherv(whole.at(start), whole.data(), counts.data(), ncclInt, comm, rank.stream));
      ASSERT_OK(ncclGroupEnd());
      for (int& each : std::span(all).first(all.size() - 1)) each *= 3;
      EXPECT_TRUE(whole.values() == all);
    }
  });
}

TEST_P(Additions, AllToAllTakesUnevenCountsAndOffsets) {
  runConnected({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    const int me = rank.rank;
    const Array<int> in(rank, {10 * me + 1, 10 * me + 2, 10 * me + 3});
    const Array<int> out(rank, 7, -1);
    const std::array<size_t, 3> sent{0, 1, 2};
    const std::vector<size_t> received(3, me);
    const std::array<size_t, 3> backwards{5, 3, 0};
    ASSERT_OK(braidAlltoAllv(in.data(), sent.data(), nullptr, out.data(), received.data(), backwards.data(), ncclInt,
                             comm, rank.stream));
    const std::vector<std::vector<int>> expected{
        {-1, -1, -1, -1, -1, -1, -1}, {21, -1, -1, 11, -1, 1, -1}, {22, 23, -1, 12, 13, 2, 3}};
    EXPECT_EQ(out.values(), expected[me]);
  });
}

TEST(UnevenCounts, BadOnesAreRefusedAndUnequalOnesAreFound) {
  runConnected({}, [](Rank& rank, ncclComm_t comm) {
    std::array<int, 4> in{};
    std::array<int, 4> out{};
    const std::array<size_t, 2> counts{1, 2};
    const std::array<size_t, 2> huge{1, SIZE_MAX};
    const auto gather = [&](void* output, const size_t* given, ncclDataType_t type = ncclInt) {
      return braidAllGatherv(in.data(), output, given, type, comm, nullptr);
    };
    EXPECT_ERROR(gather(out.data(), nullptr), ncclInvalidArgument, "counts is NULL");
    EXPECT_ERROR(gather(out.data(), huge.data()), ncclInvalidArgument, "counts[1] is 18446744073709551615");
    EXPECT_ERROR(gather(out.data(), counts.data(), ncclNumTypes), ncclInvalidArgument, "not a data type");
    EXPECT_ERROR(gather(nullptr, counts.data()), ncclInvalidArgument, "recvbuff is NULL");
    ASSERT_OK(ncclGroupStart());
    EXPECT_ERROR(gather(nullptr, counts.data()), ncclInvalidArgument, "recvbuff is NULL");
    EXPECT_ERROR(ncclGroupEnd(), ncclInvalidArgument, "recvbuff is NULL");
    EXPECT_ERROR(braidAlltoAllv(in.data(), counts.data(), huge.data(), out.data(), counts.data(), nullptr, ncclInt,
                                comm, nullptr),
                 ncclInvalidArgument, "sendcounts[1] is 2, at offset");
    expectWorking(rank, comm);
    rank.barrier();

    const std::array<size_t, 2> own{1, rank.rank == 0 ? 2U : 3U};
    const ncclResult_t result = gather(out.data(), own.data());
    EXPECT_ERROR(result == ncclSuccess ? braidBarrier(comm, nullptr) : result, ncclInvalidUsage, "differs");
  });
}

template <class T>
void expectBitwiseResults(const Rank& rank, ncclComm_t comm, ncclDataType_t type, size_t count) {
  const auto valueOf = [](int owner, size_t i) { return static_cast<T>(((i + 1) * 0x9e3779b97f4a7c15) >> owner); };
  for (const ncclRedOp_t op : {BRAID_OP_AND, BRAID_OP_OR, BRAID_OP_XOR}) {
    std::vector<T> own(count);
    std::vector<T> expected(count);
    for (size_t i = 0; i < count; ++i) {
      own[i] = valueOf(rank.rank, i);
      expected[i] = valueOf(0, i);
      for (int other = 1; other < rank.size; ++other) {
        const T next = valueOf(other, i);
        expected[i] = op == BRAID_OP_AND  ? expected[i] & next
                      : op == BRAID_OP_OR ? expected[i] | next
                                          : expected[i] ^ next;
      }
    }
    const Array<T> numbers(rank, own);
    EXPECT_OK(ncclAllReduce(numbers.data(), numbers.data(), count, type, op, comm, rank.stream));
    EXPECT_TRUE(numbers.values() == expected) << count << " elements of " << sizeof(T) << " bytes";
  }
}

TEST_P(Additions, BitwiseOperatorsWorkUnderEveryAlgorithm) {
  runJob({GetParam(), 5}, [](Rank& rank) {
    for (const char* algorithm : {"OneShot", "TwoShot", "Ring", "Tree", "Hierarchical", "Doubling", "Halving"}) {
      SCOPED_TRACE(algorithm);
      const bool isBetweenHosts = algorithm[0] == 'H' || algorithm[0] == 'D';
      const Environment chosen{{"NCCL_ALGO", algorithm}};
      runWith(rank, isBetweenHosts ? onHost(rank, "aabbb", chosen) : chosen, [&](ncclComm_t comm) {
        expectBitwiseResults<int8_t>(rank, comm, ncclInt8, 3);
        expectBitwiseResults<uint32_t>(rank, comm, ncclUint32, 1001);
        expectBitwiseResults<int64_t>(rank, comm, ncclInt64, 20'001);
      });
    }
  });
}

// Fused calls tell each other of such a dependency through a flag that is reduced with them.
TEST_P(Additions, ABitwiseCallInAGroupSeesAnEarlierOnesOutput) {
  runConnected({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    for (const auto& [op, once, twice] :
         {std::tuple{BRAID_OP_AND, 8, 8}, std::tuple{BRAID_OP_OR, 15, 15}, std::tuple{BRAID_OP_XOR, 15, 12}}) {
      for (const size_t last : {7, 70}) {
        const Array<int> numbers(rank, last + 1, 8 | 1 << rank.rank);
        ncclGroupStart();
        for (size_t i = 0; i <= last; ++i)
          EXPECT_OK(ncclAllReduce(numbers.at(i == last && rank.rank < 2 ? 0 : i), numbers.at(i), 1, ncclInt, op, comm,
                                  rank.stream));
        EXPECT_OK(ncclGroupEnd());
        EXPECT_EQ(std::pair(numbers.values().front(), numbers.values().back()), std::pair(once, twice));
      }
    }
  });
}

TEST_P(Additions, BitwiseOperatorsNeedIntegers) {
  runConnected({GetParam(), 1}, [](Rank& rank, ncclComm_t comm) {
    const Array<int> one(rank, 1, 1);
    EXPECT_ERROR(ncclAllReduce(one.data(), one.data(), 1, ncclFloat, BRAID_OP_OR, comm, rank.stream),
                 ncclInvalidArgument, "needs an integer type, not float32");
  });
}

TEST(Cpp, TakesScalarsAndComplexNumbers) {
  runJob({.ranks = 3}, [](Rank& rank) {
    using Number = std::complex<double>;
    Communicator comm(rank.connect());
    const int me = rank.rank;
    EXPECT_EQ(comm.all_reduce(me + 1), 6);
    EXPECT_EQ(comm.all_reduce(me / 2.0, ncclMax), 1.0);
    EXPECT_EQ(comm.all_reduce(Number(me, -1)), Number(3, -3));
    EXPECT_TRUE(comm.broadcast(me == 1, 1));
    EXPECT_THAT(comm.all_gather(static_cast<int16_t>(me)), ElementsAre(0, 1, 2));

    std::vector<std::complex<float>> numbers(3, {static_cast<float>(me), 2});
    std::vector<std::complex<float>> part(1);
    comm.reduce_scatter(numbers, part);
    EXPECT_THAT(part, Each(std::complex<float>(3, 6)));
    comm.all_reduce_async(numbers, ncclAvg).wait();
    comm.reduce(numbers, numbers, 0);
    EXPECT_THAT(numbers, Each(me == 0 ? std::complex<float>(3, 6) : std::complex<float>(1, 2)));
    EXPECT_THAT([&] { comm.all_reduce(numbers, ncclProd); }, ThrowsMessage<Error>(HasSubstr("no product")));

    const Group group;
    EXPECT_THAT([&] { std::ignore = comm.all_reduce(1); }, ThrowsMessage<Error>(HasSubstr("no open group")));
  });
}

TEST(Cpp, TakesUnevenCounts) {
  runJob({.ranks = 3}, [](Rank& rank) {
    using Number = std::complex<float>;
    Communicator comm(rank.connect());
    const std::vector<size_t> counts{0, 1, 2};
    std::vector<Number> own(rank.rank, Number(static_cast<float>(rank.rank), 1));
    std::vector<Number> all(3);
    comm.all_gather(own, all, counts);
    EXPECT_THAT(all, ElementsAre(Number(1, 1), Number(2, 1), Number(2, 1)));
    comm.reduce_scatter(all, own, counts);
    EXPECT_THAT(own, Each(Number(static_cast<float>(3 * rank.rank), 3)));
    std::vector<Number> fromEach(3 * own.size());
    comm.all_to_all(all, fromEach, counts, std::vector<size_t>(3, rank.rank));
    EXPECT_THAT(fromEach, Each(Number(static_cast<float>(rank.rank), 1)));
    comm.barrier();
    EXPECT_THAT([&] { comm.all_gather(own, all, std::span(counts).last(2)); },
                ThrowsMessage<Error>(HasSubstr("2 counts for 3 ranks")));
  });
}

}  // namespace
}  // namespace braid::test
