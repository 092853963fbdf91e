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

TEST_P(Numbers, AnyOffsetAndAnyTailIsExact) {
  runConnected({GetParam(), 2, false, {{"NCCL_PROTO", "Simple"}, {"NCCL_MAX_CTAS", "1"}}},
               [](Rank& rank, ncclComm_t comm) {
                 uint64_t seed = 0;
                 for (const Kind kind : {Kind::allGather, Kind::reduceScatter, Kind::allReduce, Kind::shift}) {
                   for (const size_t base : {0, 496, 4080, 8176}) {
                     for (size_t extra = 1; extra <= 33; extra += 4) {
                       const Operation operation(rank, {.kind = kind,
                                                        .type = seed % 2 == 0 ? ncclUint8 : ncclBfloat16,
                                                        .count = base + extra + seed % 4,
                                                        .root = static_cast<int>(seed / 2 % 2),
                                                        .aligned = false,
                                                        .seed = seed});
                       ++seed;
                       ASSERT_OK(operation.enqueue(comm, rank.stream));
                       operation.check();
                     }
                   }
                 }
               });
}

TEST_P(Numbers, ALoneRankScalesEveryElementAndNoMore) {
  runConnected({GetParam(), 1}, [](Rank& rank, ncclComm_t comm) {
    constexpr uint16_t kThree = 0x4040;
    constexpr uint16_t kTwo = 0x4000;
    constexpr uint16_t kSix = 0x40c0;
    uint16_t factor = kTwo;
    ncclRedOp_t doubled{};
    ASSERT_OK(ncclRedOpCreatePreMulSum(&doubled, &factor, ncclBfloat16, ncclScalarHostImmediate, comm));
    for (size_t power = 1; power <= (rank.onGpu ? 1 << 24 : 1 << 18); power *= 8) {
      for (const size_t count : {power - 1, power, power + 1, power + 8}) {
        const Array<uint16_t> input(rank, count + 1, kThree);
        for (const ncclRedOp_t op : {ncclAvg, doubled}) {
          const Array<uint16_t> output(rank, count + 16, 0);
          ASSERT_OK(ncclAllReduce(input.data(), output.data(), count, ncclBfloat16, op, comm, rank.stream));
          std::vector<uint16_t> expected(count, op == ncclAvg ? kThree : kSix);
          expected.resize(count + 16);
          ASSERT_TRUE(output.values() == expected) << count;
        }
      }
    }
  });
}

}  // namespace
}  // namespace braid::test
