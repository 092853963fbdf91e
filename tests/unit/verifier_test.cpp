#include "algorithm/verifier/verifier.hpp"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "base/error.hpp"

namespace braid {
namespace {

/// A call whose last round is ragged.
SymbolicCall callOf(Algorithm algorithm, Collective kind, const CommSize& commSize, int channels, int rounds, int lag) {
  // Halving cuts at multiples of 16 bytes. A column of that width takes several pieces from its second level on.
  const uint32_t chunk = hasColumns(algorithm, kind) ? 16 : usesScratch(algorithm) ? 40 : 2;
  const int blocks = blocksCovered(algorithm, kind, commSize.ranks);
  const uint64_t round = uint64_t{chunk} * channels * partsPerRound(algorithm, kind, commSize);
  const auto bytes = ceilDiv<uint64_t>(round * rounds - std::min<uint64_t>(round * rounds - 1, 3), blocks);
  return {.shape = {.bytes = bytes,
                    .rounds = std::max<uint64_t>(rounds, ceilDiv(bytes * blocks, round)),
                    .chunk = chunk,
                    .ranks = commSize.ranks,
                    .channels = uint8_t(channels),
                    .lag = uint8_t(std::min(lag, rounds)),
                    .collective = kind,
                    .algorithm = algorithm,
                    .domains = uint16_t(commSize.domains),
                    .rails = uint8_t(commSize.rails),
                    .layers = uint8_t(commSize.layers),
                    .sparesRoot = commSize.sparesRoot}};
}

/// Hosts of these sizes, holding the ranks in any order, each with two rings.
Wiring shuffledHosts(const std::vector<int>& sizes, bool chained, std::mt19937_64& random) {
  std::vector<int32_t> hostOfRank;
  for (int host = 0; host < std::ssize(sizes); ++host) hostOfRank.insert(hostOfRank.end(), sizes[host], host);
  std::ranges::shuffle(hostOfRank, random);
  std::vector<Wiring::Host> hosts = Wiring::hostsOf(hostOfRank);
  for (Wiring::Host& host : hosts) std::ranges::shuffle(host.rings.emplace_back(Wiring::Order(host.rings[0])), random);
  return {hosts, chained};
}

Wiring shuffledRings(int ranks, std::mt19937_64& random) {
  std::vector<std::vector<int32_t>> rings(2, std::vector<int32_t>(ranks));
  for (auto& ring : rings) std::iota(ring.begin(), ring.end(), 0);
  std::ranges::shuffle(rings[1], random);
  return Wiring(rings);
}

/// Every algorithm for every collective that it serves.
std::vector<SymbolicCall> everyCall(const CommSize& commSize, int channels, int rounds, int lag,
                                    std::mt19937_64& random) {
  const int ranks = commSize.ranks;
  std::vector<SymbolicCall> calls;
  for (size_t algorithm = 0; algorithm < kAlgorithmCount; ++algorithm) {
    for (size_t kind = 0; kind <= indexOf(Collective::send); ++kind) {
      const auto collective = static_cast<Collective>(kind);
      if (!serves(static_cast<Algorithm>(algorithm), collective) || (isTransfer(collective) && ranks == 1)) continue;
      if (!suits(static_cast<Algorithm>(algorithm), commSize)) continue;
      SymbolicCall call = callOf(static_cast<Algorithm>(algorithm), collective, commSize, channels, rounds, lag);
      call.shape.root = static_cast<int>(random() % ranks);
      call.sender = (call.shape.root + 1) % ranks;
      calls.push_back(call);
    }
  }
  return calls;
}

void proveSequencesOfUnlikeCalls(const Wiring& wiring, std::mt19937_64& random) {
  for (const int slots : {2, 4}) {
    // More rounds than a link has slots, and calls so short that the next begins before they end elsewhere.
    auto calls = everyCall(wiring.commSize(), 2, slots + 3, slots / 2, random);
    std::ranges::copy(everyCall(wiring.commSize(), 3, 1, slots / 2, random), std::back_inserter(calls));
    for (size_t i = 0, once = calls.size(); i < once; ++i) calls.emplace_back(SymbolicCall(calls[i])).inPlace = true;
    std::ranges::shuffle(calls, random);
    EXPECT_NO_THROW(verify(wiring, calls, {.slotsPerLink = slots, .seed = random()}));
  }
}

using EveryAlgorithm = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Ranks, EveryAlgorithm, testing::Range(1, BRAID_SANITIZED ? 8 : 34),
                         testing::PrintToStringParamName());

TEST_P(EveryAlgorithm, IsProvedInSequencesOfUnlikeCalls) {
  std::mt19937_64 random(GetParam());
  proveSequencesOfUnlikeCalls(shuffledRings(GetParam(), random), random);
}

TEST(Verifier, ProvesEveryAlgorithmOnUnequalHostsInAnyOrder) {
  const std::vector<std::vector<int>> layouts{{1, 2, 3}, {2, 2},  {1, 1, 1},      {3, 5, 2},
                                              {4, 4, 4}, {17, 4}, {2, 7, 3, 2, 2}};
  std::mt19937_64 random(5);
  for (const auto& sizes : std::span(layouts).first(BRAID_SANITIZED ? 2 : layouts.size())) {
    SCOPED_TRACE(testing::PrintToString(sizes));
    proveSequencesOfUnlikeCalls(shuffledHosts(sizes, sizes.size() == 2, random), random);
  }
}

TEST(Verifier, ProvesTheDeepPipelinesOfLinksOverWires) {
  std::mt19937_64 random(16);
  const Wiring wiring = shuffledHosts({2, 3, 2}, false, random);
  for (const int rounds : {3, 19}) {
    const auto calls = everyCall(wiring.commSize(), 1, rounds, 8, random);
    EXPECT_NO_THROW(verify(wiring, calls, {.slotsPerLink = 16, .seed = random()}));
  }
}

TEST(Verifier, ProvesKnomialWithAllItsDigits) {
  for (const auto& [hosts, each] : {std::pair(18, 2), {20, 1}, {6, 6}, {BRAID_SANITIZED ? 3 : 28, 8}}) {
    std::vector<int32_t> hostOfRank(size_t(hosts) * each);
    for (size_t rank = 0; rank < hostOfRank.size(); ++rank) hostOfRank[rank] = int32_t(rank) / each;
    const Wiring wiring(Wiring::hostsOf(hostOfRank), false);
    ASSERT_TRUE(suits(Algorithm::knomial, wiring.commSize())) << hosts;
    EXPECT_NO_THROW(
        verify(wiring, {callOf(Algorithm::knomial, Collective::allReduce, wiring.commSize(), 2, 2, 1)}, {}));
  }
  EXPECT_FALSE(suits(Algorithm::knomial, {.ranks = 17 * 8, .rails = 8}));
}

TEST(Verifier, ProvesHierarchicalChainsFromEveryRoot) {
  std::mt19937_64 random(7);
  for (const std::vector<int>& sizes : {std::vector{3, 2, 4}, {4, 5}}) {
    const Wiring wiring = shuffledHosts(sizes, false, random);
    CommSize commSize = wiring.commSize();
    std::vector<SymbolicCall> calls;
    for (int i = 0; i < 8 * wiring.ranks(); ++i) {
      const Collective kind = i % 2 == 0 ? Collective::broadcast : Collective::reduce;
      commSize.sparesRoot = i % 8 >= 4;
      SymbolicCall& call = calls.emplace_back(callOf(Algorithm::hierarchical, kind, commSize, 2, 7, 2));
      call.shape.root = i / 8;
      call.inPlace = i % 4 >= 2;
    }
    EXPECT_NO_THROW(verify(wiring, calls, {.slotsPerLink = 4}));
  }
}

TEST(Verifier, RingsAndTreesEnterEachHostOnce) {
  const std::vector<int32_t> hostOfRank{0, 1, 2, 3, 4, 0, 1, 2, 3, 0, 1, 2, 0, 1, 0, 0, 0};
  const Wiring wiring(Wiring::hostsOf(hostOfRank), false);
  for (const auto& [route, crossings] : {std::pair(Route::ring, 5), std::pair(Route::tree, 4)}) {
    for (const int channel : {0, 1}) {
      int found = 0;
      for (int rank = 0; rank < wiring.ranks(); ++rank) {
        const auto far = wiring.farEnd({rank, channel, route, 0}, Direction::out);
        found += far && hostOfRank[far->rank] != hostOfRank[rank] ? 1 : 0;
        EXPECT_LE(wiring.topo(rank, channel).children, 2);
      }
      EXPECT_EQ(found, crossings);
    }
  }
}

TEST(Verifier, ProvesEveryAlgorithmFor256Ranks) {
  if (BRAID_SANITIZED) GTEST_SKIP() << "too slow under a sanitizer";
  std::mt19937_64 random(256);
  const Wiring wiring = shuffledHosts(std::vector(32, 8), false, random);
  for (SymbolicCall call : everyCall(wiring.commSize(), 2, 3, 1, random)) {
    call.inPlace = random() % 2 == 0;
    if (hasColumns(call.shape.algorithm, call.shape.collective)) call.shape.bytes = call.shape.rounds = 1;
    EXPECT_NO_THROW(verify(wiring, {call}, {.seed = random()}));
  }
}

TEST(Verifier, ProvesColumnsWhereLevelsFold) {
  for (const int ranks : {6, 9, 24, BRAID_SANITIZED ? 10 : 129}) {
    for (const Collective kind : {Collective::reduceScatter, Collective::allGather}) {
      // The second channel's column is short, and pieces end inside rows.
      SymbolicCall call = callOf(Algorithm::halving, kind, {ranks}, 2, 1, 1);
      call.shape.bytes = 19;
      call.shape.chunk = 7 * ranks / 2;
      call.shape.lag = 2;
      EXPECT_NO_THROW(verify(Wiring(ranks), {call}, {.slotsPerLink = 4, .seed = uint64_t(ranks)}));
    }
  }
}

TEST(Verifier, NoRankIsAnInnerNodeOfBothTrees) {
  for (int ranks = 2; ranks <= 256; ranks += 2) {
    const Wiring wiring(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      ASSERT_TRUE(wiring.topo(rank, 0).children == 0 || wiring.topo(rank, 1).children == 0) << rank << " of " << ranks;
    }
  }
}

/// Each direct algorithm's collectives in one form, or in several that the ranks take in turn; out of place and in
/// place.
std::vector<SymbolicCall> directCalls(int ranks, const std::vector<Form>& forms, int rounds, std::mt19937_64& random) {
  std::vector<SymbolicCall> calls = everyCall({ranks}, 2, rounds, 1, random);
  std::erase_if(calls, [](const SymbolicCall& call) { return !isDirect(call.shape.algorithm); });
  for (SymbolicCall& call : calls) call.forms = forms;
  for (size_t i = 0, once = calls.size(); i < once; ++i) calls.emplace_back(SymbolicCall(calls[i])).inPlace = true;
  std::ranges::shuffle(calls, random);
  return calls;
}

void expectFlaw(const SymbolicCall& call, const std::string& flaw, const VerifierOptions& options = {}) {
  EXPECT_THAT([&] { verify(Wiring(call.shape.ranks), {call}, options); },
              testing::ThrowsMessage<Error>(testing::HasSubstr(flaw)));
}

using ResolvedRounds = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Ranks, ResolvedRounds, testing::Range(1, BRAID_SANITIZED ? 6 : kMaxDirectGpuRanks + 1),
                         testing::PrintToStringParamName());

