// The parts of the control ring that do no I/O: its all-gather, and the decoders of what other ranks send.
#include <gmock/gmock.h>

#include <random>

#include "bootstrap/bruck_all_gather.hpp"
#include "bootstrap/zero_runs.hpp"
#include "protocol/report.hpp"

namespace braid {
namespace {

TEST(BruckAllGather, EveryRankGetsEveryBlockInLogarithmicallyManyRounds) {
  for (const int ranks : {1, 2, 3, 5, 8, 13, 64, 100}) {
    // Some blocks are empty, and the longer rounds take several messages.
    const auto blockOf = [](int rank) { return Bytes(size_t{700} * (rank % 4), static_cast<std::byte>(rank)); };
    std::vector<BruckAllGather> gathers;
    for (int rank = 0; rank < ranks; ++rank) {
      Bytes own;
      BruckAllGather::append(blockOf(rank), own);
      gathers.emplace_back(7, rank, ranks).add(rank, own);
    }
    int rounds = 0;
    int blocks = 0;
    for (; !std::ranges::all_of(gathers, &BruckAllGather::isComplete); ++rounds) {
      ASSERT_LT(rounds, ranks);
      std::vector<Bytes> arriving(ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        while (const int distance = gathers[rank].takeReadyRound()) {
          Bytes& frames = arriving[(rank - distance + ranks) % ranks];
          gathers[rank].sendRound(distance, [&](const ControlMessage& message) { message.appendTo(frames); });
        }
      }
      for (int rank = 0; rank < ranks; ++rank) {
        std::span<const std::byte> rest = arriving[rank];
        while (const auto message = decodeControl(rest, ranks)) {
          BruckAllGather::forEachBlock(message->origin, message->body, ranks, [&](int, auto) { ++blocks; });
          for (int copy = 0; copy < 2; ++copy) gathers[rank].add(message->origin, message->body);
        }
      }
    }
    EXPECT_LE(rounds, std::bit_width(static_cast<unsigned>(ranks - 1))) << ranks;
    EXPECT_EQ(blocks, ranks * (ranks - 1));
    for (const BruckAllGather& gather : gathers) {
      for (int rank = 0; rank < ranks; ++rank) ASSERT_TRUE(std::ranges::equal(gather.blockOf(rank), blockOf(rank)));
    }
  }
}

TEST(BruckAllGather, ABlockThatIsCutShortIsRefused) {
  Bytes body;
  BruckAllGather::append(Bytes(5), body);
  for (body.pop_back(); !body.empty(); body.pop_back()) EXPECT_THROW(BruckAllGather(0, 0, 2).add(1, body), Error);
}

TEST(ZeroRuns, ABlockComesBackAsItWasAndGrowsByAtMostTwoHeads) {
  std::mt19937 random(1);
  for (const size_t size : {0, 1, 15, 16, 17, 500, 65535, 65536}) {
    for (const unsigned spacing : {1, 2, 17, 100, 1'000'000}) {
      Bytes block(size);
      for (std::byte& each : block) each = std::byte(random() % spacing == 0 ? random() % 255 + 1 : 0);
      const Bytes encoded = encodeZeroRuns(block);
      EXPECT_LE(encoded.size(), size + 2 * sizeof(ZeroRun));
      EXPECT_TRUE(spacing < 100 || size < 500 || encoded.size() < size / 4) << size << " " << spacing;
      Bytes room(size, std::byte{7});
      EXPECT_EQ(decodeZeroRuns(encoded, room), size);
      EXPECT_EQ(room, block);
      EXPECT_EQ(decodeZeroRuns(encoded, {}), size);
    }
  }
}

TEST(ZeroRuns, NothingIsReadOrWrittenPastAnEnd) {
  Bytes encoded = encodeZeroRuns(Bytes(5, std::byte{1}));
  Bytes room(5);
  EXPECT_EQ(decodeZeroRuns(encoded, std::span(room).first(4)), 5);
  EXPECT_EQ(room.back(), std::byte{0});
  for (encoded.pop_back(); !encoded.empty(); encoded.pop_back()) EXPECT_THROW(decodeZeroRuns(encoded, room), Error);
}

TEST(ControlMessage, APartialMessageWaitsAndAnInvalidOneIsRefused) {
  const auto framed = [](const Departure& departure, int origin) {
    const auto body = std::as_bytes(std::span(&departure, 1));
    Bytes frame;
    ControlMessage{.kind = ControlMessage::Kind::departures, .origin = origin, .body = {body.begin(), body.end()}}
        .appendTo(frame);
    return frame;
  };
  const auto decodes = [](std::span<const std::byte> rest) { return decodeControl(rest, 4).has_value(); };
  Bytes good = framed({9, 3, 1}, 2);
  for (size_t length = 0; length < good.size(); ++length) EXPECT_FALSE(decodes(std::span(good).first(length)));
  EXPECT_TRUE(decodes(good));
  EXPECT_THROW(decodes(framed({9, 3, 1}, 4)), Error);
  EXPECT_THROW(decodes(framed({9, 4, 1}, 2)), Error);
  EXPECT_THROW(decodes(framed({9, -1, 1}, 2)), Error);
  EXPECT_THROW(decodes(framed({9, 3, 5}, 2)), Error);
  good[11] = std::byte{1};  // The top byte of the length.
  EXPECT_THROW(decodes(good), Error);
}

TEST(RankReport, DecodesAsSentAndNoDamageMakesItUnprintable) {
  const RankReport sent{.head = {.lastCall = 38, .rank = 2, .process = 77, .state = RankReport::State::running},
                        .host = "a",
                        .calls = {{38, {.count = 5120, .type = ncclFloat32}}},
                        .waits = {{38, 1500, 1, Wait::Kind::credit}},
                        .traffic = {{1, 4096, 5}}};
  Bytes encoded;
  sent.appendTo(encoded);
  const auto describe = [](std::span<const std::byte> rest) {
    const RankReport report = RankReport::decode(rest, 4);
    std::string words = report.name() + " " + report.activity();
    for (const LoggedCall& call : report.calls) words += "; " + call.signature.toString();
    return words;
  };
  EXPECT_EQ(describe(encoded),
            "rank 2 (host a, process 77) has waited 1.5 s in call 38 for credits from rank 1; "
            "AllReduce(count=5120, float32, sum)");
  int refused = 0;
  for (size_t at = 0; at < encoded.size(); ++at) {
    EXPECT_THROW(describe(std::span(encoded).first(at)), Error);
    Bytes damaged = encoded;
    damaged[at] = std::byte{0xfe};
    try {
      EXPECT_THAT(describe(damaged), testing::StartsWith("rank 2 "));
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 40);
}

}  // namespace
}  // namespace braid
