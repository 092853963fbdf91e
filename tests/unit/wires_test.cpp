// Plans and slot sizes for GPUs that talk over NVLink, PCIe and networks.
#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "algorithm/buffers.hpp"
#include "plan/kernel_choice.hpp"
#include "plan/planner.hpp"
#include "transport/arena_layout.hpp"
#include "transport/network/network_links.hpp"
#include "transport/slot_sizes.hpp"
#include "transport/wire_windows.hpp"

namespace braid {
namespace {

using topology::Interconnect;

// What the topology search finds in hosts of 8 GPUs.
constexpr Interconnect kHopper{.ringBandwidth = 370.8, .treeBandwidth = 211.9, .directBandwidth = 370.8, .sm = 90};
constexpr Interconnect kBlackwell{.ringBandwidth = 721.8, .treeBandwidth = 412.5, .directBandwidth = 721.8, .sm = 100};
constexpr Interconnect kPcie{.allowsDirect = false,
                             .allNvlink = false,
                             .ringBandwidth = 24,
                             .treeBandwidth = 12,
                             .directBandwidth = 6,
                             .sm = 89};
constexpr Interconnect kHopperWithNics{.ringBandwidth = 360,
                                       .treeBandwidth = 206,
                                       .directBandwidth = 370.8,
                                       .networkBandwidth = 360,
                                       .exitGpus = 8,
                                       .sm = 90};
constexpr int kRingsWithNics = 16;

Machine oneHost(const Interconnect& wires, int ranks = 8, const Settings& settings = {}) {
  return modelMachine(wires.allNvlink ? Fabric::nvlink : Fabric::pcie, 1, ranks, wires, 1, settings);
}

Machine hopperHosts(int hosts, const Settings& settings = {}) {
  return modelMachine(Fabric::nvlink, hosts, 8, kHopperWithNics, kRingsWithNics, settings);
}

/// `bytes` is the size of the larger buffer.
Call floatCall(Collective kind, uint64_t bytes, int ranks, int root = 0) {
  const Blocks blocks = blocksOf(kind, ranks, true);
  const uint64_t count = std::max<uint64_t>(bytes / sizeof(float) / std::max(blocks.input, blocks.output), 1);
  return {.signature = {.count = count, .root = root, .collective = kind, .type = ncclFloat32}};
}

double predictedBusBandwidth(const Machine& machine, Collective kind, const Settings& settings = {}) {
  const Planner planner(machine, settings, 0);
  const Prediction time = planner.predict(planner.plan(floatCall(kind, 1024 * kMiB, machine.ranks)));
  return busFactor(kind, machine.ranks) * 1024 * kMiB / time.microseconds / 1e3;
}

/// Each of a host's rings enters at one GPU and leaves at the one before it.
Wiring rotatedRings(const Machine& machine) {
  std::vector<Wiring::Host> hosts = Wiring::hostsOf(machine.hostOfRank);
  for (Wiring::Host& host : hosts) {
    for (int ring = 1; ring < machine.channelMultiple; ++ring) {
      Wiring::Order& order = host.rings.emplace_back(Wiring::Order(host.rings.back()));
      std::ranges::rotate(order, order.begin() + 1);
    }
  }
  return {hosts, false};
}

size_t slotBytesOf(const Machine& machine, const Wiring& wiring, int rank) {
  std::vector<bool> remote(machine.ranks);
  for (int peer = 0; peer < machine.ranks; ++peer) remote[peer] = machine.hostOfRank[peer] != machine.hostOfRank[rank];
  const NetworkLinks links(machine, wiring, rank, remote, true);
  return ArenaLayout(machine).bytes() + links.lineBytes() + links.bulkBytes() + 2 * machine.networkPool.bytes() +
         machine.scratchBytes() * machine.routes[indexOf(Route::cube)].channels;
}

uint64_t windowOf(const RouteCapacity& route, int slots) {
  return uint64_t{route.slotPayload[indexOf(Protocol::simple)]} * slots * route.channels;
}

/// What a long send from rank 0 keeps in flight.
uint64_t windowOfSend(const Machine& machine, int peer) {
  const Shape shape = Planner(machine, {}, 0).plan(floatCall(Collective::send, 1024 * kMiB, 1, peer)).shape;
  const bool leavesHost = machine.hostOfRank[peer] != 0;
  const RouteCapacity& pair = machine.capacityAt(0, Route::pair, peer);
  const uint32_t slot =
      shape.usesPool != 0 ? machine.pooledSlotBytes(machine.distanceBetween(0, peer), leavesHost) : shape.chunk;
  return uint64_t{slot} * shape.channels * (leavesHost ? pair.networkSlots : pair.slots);
}

TEST(Wires, ARankHoldsNoMoreThanItsLimitAndThanThePlanSays) {
  for (const uint64_t linkBytes : {size_t{0}, 16 * kMiB}) {
    const Settings settings{.linkBytes = linkBytes};
    std::vector<Machine> machines;
    for (const int ranks : {2, 3, 8, 16, 72}) machines.push_back(oneHost(kBlackwell, ranks, settings));
    for (const int hosts : {2, 3, 16, 128}) machines.push_back(hopperHosts(hosts, settings));
    for (const Machine& machine : machines) {
      const Wiring wiring = rotatedRings(machine);
      const size_t said = bytesHeldByRank(machine);
      EXPECT_LE(said, machine.network == Network::none ? kMostBytesOnOneHost : kMostBytesWithNetwork) << machine.ranks;
      for (const int rank : {0, 1, machine.ranks / 2, machine.ranks - 1})
        EXPECT_LE(slotBytesOf(machine, wiring, rank), said) << machine.ranks << " ranks, rank " << rank;
    }
  }
}

TEST(Wires, AMachineTakesOnlyTheBlocksThatItsWiresNeed) {
  EXPECT_EQ(oneHost(kPcie).maxChannels, 4);
  EXPECT_EQ(oneHost(kHopper).maxChannels, 24);
  EXPECT_EQ(oneHost(kBlackwell).maxChannels, 48);
  EXPECT_EQ(oneHost(kHopper, 8, {.maxChannels = 8}).maxChannels, 8);
}

TEST(Wires, RanksThatAgreeOnTheChannelsHaveTheSameSlots) {
  const Machine usual = hopperHosts(16);
  const Machine told = hopperHosts(16, {.maxChannels = usual.maxChannels});
  EXPECT_EQ(ArenaLayout(told).bytes(), ArenaLayout(usual).bytes());
  EXPECT_EQ(bytesHeldByRank(told), bytesHeldByRank(usual));
}

TEST(Wires, SmallAllReducesAreFusedOnceTheyOutnumberTheirRoutesChannels) {
  const Settings settings{.fusionBytes = kMiB};
  const Planner planner(hopperHosts(16), settings, 0);
  EXPECT_EQ(planner.schedule(std::vector(8, floatCall(Collective::allReduce, kKiB, 128))).collectives.size(), 1);
}

TEST(Wires, APairsWindowDoesNotShrinkAsTheJobGrows) {
  // 371 GB/s inside a host and 45 between hosts, over round trips of 5 and 26 microseconds.
  for (const int ranks : {2, 8, 72}) EXPECT_GE(windowOfSend(oneHost(kHopper, ranks), 1), 371 * 5'000) << ranks;
  for (const int hosts : {2, 16, 128}) {
    EXPECT_GE(windowOfSend(hopperHosts(hosts), 1), 371 * 5'000) << hosts;
    for (const int peer : {8, 9})
      EXPECT_GE(windowOfSend(hopperHosts(hosts), peer), 45 * 23'000) << hosts << " " << peer;
  }
  const auto shared = [](int ranks) { return modelMachine(Fabric::sharedGpu, 1, ranks, {}, 1, {.maxChannels = 8}); };
  for (const int ranks : {8, 16}) EXPECT_EQ(windowOfSend(shared(ranks), 1), windowOfSend(shared(2), 1)) << ranks;
  const Machine oneGpuEach =
      modelMachine(Fabric::sharedGpu, 16, 1,
                   {.ringBandwidth = 45, .treeBandwidth = 45, .networkBandwidth = 45, .exitGpus = 1, .sm = 90}, 1, {});
  const RouteCapacity& stage = oneGpuEach.capacityOf(Route::pair, Distance::rail);
  EXPECT_GE(windowOf(stage, stage.networkSlots), 45 * 26'000);
}

TEST(Wires, BothEndsOfASendPlanAlikeWithinTheirLinks) {
  const Machine machine = hopperHosts(16);
  const Planner sender(machine, {}, 0);
  for (const int peer : {1, 8, 9, 127}) {
    const Planner receiver(machine, {}, peer);
    const RouteCapacity& links = machine.capacityAt(0, Route::pair, peer);
    for (uint64_t bytes = 4; bytes <= 1024 * kMiB; bytes *= 3) {
      const Task send = sender.plan(floatCall(Collective::send, bytes, 1, peer));
      const Task receive = receiver.plan(floatCall(Collective::receive, bytes, 1, 0));
      const auto onWire = [](const Task& task) {
        return std::tuple(task.protocol, task.shape.channels, task.shape.chunk);
      };
      EXPECT_EQ(onWire(send), onWire(receive));
      EXPECT_LE(send.shape.channels, links.channels);
      EXPECT_LE(send.shape.chunk, links.slotPayload[indexOf(send.protocol)]);
    }
  }
}

TEST(Wires, EveryTaskOfAGroupFitsItsRoutesAndItsKernel) {
  std::mt19937_64 random(3);
  for (const Machine& machine : {oneHost(kHopper), oneHost(kPcie), hopperHosts(2), hopperHosts(6)}) {
    const Planner planner(machine, {}, 0);
    for (int group = 0; group < 100; ++group) {
      std::vector<Call> calls(1 + random() % 12);
      for (Call& call : calls)
        call = floatCall(Collective(random() % 5), random() >> (34 + random() % 28), machine.ranks);
      for (const Task& task : planner.schedule(calls).collectives) {
        const Shape& shape = task.shape;
        const RouteCapacity& route = machine.routes[indexOf(routeOf(shape.algorithm))];
        ASSERT_LE(task.firstChannel + shape.channels, route.channels) << nameOf(shape.algorithm);
        ASSERT_LE(2 * shape.lag, std::min(route.slots, route.networkSlots)) << nameOf(shape.algorithm);
        ASSERT_LE(scratchBytesOf(shape), machine.scratchBytes());
        const uint32_t tiles = ceilDiv(shape.chunk, gpuFormat(task.protocol).payload);
        ASSERT_TRUE(task.kernel != Kernel::ring || tiles <= kMostRingTiles);
        ASSERT_TRUE(!isDirectKernel(task.kernel) || tiles <= uint32_t(mostDirectTiles(machine.ranks)));
      }
    }
  }
}

TEST(Wires, NcclsSizeSettingsApply) {
  const auto ringOf = [](const Machine& machine) {
    const RouteCapacity& ring = machine.routes[indexOf(Route::ring)];
    return windowOf(ring, ring.slots) / ring.channels;
  };
  EXPECT_EQ(ringOf(oneHost(kPcie, 8, {.linkBytes = kMiB})), kMiB);
  EXPECT_EQ(ringOf(oneHost(kHopper, 8, {.linkBytes = 64 * kKiB})), 64 * kKiB);
  // On one GPU a larger buffer would only leave L2.
  const auto shared = [](uint64_t bytes) { return modelMachine(Fabric::sharedGpu, 1, 4, {}, 1, {.linkBytes = bytes}); };
  EXPECT_EQ(ringOf(shared(16 * kKiB)), 16 * kKiB);
  EXPECT_EQ(ringOf(shared(8 * kMiB)), ringOf(shared(0)));

  const Settings chunked{.network = {.transferChunkBytes = 16 * kKiB}};
  for (const Machine& machine : {hopperHosts(2, chunked), modelMachine(Fabric::cpu, 2, 8, {}, 1, chunked)}) {
    const Planner planner(machine, chunked, 0);
    EXPECT_EQ(planner.plan(floatCall(Collective::send, 64 * kMiB, 1, 8)).shape.chunk, 16 * kKiB);
    EXPECT_GT(planner.plan(floatCall(Collective::send, 64 * kMiB, 1, 1)).shape.chunk, 16 * kKiB);
  }
}

TEST(Wires, TheModelExpectsLargeCallsToFillThemAndNoMore) {
  const auto fills = [](double wire) { return testing::AllOf(testing::Ge(0.83 * wire), testing::Le(wire)); };
  const Settings ring{.algorithms = "Ring"};
  EXPECT_THAT(predictedBusBandwidth(oneHost(kHopper), Collective::allReduce, ring), fills(370.8));
  EXPECT_THAT(predictedBusBandwidth(oneHost(kHopper), Collective::allToAll), fills(370.8));
  EXPECT_THAT(predictedBusBandwidth(oneHost(kBlackwell), Collective::allReduce, ring), fills(721.8));
  EXPECT_THAT(predictedBusBandwidth(oneHost(kPcie), Collective::allReduce), fills(24));
  for (const int hosts : {2, 16}) {
    EXPECT_THAT(predictedBusBandwidth(hopperHosts(hosts), Collective::allReduce, ring), fills(360)) << hosts;
    EXPECT_THAT(predictedBusBandwidth(hopperHosts(hosts), Collective::allGather), fills(400)) << hosts;
  }
  EXPECT_THAT(predictedBusBandwidth(hopperHosts(2), Collective::broadcast), fills(360));
  // Seven of the eight NICs carry it, less the time to fill the chain. A root that served a rail could reach only 212.
  EXPECT_THAT(predictedBusBandwidth(hopperHosts(16), Collective::broadcast),
              testing::AllOf(testing::Ge(250), testing::Le(315)));
}

TEST(Wires, ABroadcastSparesItsRootOnlyWhereTheNicsOutrunIt) {
  const Settings hierarchical{.algorithms = "Hierarchical"};
  for (const auto& [network, spares] : {std::pair(400.0, true), {100.0, false}}) {
    topology::Interconnect wires = kHopperWithNics;
    wires.networkBandwidth = network;
    const Planner planner(modelMachine(Fabric::nvlink, 4, 8, wires, kRingsWithNics, hierarchical), hierarchical, 0);
    EXPECT_EQ(planner.plan(floatCall(Collective::broadcast, 64 * kMiB, 32)).shape.sparesRoot, spares) << network;
  }
}

TEST(Wires, TheModelSeesAWindowThatIsTooSmall) {
  const Settings starved{.algorithms = "Ring", .linkBytes = 32 * kKiB};
  const Planner planner(hopperHosts(2, starved), starved, 0);
  const Prediction time = planner.predict(planner.plan(floatCall(Collective::allReduce, 1024 * kMiB, 16)));
  EXPECT_EQ(time.limit, Limit::window);
  EXPECT_LT(predictedBusBandwidth(hopperHosts(2, starved), Collective::allReduce, starved), 360 / 4);
}

TEST(Wires, ASmallAllReduceCrossesTheNetworkOnceOrTwice) {
  for (const auto& [hosts, crossings] : {std::pair(3, 1), {16, 1}, {24, 2}, {128, 2}}) {
    const Machine machine = hopperHosts(hosts);
    const Shape shape = Planner(machine, {}, 0).plan(floatCall(Collective::allReduce, kKiB, machine.ranks)).shape;
    const Hops hops = hopCount(shape.algorithm, shape.collective, rotatedRings(machine).commSize());
    EXPECT_EQ(std::pair(hops.all, hops.betweenHosts), std::pair(crossings + 2, crossings)) << hosts;
  }
}

TEST(Wires, EveryProtocolPaysForItsWindowUnderADelay) {
  constexpr double kDelay = 4000;
  const Machine machine = modelMachine(Fabric::cpu, 2, 1, {}, 1, {.network = {.delayMicroseconds = kDelay}});
  const CostModel model(machine);
  for (const Protocol protocol : {Protocol::ll, Protocol::ll128, Protocol::simple}) {
    const Choice choice{Algorithm::oneShot, protocol};
    const Shape shape = model.cut(Collective::allToAll, 8 * kMiB, choice);
    const double windows = double(shape.rounds) / machine.capacityOf(Route::mesh, Distance::host).networkSlots;
    EXPECT_GT(model.predict(shape, choice).microseconds, windows * 2 * kDelay) << nameOf(protocol);
  }
  EXPECT_EQ(Planner(machine, {}, 0).plan(floatCall(Collective::allToAll, 16 * kMiB, 2)).protocol, Protocol::simple);
}

TEST(Wires, ARailJoinsTheSameGpuOfEachHostWhateverTheRings) {
  using Order = Wiring::Order;
  const Wiring wiring({{.rings = {Order{0, 2, 1}, Order{1, 0, 2}}}, {.rings = {Order{5, 4, 3}}}}, false);
  for (const int channel : {0, 1}) {
    for (int rank = 0; rank < 6; ++rank)
      EXPECT_EQ(wiring.farEnd({rank, channel, Route::inward, 3}, Direction::out).value_or(Terminal{-1}).rank,
                (rank + 3) % 6);
  }
}

TEST(Wires, SmallFloatsAreNotSummedDirectlyBetweenHostsOfSeveralGpus) {
  Call call = floatCall(Collective::allReduce, 256 * kMiB, 16);
  call.signature.type = ncclBfloat16;
  EXPECT_FALSE(isDirect(Planner(hopperHosts(2), {}, 0).plan(call).shape.algorithm));
  EXPECT_TRUE(isExact(Planner(oneHost(kHopper), {}, 0).plan(call).shape.algorithm));
}

}  // namespace
}  // namespace braid
