#include <gmock/gmock.h>

#include <map>

#include "executor/cpu/lines.hpp"
#include "transport/link_table.hpp"
#include "transport/slot_sizes.hpp"

namespace braid {
namespace {

/// Two CPU ranks' ends of one ring link.
class OneLink : public testing::Test {
 protected:
  static constexpr uint32_t kBytes = 64;

  void send(uint64_t sequence, uint32_t bytes, Protocol protocol) {
    link_.sequence = sequence;
    link_.cleanIfDue();
    cpu::fillSlot(link_, protocol, payload_.data(), bytes, writer_);
  }

  bool looksArrived(uint64_t sequence, Protocol protocol) {
    link_.sequence = sequence;
    return cpu::linesHaveArrived(link_, protocol, kBytes);
  }

  [[nodiscard]] uint64_t slots() const { return link_.slots; }

 private:
  ArenaLayout layout_{Machine{.ranks = 2, .routes = cpuRoutes(2, 1)}};
  std::vector<std::byte> arena_{layout_.bytes()};
  Link link_ = layout_.link({0, 0, Route::mesh, 1}, arena_.data(), {1, 0, Route::mesh, 0}, arena_.data());
  std::array<std::byte, kBytes> payload_{};
  cpu::SlotWriter writer_;
};

TEST_F(OneLink, ASlotIsFullOnlyWhenAllItsLinesAre) {
  for (const Protocol protocol : {Protocol::ll, Protocol::ll128}) {
    EXPECT_FALSE(looksArrived(0, protocol));
    send(0, kBytes - 8, protocol);
    EXPECT_FALSE(looksArrived(0, protocol));
    send(0, kBytes, protocol);
    EXPECT_TRUE(looksArrived(0, protocol));
    EXPECT_FALSE(looksArrived(slots(), protocol));
  }
}

TEST(Credit, OfZeroCountsOnlyWhereTheSequenceWraps) {
  Link link{.sequence = 1000, .creditSeen = 1000, .slots = 4};
  link.noteCredit(0);
  EXPECT_TRUE(link.hasRoom());
  link = {.sequence = 0, .creditSeen = UINT64_MAX - 3, .slots = 4};
  ASSERT_FALSE(link.hasRoom());
  link.noteCredit(0);
  EXPECT_TRUE(link.hasRoom());
}

TEST_F(OneLink, OldWordsDoNotPassForNewAfterTheFlagWraps) {
  constexpr uint64_t kLap = uint64_t{1} << 32;
  for (uint64_t slot = 0; slot < slots(); ++slot) {
    send(slot, kBytes, Protocol::ll);
    EXPECT_TRUE(looksArrived(kLap + slot, Protocol::ll)) << "this is the hazard";
  }
  for (uint64_t sequence = kLap - 100; sequence < kLap; ++sequence) send(sequence, 4, Protocol::simple);
  for (uint64_t slot = 0; slot < slots(); ++slot) EXPECT_FALSE(looksArrived(kLap + slot, Protocol::ll)) << slot;
}

TEST(Arena, StaysWithinItsBudgetOnAGpu) {
  for (int ranks = 2; ranks <= 64; ++ranks) {
    for (const int channels : {1, 2, 8, 16, 32}) {
      const Machine machine{.fabric = Fabric::sharedGpu, .ranks = ranks, .routes = gpuRoutes(ranks, channels)};
      EXPECT_LE(ArenaLayout(machine).bytes(), 30 * kMiB) << ranks << " ranks, " << channels << " channels";
      const Machine withPool = modelMachine(Fabric::sharedGpu, 1, ranks, {}, 1, {.maxChannels = channels});
      EXPECT_LE(ArenaLayout(withPool).bytes(), 34 * kMiB) << ranks << " ranks, " << channels << " channels";
    }
  }
}

/// All the memory that each link's sender writes, which no two may share.
void claimWrites(const Link& link, std::map<const std::byte*, size_t>& written) {
  if (link.peer < 0) return;
  EXPECT_TRUE(written.emplace(reinterpret_cast<const std::byte*>(link.credit), sizeof(uint64_t)).second);
  EXPECT_TRUE(!link.writesLines || written.emplace(link.lines, size_t{link.lineStride} * link.slots).second);
  EXPECT_TRUE(!link.writesBulk || written.emplace(link.bulk, size_t{link.bulkStride} * link.slots).second);
}

TEST(Arena, NoTwoLinksOverlap) {
  constexpr int kRanks = 5;
  for (const Machine& machine : {Machine{.ranks = kRanks, .routes = cpuRoutes(kRanks, 2)},
                                 Machine{.fabric = Fabric::nvlink, .ranks = kRanks, .routes = gpuRoutes(kRanks, 2)}}) {
    const size_t bytes = ArenaLayout(machine).bytes();
    std::vector<std::byte> arenas(kRanks * bytes);
    std::map<const std::byte*, size_t> written;
    for (int rank = 0; rank < kRanks; ++rank) {
      written[&arenas[rank * bytes]] = ArenaLayout::kReservedBytes;
      std::vector<ArenaPair> pairs(kRanks);
      for (int peer = 0; peer < kRanks; ++peer) pairs[peer] = {&arenas[rank * bytes], &arenas[peer * bytes]};
      LinkTable table(machine, Wiring(kRanks), rank, pairs, 0);
      for (size_t route = 0; route < kRouteCount; ++route) {
        for (int channel = 0; channel < machine.routes[route].channels; ++channel) {
          for (const Link& link : table.ports(static_cast<Route>(route), channel, Direction::out))
            claimWrites(link, written);
        }
      }
    }
    const std::byte* end = arenas.data();
    for (const auto& [start, length] : written) {
      ASSERT_GE(start, end);
      end = start + length;
    }
    EXPECT_LE(end, arenas.data() + arenas.size());
  }
}

}  // namespace
}  // namespace braid
