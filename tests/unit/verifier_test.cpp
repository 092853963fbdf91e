#include "algorithm/verifier.hpp"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "base/error.hpp"

namespace braid {
namespace {

/// A call whose last round is ragged.
SymbolicCall callOf(Algorithm algorithm, Collective kind, int ranks, int channels, int rounds, int lag) {
  const uint64_t whole = uint64_t(channels) * rounds * partsPerRound(algorithm, kind, ranks) * 2;
  return {.shape = {.bytes = whole - std::min<uint64_t>(whole - 1, 3),
                    .rounds = uint64_t(rounds),
                    .chunk = 2,
                    .ranks = ranks,
                    .channels = uint8_t(channels),
                    .lag = uint8_t(std::min(lag, rounds)),
                    .collective = kind,
                    .algorithm = algorithm}};
}

Wiring shuffledRings(int ranks, std::mt19937_64& random) {
  std::vector<std::vector<int32_t>> rings(2, std::vector<int32_t>(ranks));
  for (auto& ring : rings) std::iota(ring.begin(), ring.end(), 0);
  std::ranges::shuffle(rings[1], random);
  return Wiring(rings);
}

/// Every algorithm for every collective that it serves.
std::vector<SymbolicCall> everyCall(int ranks, int channels, int rounds, int lag, std::mt19937_64& random) {
  std::vector<SymbolicCall> calls;
  for (size_t algorithm = 0; algorithm < kAlgorithmCount; ++algorithm) {
    for (size_t kind = 0; kind <= indexOf(Collective::send); ++kind) {
      const auto collective = static_cast<Collective>(kind);
      if (!serves(static_cast<Algorithm>(algorithm), collective) || (isTransfer(collective) && ranks == 1)) continue;
      SymbolicCall call = callOf(static_cast<Algorithm>(algorithm), collective, ranks, channels, rounds, lag);
      call.shape.root = static_cast<int>(random() % ranks);
      call.sender = (call.shape.root + 1) % ranks;
      calls.push_back(call);
    }
  }
  return calls;
}

using EveryAlgorithm = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Ranks, EveryAlgorithm, testing::Range(1, BRAID_SANITIZED ? 10 : 34),
                         testing::PrintToStringParamName());

TEST_P(EveryAlgorithm, IsProvedInSequencesOfUnlikeCalls) {
  const int ranks = GetParam();
  std::mt19937_64 random(ranks);
  for (const int slots : {2, 4}) {
    // More rounds than a link has slots, and calls so short that the next begins before they end elsewhere.
    auto calls = everyCall(ranks, 2, slots + 3, slots / 2, random);
    std::ranges::copy(everyCall(ranks, 3, 1, slots / 2, random), std::back_inserter(calls));
    for (size_t i = 0, once = calls.size(); i < once; ++i) calls.emplace_back(SymbolicCall(calls[i])).inPlace = true;
    std::ranges::shuffle(calls, random);
    EXPECT_NO_THROW(verify(shuffledRings(ranks, random), calls, {.slotsPerLink = slots, .seed = random()}));
  }
}

TEST(Verifier, ProvesEveryAlgorithmFor256Ranks) {
  if (BRAID_SANITIZED) GTEST_SKIP() << "too slow under a sanitizer";
  std::mt19937_64 random(256);
  const Wiring wiring = shuffledRings(256, random);
  for (SymbolicCall call : everyCall(256, 2, 3, 1, random)) {
    call.inPlace = random() % 2 == 0;
    EXPECT_NO_THROW(verify(wiring, {call}, {.seed = random()}));
  }
}

TEST(Verifier, NoRankIsAnInnerNodeOfBothTrees) {
  for (int ranks = 2; ranks <= 256; ranks += 2) {
    const Wiring wiring(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      ASSERT_TRUE(wiring.seat(rank, 0).children == 0 || wiring.seat(rank, 1).children == 0) << rank << " of " << ranks;
    }
  }
}

using Sabotage = std::function<void(Step&, const Shape&, const Position&)>;

void expectRejected(Algorithm algorithm, const std::string& flaw, const Sabotage& sabotage, int lag = 1) {
  SymbolicCall call = callOf(algorithm, Collective::allReduce, 4, 1, 5, lag);
  call.inPlace = true;
  const auto broken = [&](const Shape& shape, const Seat& seat, const Position& at) {
    Step step = stepAt(shape, seat, at);
    sabotage(step, shape, at);
    return step;
  };
  EXPECT_THAT([&] { verify(Wiring(4), {call}, {.stepAt = broken}); },
              testing::ThrowsMessage<Error>(testing::HasSubstr(flaw)));
}

TEST(Verifier, RejectsBrokenSchedules) {
  expectRejected(Algorithm::ring, "wrong output", [](Step& step, const Shape& shape, const Position& at) {
    if (shape.rank == 2 && at.index == 1) step.combine.input = kNowhere;
  });
  expectRejected(Algorithm::ring, "unrelated elements", [](Step& step, const Shape& shape, const Position& at) {
    if (shape.rank == 2 && at.index == 1) step.combine.input += 8;
  });
  expectRejected(Algorithm::ring, "deadlock", [](Step& step, const Shape&, const Position& at) {
    if (at.index == 0) step.combine.from = step.combine.to;
  });
  expectRejected(Algorithm::tree, "counted twice", [](Step& step, const Shape&, const Position& at) {
    if (at.lane == 1 && step.combine.bytes > 0) step.combine.input = step.combine.output;
  });
  expectRejected(Algorithm::tree, "wrong output",
                 [](Step& step, const Shape&, const Position&) { step.combine.finishes = false; });
  expectRejected(Algorithm::twoShot, "outside the output", [](Step& step, const Shape&, const Position&) {
    step.collect.offset += 64;
    step.collect.end += 64;
  });
  expectRejected(Algorithm::oneShot, "race", [](Step& step, const Shape&, const Position& at) {
    if (at.index == 1) step.combine.output = step.spread.offset;
  });
  // Sound steps, but they run further ahead than the links allow.
  expectRejected(Algorithm::twoShot, "deadlock", [](Step&, const Shape&, const Position&) {}, 3);
}

}  // namespace
}  // namespace braid
