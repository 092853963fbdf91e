#include "transport/network/network_links.hpp"

#include <gmock/gmock.h>

#include "transport/slot_sizes.hpp"

namespace braid {
namespace {

/// Rank 0's network links in a job with one GPU on each host. The test plays the kernels and the wire.
class ProxiedLinks {
 public:
  explicit ProxiedLinks(int hosts, const Settings& settings = {})
      : links(linksOf(modelMachine(Fabric::sharedGpu, hosts, 1, {}, 1, settings))),
        lines_(links.lineBytes()),
        bulk_(links.bulkBytes()) {
    links.place(lines_.data(), bulk_.data(), 0);
  }

  void fillSlotFor(int peer, uint64_t sequence) const {
    Link link = links.link({0, 0, Route::pair, peer}, Direction::out);
    link.sequence = sequence;
    *link.filling() = fillingWord(Protocol::simple, 16);
    *link.header() = headerWord(sequence, 16);
  }

  /// How many passes it takes to find one frame, for that peer.
  int passesToFind(int peer) {
    std::vector<OutgoingFrame> frames;
    int passes = 0;
    for (; frames.empty() && passes < 1000; ++passes) links.collectFromActive(frames);
    EXPECT_THAT(frames, testing::ElementsAre(testing::Field(&OutgoingFrame::peer, peer)));
    return passes;
  }

  NetworkLinks links;

  static NetworkLinks linksOf(const Machine& machine) {
    std::vector<bool> remote(machine.ranks, true);
    remote[0] = false;
    return {machine, Wiring(Wiring::hostsOf(machine.hostOfRank), false), 0, remote, true};
  }

 private:
  std::vector<std::byte> lines_;
  std::vector<std::byte> bulk_;
};

TEST(NetworkLinks, APooledSlotLandsOnlyInTheBufferThatWasLent) {
  constexpr int kHosts = 64;
  constexpr uint32_t kBuffer = 1;
  const Machine machine = modelMachine(Fabric::sharedGpu, kHosts, 1, {}, 1, {});
  NetworkLinks links = ProxiedLinks::linksOf(machine);
  std::vector<std::byte> lines(links.lineBytes());
  std::vector<std::byte> bulk(links.bulkBytes());
  std::vector<std::byte> pools(2 * machine.networkPool.bytes());
  links.place(lines.data(), bulk.data(), 0);
  links.placePools(pools.data());
  const Link in = links.link({0, 0, Route::pair, 1}, Direction::in);
  const uint32_t slot = machine.networkPool.slotBytes(in.slots);
  ASSERT_GT(slot, in.bulkStride);
  const auto frame = [](uint32_t sequence, uint32_t bytes, uint64_t mark) {
    return Frame{.protocol = uint8_t(Protocol::simple),
                 .route = uint8_t(Route::pair),
                 .port = 1,
                 .sequence = sequence,
                 .bytes = bytes,
                 .header = headerWord(sequence, kMiB) | mark};
  };
  EXPECT_THROW(links.reserve(1, frame(0, 16, kPooledHeaderBit)), Error);
  links.reserve(1, frame(0, 16, 0));

  Grant::wordOf(in) = Grant::of(0, kBuffer + 1).word;
  *in.credit = 1;
  std::vector<OutgoingFrame> credits;
  links.collectCredits(1, credits);
  EXPECT_EQ(credits.at(0).frame.header, Grant::wordOf(in));
  EXPECT_THROW(links.reserve(1, frame(1, slot, 0)), Error);
  EXPECT_THROW(links.reserve(1, frame(1, slot + 1, kPooledHeaderBit)), Error);
  EXPECT_EQ(links.reserve(1, frame(1, slot, kPooledHeaderBit)).data(),
            links.pool(Direction::in).data() + size_t{kBuffer} * machine.networkPool.bufferBytes + slot);
}

TEST(NetworkLinks, APassLooksAtActiveLinksAndAtTheOthersInTurn) {
  constexpr int kLastPeer = 511;
  ProxiedLinks rank(kLastPeer + 1);
  rank.fillSlotFor(kLastPeer, 0);
  EXPECT_GT(rank.passesToFind(kLastPeer), 1);
  rank.fillSlotFor(kLastPeer, 1);
  EXPECT_EQ(rank.passesToFind(kLastPeer), 1);

  std::vector<OutgoingFrame> none;
  for (int pass = 0; pass < 5000; ++pass) rank.links.collectFromActive(none);
  EXPECT_THAT(none, testing::IsEmpty());
  rank.fillSlotFor(kLastPeer, 2);
  EXPECT_LT(rank.passesToFind(kLastPeer), 16);
}

TEST(NetworkLinks, ADelayedSlotIsPublishedOnceItIsDue) {
  ProxiedLinks rank(2, {.network = {.delayMicroseconds = 1e6}});
  const Frame frame{
      .protocol = indexOf(Protocol::simple), .route = indexOf(Route::pair), .port = 1, .header = headerWord(0, 0)};
  const uint64_t& header = *rank.links.link({0, 0, Route::pair, 1}, Direction::in).header();
  const Clock::time_point before = Clock::now();
  rank.links.reserve(1, frame);
  rank.links.deliver(frame);
  rank.links.releaseDelayed(before + std::chrono::milliseconds(999));
  EXPECT_EQ(header, 0);
  rank.links.releaseDelayed(Clock::now() + std::chrono::seconds(1));
  EXPECT_EQ(header, frame.header);
  EXPECT_FALSE(rank.links.holdsDelayed());
}

}  // namespace
}  // namespace braid
