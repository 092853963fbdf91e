// The multicast round, and the planner's choice of NVLS.
#include <gmock/gmock.h>

#include <random>

#include "algorithm/verifier/verifier.hpp"
#include "base/error.hpp"
#include "plan/planner.hpp"
#include "transport/slot_sizes.hpp"

namespace braid {
namespace {

constexpr std::array kNvlsKinds{Collective::allReduce, Collective::reduceScatter, Collective::allGather};

/// A call whose last round is ragged.
SymbolicCall multicastCall(Collective kind, int ranks, int channels, uint64_t rounds, Form form, uint32_t chunk = 2) {
  const Algorithm algorithm = multicastAlgorithmOf(kind);
  const uint64_t bytes = uint64_t{chunk} * channels * partsPerRound(algorithm, kind, {ranks}) * rounds - 1;
  return {.shape = {.bytes = bytes,
                    .rounds = rounds,
                    .chunk = chunk,
                    .ranks = ranks,
                    .channels = static_cast<uint8_t>(channels),
                    .collective = kind,
                    .algorithm = algorithm},
          .forms = {form}};
}

TEST(Multicast, IsProvedInSequencesOfUnlikeCalls) {
  for (const int ranks : {2, 3, 5}) {
    std::vector<SymbolicCall> calls;
    for (const Collective kind : kNvlsKinds) {
      calls.push_back(multicastCall(kind, ranks, 2, kMulticastSlots + 2, Form::multicastSlots));
      calls.push_back(multicastCall(kind, ranks, 1, 1, Form::multicastSlots, 3));
      calls.push_back(multicastCall(kind, ranks, kChannelsOnMulticastBuffers + 1, 2, Form::multicastBuffers));
    }
    for (size_t i = 0, once = calls.size(); i < once; ++i) calls.emplace_back(SymbolicCall(calls[i])).inPlace = true;
    std::mt19937_64 random(ranks);
    std::ranges::shuffle(calls, random);
    EXPECT_NO_THROW(verify(Wiring(ranks), calls, {.seed = random()})) << ranks;
  }
}

TEST(Multicast, ServesMoreRanksThanTheDirectKernels) {
  constexpr int kRanks = kMaxDirectGpuRanks + 1;
  for (const Collective kind : kNvlsKinds)
    EXPECT_NO_THROW(verify(Wiring(kRanks), {multicastCall(kind, kRanks, 1, 2, Form::multicastSlots)}, {}));
}

/// Under most interleavings a weaker wait would still give the right result.
TEST(Multicast, NeedsEveryWait) {
  const std::array<std::pair<MulticastMove, MulticastWait>, 4> weaker{
      {{MulticastMove::spread, {MulticastMove::collect, kMulticastSlots + 1, false}},
       {MulticastMove::spread, {MulticastMove::combine, kMulticastSlots, true}},
       {MulticastMove::combine, {MulticastMove::spread, 0, false}},
       {MulticastMove::collect, {MulticastMove::combine, 0, false}}}};
  const SymbolicCall call = multicastCall(Collective::allReduce, 3, 1, kMulticastSlots + 2, Form::multicastSlots);
  for (const auto& change : weaker) {
    const auto wait = [&](MulticastMove move) { return move == change.first ? change.second : waitOf(move); };
    for (uint64_t seed = 0; seed < 4; ++seed)
      EXPECT_THROW(verify(Wiring(3), {call}, {.seed = seed, .waitOf = wait}), Error) << indexOf(change.first);
  }
}

constexpr int kPlacesAHost = 3;

Wiring hostsOfThree(int hosts) {
  std::vector<int32_t> hostOfRank(size_t(hosts) * kPlacesAHost);
  for (size_t rank = 0; rank < hostOfRank.size(); ++rank) hostOfRank[rank] = static_cast<int32_t>(rank / kPlacesAHost);
  return {Wiring::hostsOf(hostOfRank), false};
}

/// NVLS calls, each between two broadcasts, which use the same areas through their links.
std::vector<SymbolicCall> callsBetweenHosts(int hosts, int lag) {
  const auto call = [&](Collective kind, Form form, uint64_t rounds, int root) {
    constexpr uint32_t kChunk = 2;
    const CommSize size = hostsOfThree(hosts).commSize();
    const Shape shape{.bytes = rounds * kChunk * partsPerRound(Hierarchical::kId, kind, size) - 1,
                      .rounds = rounds,
                      .chunk = kChunk,
                      .ranks = size.ranks,
                      .root = root,
                      .channels = 1,
                      .lag = static_cast<uint8_t>(std::min<uint64_t>(lag, rounds)),
                      .collective = kind,
                      .algorithm = Hierarchical::kId,
                      .domains = static_cast<uint16_t>(hosts),
                      .rails = kPlacesAHost};
    return SymbolicCall{.shape = shape, .inPlace = rounds % 2 == 0, .forms = {form}};
  };
  std::vector<SymbolicCall> calls;
  for (int turn = 0; turn < 9; ++turn) {
    calls.push_back(call(Collective::broadcast, Form::steps, 1 + turn % 4, turn % (hosts * kPlacesAHost)));
    calls.push_back(call(kNvlsKinds[turn % 3], Form::multicastInHosts, 1 + turn * 2 % 7, 0));
  }
  return calls;
}

TEST(Multicast, IsProvedInsideEachHostOfSeveral) {
  for (const auto& [hosts, lag] : {std::pair(2, 1), {2, 2}, {3, 2}}) {
    for (uint64_t seed = 0; seed < 20; ++seed)
      EXPECT_NO_THROW(
          verify(hostsOfThree(hosts), callsBetweenHosts(hosts, lag), {.slotsPerLink = 2 * lag, .seed = seed}));
  }
}

TEST(Multicast, BetweenHostsNeedsBothWaitsForEmptyLinks) {
  for (const bool isAtStart : {true, false}) {
    const auto tryAllSeeds = [&] {
      for (uint64_t seed = 0; seed < 200; ++seed)
        verify(hostsOfThree(2), callsBetweenHosts(2, 1),
               {.seed = seed, .drainsAtStart = !isAtStart, .drainsAtEnd = isAtStart});
    };
    EXPECT_THROW(tryAllSeeds(), Error) << isAtStart;
  }
}

Machine switchedMachine(int ranks, const Settings& settings = {}, int hosts = 1) {
  constexpr double kHopperLinks = 370.8;
  return modelMachine(Fabric::nvlink, hosts, ranks,
                      {.multicastSm = 90, .ringBandwidth = kHopperLinks, .directBandwidth = kHopperLinks}, 1, settings);
}

Call floatSum(uint64_t bytes, ncclDataType_t type = ncclFloat32, Collective kind = Collective::allReduce) {
  return {.signature = {.count = bytes / kTypes[type].bytes, .collective = kind, .type = static_cast<uint8_t>(type)}};
}

bool takesNvls(const Call& call, const Settings& settings = {}, int ranks = 8) {
  return Planner(switchedMachine(ranks, settings), settings, 1).plan(call).kernel == Kernel::nvls;
}

constexpr uint64_t kLargeCall = uint64_t{1} << 30;

TEST(NvlsPlan, PromisesNoMoreThanIsPublished) {
  const Planner planner(switchedMachine(8), {}, 0);
  const Call large = floatSum(kLargeCall);
  const Schedule schedule = planner.schedule({&large, 1});
  EXPECT_EQ(algorithmNameOf(schedule.collectives.front()), "NVLS");
  EXPECT_EQ(schedule.collectives.front().shape.channels, 16);
  const double busBandwidth = 2.0 * 7 / 8 * kLargeCall / 1e3 / planner.microseconds(schedule);
  EXPECT_THAT(busBandwidth, testing::AllOf(testing::Gt(450), testing::Le(480)));
  const NvlsModel model(switchedMachine(8));
  EXPECT_GT(model.predict(model.cut(Collective::allReduce, 8)).microseconds, 6.5);
  EXPECT_NE(planner.plan(floatSum(64 * kKiB)).kernel, Kernel::nvls);
}

TEST(NvlsPlan, TakesOnlyWhatTheSwitchHasAndTheSettingsAllow) {
  const Settings only{.algorithms = "NVLS"};
  const Planner forced(switchedMachine(8), only, 0);
  for (const Collective kind : kNvlsKinds) EXPECT_EQ(forced.plan(floatSum(4, ncclFloat16, kind)).kernel, Kernel::nvls);
  EXPECT_EQ(forced.plan(floatSum(1, ncclInt8, Collective::allGather)).kernel, Kernel::nvls);
  for (const ncclDataType_t type : {ncclInt32, ncclFloat64, ncclFloat8e4m3})
    EXPECT_NE(forced.plan(floatSum(kLargeCall, type)).kernel, Kernel::nvls);
  for (const Operator op : {Operator::max, Operator::average, Operator::scaledSum}) {
    Call call = floatSum(kLargeCall);
    call.signature.op = op;
    EXPECT_NE(forced.plan(call).kernel, Kernel::nvls);
  }
  EXPECT_THAT(enabledAlgorithms(switchedMachine(8), only).warnings, testing::IsEmpty());

  for (const Settings& settings :
       {Settings{.algorithms = "^NVLS"}, Settings{.algorithms = "Ring"}, Settings{.protocols = "LL"},
        Settings{.minChannels = 16, .maxChannels = 16}, Settings{.algorithms = "NVLS", .deterministic = true},
        Settings{.algorithms = "NVLS", .nvlsDisabled = true}}) {
    EXPECT_FALSE(Planner(switchedMachine(8, settings), settings, 0).usesNvls()) << settings.algorithms;
  }
  for (const int ranks : {2, 4, 5}) EXPECT_EQ(Planner(switchedMachine(ranks), {}, 0).usesNvls(), ranks == 5) << ranks;
  const Settings narrow{.maxChannels = 2};
  EXPECT_FALSE(Planner(switchedMachine(2, narrow), narrow, 0).usesNvls());
  EXPECT_EQ(Planner(switchedMachine(8, {}, 2), only, 0).plan(floatSum(kKiB)).shape.algorithm, Algorithm::hierarchical);
  EXPECT_FALSE(Planner(switchedMachine(kMaxDomainRanks + 1, {}, 2), only, 0).usesNvls());
}

TEST(NvlsPlan, LeavesExactSumsAloneUnlessItIsNamed) {
  EXPECT_FALSE(takesNvls(floatSum(kLargeCall, ncclBfloat16)));
  EXPECT_TRUE(takesNvls(floatSum(kLargeCall, ncclBfloat16), {.algorithms = "OneShot,TwoShot,NVLS"}));
  EXPECT_TRUE(takesNvls(floatSum(kLargeCall, ncclBfloat16), {}, 32));
}

TEST(NvlsPlan, CutsCoverTheCallAndFitTheSlots) {
  for (const int ranks : {2, 7, kMaxNvlsRanks}) {
    const NvlsModel model(switchedMachine(ranks));
    for (const Collective kind : kNvlsKinds) {
      for (uint64_t bytes = 1; bytes < uint64_t{1} << 40; bytes += bytes / 2 + 1) {
        const Shape shape = model.cut(kind, bytes);
        ASSERT_GE(resolveToMulticast(shape).roundBytes * shape.rounds * shape.channels, bytes);
        ASSERT_LE(shape.chunk * ranks, NvlsModel::kSlotBytes);
        ASSERT_LE(shape.channels, model.mostChannels());
        ASSERT_EQ(shape.chunk % 512, 0);
      }
    }
  }
}

}  // namespace
}  // namespace braid
