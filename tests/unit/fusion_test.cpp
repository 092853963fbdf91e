#include "plan/fusion.hpp"

#include <gmock/gmock.h>

#include "base/settings.hpp"
#include "plan/gpu_sharing.hpp"

namespace braid {
namespace {

Call allReduce(uint64_t count, ncclDataType_t type = ncclFloat, Operator op = Operator::sum) {
  return {.signature = {.count = count, .type = static_cast<uint8_t>(type), .op = op}};
}

std::vector<uint64_t> countsOf(const std::vector<Call>& calls) {
  std::vector<uint64_t> counts(calls.size());
  std::ranges::transform(calls, counts.begin(), [](const Call& call) { return call.signature.count; });
  return counts;
}

TEST(Fusion, JoinsOnlySmallAllReducesOfOneTypeAndOperator) {
  std::vector calls{allReduce(1000),
                    allReduce(3),
                    allReduce(2, ncclInt32),
                    allReduce(5, ncclFloat, Operator::max),
                    allReduce(8),
                    allReduce(6, ncclFloat, Operator::scaledSum),
                    allReduce(7, ncclFloat, Operator::scaledSum),
                    allReduce(1, ncclInt32),
                    Call{.signature = {.count = 9, .collective = Collective::reduce, .type = ncclFloat}}};
  const auto fused = fuse(calls, {.callBytes = 100, .groupBytes = 4096});
  EXPECT_THAT(countsOf(calls), testing::ElementsAre(1000, 4 + 8, 4 + 4, 5, 6, 7, 9));
  ASSERT_EQ(fused.size(), 2);
  EXPECT_EQ(fused[0].place, 1);
  EXPECT_EQ(fused[1].place, 2);
}

TEST(Fusion, StopsAtTheLimit) {
  std::vector calls(5, allReduce(4));
  EXPECT_THAT(fuse(calls, {.callBytes = 100, .groupBytes = 0}), testing::IsEmpty());
  fuse(calls, {.callBytes = 100, .groupBytes = 50});
  EXPECT_THAT(countsOf(calls), testing::ElementsAre(12, 4, 4));
}

TEST(Fusion, TheSignatureCoversEveryCount) {
  const auto hashOf = [](std::vector<Call> calls) {
    fuse(calls, {.callBytes = 100, .groupBytes = 4096});
    return calls.front().signature.hash();
  };
  EXPECT_NE(hashOf({allReduce(4), allReduce(8)}), hashOf({allReduce(8), allReduce(4)}));
  EXPECT_NE(hashOf({allReduce(4), allReduce(8)}), hashOf({allReduce(4), allReduce(7)}));
  EXPECT_NE(hashOf({allReduce(4), allReduce(8)}), hashOf({allReduce(12)}));
}

TEST(Sharing, OnlyProcessesWithOneRankEachAreTimeSliced) {
  const auto use = [](uint64_t gpu, uint64_t process) {
    return GpuUse{.own = gpu, .isTimeSliced = true, .process = process};
  };
  const std::vector ranks{use(1, 10), use(2, 11), use(1, 12), use(2, 11), use(3, 13)};
  EXPECT_THAT(sharingOf(ranks, 2).timeSlicedRanks, testing::ElementsAre(0, 2));
  EXPECT_THAT(sharingOf(ranks, 1).timeSlicedRanks, testing::IsEmpty());
  EXPECT_EQ(sharingOf(ranks, 1).threads, 2);
  EXPECT_TRUE(sharingOf(ranks, 4).anyTimeSliced);
  EXPECT_FALSE(sharingOf(std::vector<GpuUse>{{.own = 1, .process = 1}, {.own = 1, .process = 2}}, 0).anyTimeSliced);
}

TEST(Spelling, NamesTheNearestSetting) {
  for (const auto& [given, nearest] :
       {std::pair{"BRAID_DETERMINSTIC", "BRAID_DETERMINISTIC"}, {"BRAID_algo", "NCCL_ALGO"}}) {
    setenv(given, "1", 1);
    EXPECT_THAT(misspeltSettings(),
                testing::Contains(testing::AllOf(testing::StartsWith(given), testing::EndsWith(nearest))));
    unsetenv(given);
  }
  setenv("BRAID_DEVICE", "auto", 0);
  EXPECT_THAT(misspeltSettings(), testing::Not(testing::Contains(testing::StartsWith("BRAID_DEVICE"))));
}

}  // namespace
}  // namespace braid
