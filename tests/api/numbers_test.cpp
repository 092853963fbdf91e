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

}  // namespace
}  // namespace braid::test