TEST_P(ResolvedRounds, OnSlotsAreProvedAloneAndBesideSteps) {
  std::mt19937_64 random(GetParam());
  for (const std::vector<Form>& forms : {std::vector{Form::slotRounds}, {Form::steps, Form::slotRounds}}) {
    for (const int rounds : {1, 5}) {
      EXPECT_NO_THROW(verify(Wiring(GetParam()), directCalls(GetParam(), forms, rounds, random), {.seed = random()}));
    }
  }
}

TEST_P(ResolvedRounds, OfFusedAllReducesAreProvedWhenSentAhead) {
  std::vector<SymbolicCall> calls;
  for (const int rounds : {2, 1, 2, 2}) {
    calls.push_back(callOf(Algorithm::oneShot, Collective::allReduce, {GetParam()}, 3, rounds, 1));
    calls.back().forms = {Form::slotRoundsAhead, Form::slotRoundsAhead, Form::steps};
    calls.back().inPlace = calls.size() > 2;
  }
  EXPECT_NO_THROW(verify(Wiring(GetParam()), calls, {.seed = uint64_t(GetParam())}));
}

TEST_P(ResolvedRounds, OnPeersBuffersAreProved) {
  const int ranks = GetParam();
  for (size_t kind = 0; kind < kCollectiveCount; ++kind) {
    // Slices are multiples of 512 bytes, so these leave some ranks a short one, or none.
    for (const uint64_t bytes : {16, 528, 2064}) {
      SymbolicCall call{.shape = {.bytes = bytes,
                                  .ranks = ranks,
                                  .root = ranks / 2,
                                  .channels = 1,
                                  .collective = static_cast<Collective>(kind)},
                        .forms = {Form::peerBuffers}};
      EXPECT_NO_THROW(verify(Wiring(ranks), {call}, {}));
      call.inPlace = true;
      if (peerBuffersWorkInPlace(call.shape.collective) || ranks == 1) {
        EXPECT_NO_THROW(verify(Wiring(ranks), {call}, {}));
      } else {
        expectFlaw(call, "race");
      }
    }
  }
}

