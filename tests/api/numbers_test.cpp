// The promises about reduction order and precision.
#include "support/numbers.hpp"

#include "support/operation.hpp"

namespace braid::test {
namespace {

using Numbers = OnEachDevice;
ON_EACH_DEVICE(Numbers);

TEST_P(Numbers, SmallTermsAreNotLostBesideALargeOne) {
  runConnected({GetParam(), 9}, [](Rank& rank, ncclComm_t comm) {
    std::vector<uint16_t> values(rank.size, encode(ncclBfloat16, 1));
    values[rank.rank] = encode(ncclBfloat16, 256);
    const Array<uint16_t> buffer(rank, values);
    ASSERT_OK(ncclAllReduce(buffer.data(), buffer.data(), values.size(), ncclBfloat16, ncclSum, comm, rank.stream));
    EXPECT_THAT(buffer.values(), testing::Each(encode(ncclBfloat16, 264)));
  });
}

TEST_P(Numbers, AveragesOfLargeValuesStayFinite) {
  runJob({GetParam(), 4}, [](Rank& rank) {
    for (const char* algorithm : {"OneShot", "TwoShot", "Ring", "Tree"}) {
      rank.setEnvironment({{"NCCL_ALGO", algorithm}});
      ncclComm_t comm = rank.connect();
      const Array<uint16_t> halves(rank, 33, encode(ncclFloat16, 49152));
      const Array<float> floats(rank, 33, 0x1p127F);
      EXPECT_OK(ncclAllReduce(halves.data(), halves.data(), 33, ncclFloat16, ncclAvg, comm, rank.stream));
      EXPECT_OK(ncclAllReduce(floats.data(), floats.data(), 33, ncclFloat32, ncclAvg, comm, rank.stream));
      EXPECT_THAT(halves.values(), testing::Each(encode(ncclFloat16, 49152))) << algorithm;
      EXPECT_THAT(floats.values(), testing::Each(0x1p127F)) << algorithm;
      EXPECT_OK(ncclCommDestroy(comm));
    }
  });
}

TEST_P(Numbers, DeterministicSumsHaveTheSameBitsAtEverySize) {
  runConnected({GetParam(), 5, false, {{"BRAID_DETERMINISTIC", "1"}}}, [](Rank& rank, ncclComm_t comm) {
    for (const Kind kind : {Kind::allReduce, Kind::reduce, Kind::reduceScatter}) {
      for (size_t count = 100; count < 2'000'000; count *= 11) {
        const Operation operation(
            rank, {.kind = kind, .count = count, .root = 3, .aligned = false, .pairwise = true, .seed = 1});
        ASSERT_OK(operation.enqueue(comm, rank.stream));
        operation.check();
      }
    }
  });
}

/// Rank r multiplies its twos by r + 1. The operator is gone before the group ends.
void checkScaledSum(const Rank& rank, ncclComm_t comm, size_t count, ncclScalarResidence_t residence) {
  auto factor = static_cast<uint16_t>(encode(ncclBfloat16, rank.rank + 1));
  const Array<uint16_t> stored(rank, 1, 0);
  const Array<uint16_t> input(rank, count, encode(ncclBfloat16, 2));
  const Array<uint16_t> output(rank, count + 1, 7);
  ncclRedOp_t op = ncclSum;
  ASSERT_OK(ncclRedOpCreatePreMulSum(&op, residence == ncclScalarDevice ? stored.at(0) : &factor, ncclBfloat16,
                                     residence, comm));
  EXPECT_ERROR(ncclAllReduce(input.data(), output.data(), 1, ncclFloat16, op, comm, rank.stream), ncclInvalidArgument,
               "made for bfloat16");
  ncclGroupStart();
  EXPECT_OK(ncclAllReduce(input.data(), output.data(), count, ncclBfloat16, op, comm, rank.stream));
  EXPECT_OK(ncclRedOpDestroy(op, comm));
  stored.set({std::exchange(factor, 0)});
  ASSERT_OK(ncclGroupEnd());
  std::vector<uint16_t> expected(count, encode(ncclBfloat16, rank.size * (rank.size + 1)));
  expected.push_back(7);
  EXPECT_TRUE(output.values() == expected) << "count " << count << ", residence " << residence;
  EXPECT_ERROR(ncclRedOpDestroy(op, comm), ncclInvalidArgument, "is not a reduction operator");
}

TEST_P(Numbers, EachRankScalesItsOwnInput) {
  for (const int ranks : {1, 3}) {
    runJob({GetParam(), ranks}, [](Rank& rank) {
      for (const char* algorithm : {"OneShot", "TwoShot", "Ring", "Tree"}) {
        SCOPED_TRACE(algorithm);
        rank.setEnvironment({{"NCCL_ALGO", algorithm}});
        ncclComm_t comm = rank.connect();
        for (const size_t count : {1, 4095, 65'544, 1'048'577}) {
          checkScaledSum(rank, comm, count, ncclScalarHostImmediate);
          checkScaledSum(rank, comm, count, ncclScalarDevice);
        }
        EXPECT_OK(ncclCommDestroy(comm));
      }
    });
  }
}

}  // namespace
}  // namespace braid::test
