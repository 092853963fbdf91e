// The sends and receives of collectives that run as such, in jobs that are too large for the verifier.
#include "algorithm/transfers.hpp"

#include <gmock/gmock.h>

#include <set>

#include "bootstrap/limits.hpp"
#include "plan/planner.hpp"
#include "transport/slot_sizes.hpp"

namespace braid {
namespace {

constexpr int64_t kApart = int64_t{1} << 50;

constexpr topology::Interconnect kHostWithNics{
    .ringBandwidth = 360, .directBandwidth = 370.8, .networkBandwidth = 360, .exitGpus = 8, .sm = 90};

Shape allToAll(uint64_t blockBytes, int hosts, int places) {
  return {.bytes = blockBytes,
          .rank = 7,
          .ranks = hosts * places,
          .collective = Collective::allToAll,
          .domains = static_cast<uint16_t>(hosts)};
}

LoweredCollective lowerAllToAll(const Planner& planner, uint64_t bytes) {
  const Call call{.signature = {.count = bytes / planner.machine().ranks, .collective = Collective::allToAll}};
  return planner.schedule({&call, 1}).lowered.at(0);
}

TEST(AsTransfers, AllToAllReachesEveryPeerOfTheLargestCommunicator) {
  const Shape shape = allToAll(4, 1, kMaxRanks);
  const auto exchanges = resolveToTransfers(shape, kApart);
  ASSERT_EQ(exchanges.size(), 1);
  const auto isWithAPeer = [&](const BlockTransfer& each) { return each.peer != shape.rank; };
  EXPECT_EQ(std::ranges::count_if(exchanges.front(), isWithAPeer), 2 * (kMaxRanks - 1));
}

TEST(AsTransfers, AlongTheRailsEachExchangeFitsALaunchAndEachHostHasOnePeer) {
  for (const auto& [hosts, places] : {std::pair(16, 8), {kMaxRanks / 8, 8}, {455, 72}, {kMaxRanks / 2, 2}}) {
    std::set<int> peers;
    for (const Exchange& exchange : resolveToTransfers(allToAll(4, hosts, places), kApart)) {
      EXPECT_LT(exchange.size(), 8000) << hosts;
      for (const BlockTransfer& transfer : exchange) peers.insert(transfer.peer);
    }
    EXPECT_EQ(peers.size(), places + hosts - 1);
  }
}

// Only from 2,049 ranks on are the hosts divided into bands. This follows the blocks through one rank's output.
TEST(AsTransfers, InBandsOfHostsABlockIsForwardedOnlyAfterItHasComeAndBothEndsAgree) {
  constexpr int kPlaces = 8;
  for (const int hosts : {257, 1000}) {
    Shape shape = allToAll(1, hosts, kPlaces);
    const auto exchanges = resolveToTransfers(shape, kApart);
    EXPECT_GT(exchanges.size(), 2);
    std::vector<int> writes(shape.ranks);
    for (size_t index = 0; index < exchanges.size(); ++index) {
      const std::vector<int> before = writes;
      for (const BlockTransfer& transfer : exchanges[index]) {
        for (int block = 0; block < transfer.blocks; ++block) {
          if (transfer.output != kNowhere) ++writes[transfer.output + block];
          ASSERT_TRUE(!transfer.forwards || before[transfer.input + block] == 1);
        }
        if (!transfer.forwards || transfer.peer % 7 != 0) continue;
        Shape far = shape;
        far.rank = transfer.peer;
        EXPECT_EQ(std::ranges::count(resolveToTransfers(far, kApart)[index], shape.rank, &BlockTransfer::peer), 2);
      }
    }
    for (int block = 0; block < shape.ranks; ++block) EXPECT_EQ(writes[block], block < kPlaces ? 1 : 2) << block;
  }
}

TEST(AsTransfers, TheRailsNeedNvlinkAndHostsOfEquallyManyConsecutiveRanks) {
  const auto hostsOnRails = [](std::vector<int32_t> hostOfRank, bool allNvlink) {
    Machine machine{.fabric = Fabric::nvlink,
                    .ranks = static_cast<int>(hostOfRank.size()),
                    .network = Network::rdma,
                    .hostOfRank = std::move(hostOfRank),
                    .interconnect = kHostWithNics};
    machine.interconnect.allNvlink = allNvlink;
    sizeMachine(machine, kMaxChannels, {});
    return machine.hostsOnRails;
  };
  EXPECT_EQ(hostsOnRails({0, 0, 1, 1, 2, 2}, true), 3);
  EXPECT_EQ(hostsOnRails({0, 0, 1, 1, 2, 2}, false), 1);
  EXPECT_EQ(hostsOnRails({0, 1, 2, 0, 1, 2}, true), 1);
  EXPECT_EQ(hostsOnRails({0, 0, 1, 1, 1, 2}, true), 1);
  EXPECT_EQ(hostsOnRails({0, 1, 2}, true), 1);
}

TEST(AsTransfers, TheModelExpectsALargeJobsAllToAllToFillItsNicsOnlyAlongTheRails) {
  constexpr uint64_t kBytes = 1024 * kMiB;
  const auto gigabytesPerSecond = [](const Settings& settings) {
    const Planner planner(modelMachine(Fabric::nvlink, 128, 8, kHostWithNics, 16, settings), settings, 0);
    return kBytes / planner.predict(lowerAllToAll(planner, kBytes)).microseconds / 1e3;
  };
  EXPECT_THAT(gigabytesPerSecond({}), testing::AllOf(testing::Ge(0.8 * 45), testing::Le(45.0 * 128 / 127)));
  EXPECT_LT(gigabytesPerSecond({.network = {.pxnDisabled = true}}), 45 / 2);
}

}  // namespace
}  // namespace braid