SymbolicCall asTransfers(Collective kind, int ranks, bool inPlace) {
  SymbolicCall call = callOf(Algorithm::pair, kind, {ranks}, 2, 5, 1);
  call.shape.root = ranks / 2;
  call.inPlace = inPlace;
  call.forms = {Form::transfers};
  return call;
}

TEST(Verifier, ProvesCollectivesThatRunAsSends) {
  for (const int ranks : {1, 2, 3, 17, BRAID_SANITIZED ? 4 : 70}) {
    std::vector<SymbolicCall> calls;
    for (const Collective kind : {Collective::allToAll, Collective::gather, Collective::scatter}) {
      for (const bool inPlace : {false, true}) calls.push_back(asTransfers(kind, ranks, inPlace));
    }
    EXPECT_NO_THROW(verify(Wiring(ranks), calls, {.seed = uint64_t(ranks)}));
  }
}

SymbolicCall alongRails(int hosts, int places, bool inPlace) {
  SymbolicCall call = asTransfers(Collective::allToAll, hosts * places, inPlace);
  call.shape.domains = hosts;
  return call;
}

TEST(Verifier, ProvesAnAllToAllAlongTheRails) {
  for (const auto& [hosts, places] : {std::pair(2, 2), {2, 9}, {3, 4}, {4, 3}, {BRAID_SANITIZED ? 5 : 11, 2}}) {
    const std::vector calls{alongRails(hosts, places, false), asTransfers(Collective::gather, hosts * places, false),
                            alongRails(hosts, places, true), alongRails(hosts, places, false)};
    EXPECT_NO_THROW(verify(Wiring(hosts * places), calls, {.seed = uint64_t(hosts)}));
  }
}

TEST(Verifier, RejectsABlockThatIsForwardedAmiss) {
  const auto expectRejected = [](const std::string& flaw, auto sabotage) {
    expectFlaw(alongRails(2, 2, false), flaw, {.resolveToTransfers = [&](const Shape& shape, int64_t distance) {
                 auto exchanges = resolveToTransfers(shape, distance);
                 sabotage(exchanges);
                 return exchanges;
               }});
  };
  expectRejected("wrong output", [](std::vector<Exchange>& exchanges) { std::ranges::reverse(exchanges); });
  for (const auto flag : {&BlockTransfer::isSwap, &BlockTransfer::forwards}) {
    expectRejected("wrong output", [&](std::vector<Exchange>& exchanges) {
      for (BlockTransfer& transfer : exchanges.back()) transfer.*flag = false;
    });
  }
}

TEST(Verifier, RejectsBrokenResolvedMoves) {
  const auto expectRejected = [](Algorithm algorithm, Collective kind, const std::string& flaw, auto sabotage) {
    SymbolicCall call = callOf(algorithm, kind, {4}, 2, 3, 1);
    call.forms = {Form::slotRounds};
    expectFlaw(call, flaw, {.resolveToSlots = [&](const Shape& shape, int64_t distance) {
                 SlotRound round = resolveToSlots(shape, distance);
                 sabotage(round);
                 return round;
               }});
  };
  expectRejected(Algorithm::twoShot, Collective::allReduce, "wrong output",
                 [](SlotRound& round) { round.shots[1].receives &= ~1U; });
  expectRejected(Algorithm::oneShot, Collective::allGather, "deadlock",
                 [](SlotRound& round) { round.shots[0].links &= ~0xffffU; });
  expectRejected(Algorithm::oneShot, Collective::reduceScatter, "unrelated elements",
                 [](SlotRound& round) { round.input.stride *= round.own % 2; });

  // Without the order of a swap, a receive overwrites what its rank has yet to send.
  expectFlaw(asTransfers(Collective::allToAll, 4, true), "wrong output",
             {.resolveToTransfers = [](const Shape& shape, int64_t distance) {
               auto exchanges = resolveToTransfers(shape, distance);
               for (BlockTransfer& transfer : exchanges.front()) transfer.isSwap = false;
               return exchanges;
             }});
  // Sending ahead needs a slot for each round.
  SymbolicCall fused = callOf(Algorithm::oneShot, Collective::allReduce, {4}, 1, 3, 1);
  fused.forms = {Form::slotRoundsAhead};
  expectFlaw(fused, "deadlock");
}

TEST(Verifier, RejectsAColumnThatIsCopiedAmiss) {
  for (const Collective kind : {Collective::reduceScatter, Collective::allGather}) {
    const auto broken = [](const Shape& shape, const ChannelTopology& topo, const Position& at) {
      Step step = stepAt(shape, topo, at);
      if (step.combine.scratchCopy == ScratchCopy::loadColumn) step.combine.input = 0;
      if (step.combine.scratchCopy == ScratchCopy::storeColumn) step.combine.output = 0;
      return step;
    };
    expectFlaw(callOf(Algorithm::halving, kind, {4}, 1, 2, 1), "wrong output", {.stepAt = broken});
  }
}

using Sabotage = std::function<void(Step&, const Shape&, const Position&)>;

void expectRejected(Algorithm algorithm, const std::string& flaw, const Sabotage& sabotage, int lag = 1) {
  SymbolicCall call = callOf(algorithm, Collective::allReduce, Wiring(4).commSize(), 1, 5, lag);
  call.inPlace = true;
  const auto broken = [&](const Shape& shape, const ChannelTopology& topo, const Position& at) {
    Step step = stepAt(shape, topo, at);
    sabotage(step, shape, at);
    return step;
  };
  expectFlaw(call, flaw, {.stepAt = broken});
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
  expectRejected(Algorithm::doubling, "leaves the pairwise tree", [](Step& step, const Shape&, const Position&) {
    for (Ports* ports : {&step.spread.ports, &step.combine.from}) ports->first ^= 1;
  });
  expectRejected(Algorithm::halving, "leaves the scratch",
                 [](Step& step, const Shape&, const Position&) { step.collect.offset += 32; });
  // Sound steps, but they run further ahead than the links allow.
  expectRejected(Algorithm::twoShot, "deadlock", [](Step&, const Shape&, const Position&) {}, 3);
}

}  // namespace
}  // namespace braid
