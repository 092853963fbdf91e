#include <gmock/gmock.h>

#include <random>

#include "algorithm/wiring.hpp"
#include "base/error.hpp"
#include "plan/gpu_sharing.hpp"
#include "plan/kernel_choice.hpp"
#include "plan/planner.hpp"
#include "protocol/link.hpp"
#include "transport/slot_sizes.hpp"

namespace braid {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Machine gpuMachine(int ranks, Fabric fabric = Fabric::sharedGpu) {
  return {.fabric = fabric, .ranks = ranks, .maxChannels = 16, .routes = gpuRoutes(ranks, 16)};
}

Call callOf(Collective kind, uint64_t bytes, int root = 0) {
  return {.signature = {.count = bytes, .root = root, .collective = kind, .type = ncclUint8}};
}

std::vector<Algorithm> allowed(const std::string& list, Collective kind) {
  return enabledAlgorithms(gpuMachine(4), {.algorithms = list}).algorithms[indexOf(kind)];
}

TEST(Planner, ALargeBroadcastOnASharedGpuTakesTwoShots) {
  for (const int ranks : {6, 8}) {
    const Planner planner(gpuMachine(ranks), {}, 0, false);
    EXPECT_EQ(planner.plan(callOf(Collective::broadcast, 4 * kMiB)).shape.algorithm, Algorithm::ring);
    for (const uint64_t bytes : {16 * kMiB, 64 * kMiB, 256 * kMiB})
      EXPECT_EQ(planner.plan(callOf(Collective::broadcast, bytes)).shape.algorithm, Algorithm::twoShot) << bytes;
  }
  const Machine four{.fabric = Fabric::sharedGpu, .ranks = 4, .maxChannels = 32, .routes = gpuRoutes(4, 32)};
  EXPECT_EQ(Planner(four, {}, 0, false).plan(callOf(Collective::broadcast, 64 * kMiB)).shape.algorithm,
            Algorithm::ring);
}

TEST(EnabledAlgorithms, ReadsNcclsSyntax) {
  EXPECT_THAT(allowed(" tree , RING", Collective::allReduce), ElementsAre(Algorithm::ring, Algorithm::tree));
  EXPECT_THAT(allowed("^oneshot,Ring", Collective::allReduce), ElementsAre(Algorithm::twoShot, Algorithm::tree));
  EXPECT_EQ(allowed("^NVLS", Collective::allReduce).size(), 4);
  EXPECT_THAT(allowed("ring,collnetdirect;allreduce:tree", Collective::allReduce), ElementsAre(Algorithm::tree));
  EXPECT_THAT(allowed("ring,collnetdirect;allreduce:tree", Collective::broadcast), ElementsAre(Algorithm::ring));
  EXPECT_THAT(allowed("all_reduce:two_shot,Rnig", Collective::allReduce), ElementsAre(Algorithm::twoShot));
  EXPECT_THAT(allowed("Tree", Collective::allGather), ElementsAre(Algorithm::oneShot, Algorithm::ring));
}

TEST(EnabledAlgorithms, WarnsOnceOfAListThatCannotBeObeyedAndKeepsTheUsualChoices) {
  const auto warns = [](const Machine& machine, const Settings& settings, const std::string& cause) {
    const EnabledAlgorithms enabled = enabledAlgorithms(machine, settings);
    const EnabledAlgorithms usual = enabledAlgorithms(machine, {.deterministic = settings.deterministic});
    EXPECT_THAT(enabled.warnings, ElementsAre(testing::Field(&ListWarning::message, HasSubstr(cause))));
    EXPECT_EQ(enabled.algorithms[indexOf(Collective::allReduce)], usual.algorithms[indexOf(Collective::allReduce)]);
    EXPECT_EQ(enabled.algorithms[indexOf(Collective::allGather)], usual.algorithms[indexOf(Collective::allGather)]);
    EXPECT_EQ(enabled.protocols, usual.protocols);
  };
  warns(gpuMachine(4), {.algorithms = "Rnig"}, "NCCL_ALGO=Rnig: 'Rnig' is ignored, since it is none of OneShot, Two");
  warns(gpuMachine(4), {.algorithms = "NVLS"}, "can run AllReduce here");
  warns(gpuMachine(4), {.algorithms = "allgather:tree"}, "AllGather here, so Braid chooses among what can: OneShot, R");
  warns(gpuMachine(4), {.algorithms = "everything:ring"}, "'everything' is ignored, since it is none of AllReduce");
  warns(gpuMachine(4), {.algorithms = "Ring;allgather:^NVLS", .deterministic = true}, "what can: OneShot, TwoShot");
  warns(modelMachine(Fabric::nvlink, 1, 17, {}, 1, {}), {.algorithms = "allreduce:Ring", .deterministic = true},
        "what can: Doubling, Halving");
  warns(gpuMachine(4), {.algorithms = "Hierarchical", .deterministic = true}, "BRAID_DETERMINISTIC=1 overrides it");
  warns(gpuMachine(4, Fabric::pcie), {.protocols = "LL128"}, "what can: LL, Simple");
  warns(gpuMachine(4), {.protocols = "^LL,LL128,Simple"}, "NCCL_PROTO=^LL,LL128,Simple: it leaves nothing");
}

TEST(EnabledAlgorithms, RefusesAnAlgorithmOfBraidsOwnThatCannotRun) {
  EXPECT_THAT([] { enabledAlgorithms(gpuMachine(17), {.algorithms = "OneShot"}); },
              ThrowsMessage<Error>(HasSubstr("what can: Ring, Tree")));
}

TEST(GpuSharing, IsRefusedBesideAnUnusedGpu) {
  const auto refusal = [](const std::vector<GpuUse>& ranks, std::optional<bool> allowed) -> std::string {
    try {
      checkSharing(ranks, allowed);
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  };
  const GpuUse onFirst{1, {1, 2}};
  const GpuUse onSecond{2, {1, 2}};
  EXPECT_THAT(refusal({onFirst, onFirst}, {}), HasSubstr("Duplicate GPU detected: ranks 0,1 share one while another"));
  EXPECT_EQ(refusal({onFirst, onFirst}, true), "");
  EXPECT_EQ(refusal({onFirst, onSecond, onFirst}, {}), "");
  EXPECT_THAT(refusal({onFirst, onSecond, onFirst}, false), HasSubstr("ranks 0,2"));
  EXPECT_EQ(refusal({onFirst, onSecond}, false), "");
  // A sub-group of a job that uses the other GPU too.
  const std::vector<GpuUse> subGroup(2, {1, {}, 5});
  EXPECT_EQ(refusal(subGroup, {}), "");
  EXPECT_EQ(mostSharers(subGroup), 5);
  EXPECT_EQ(mostSharers(std::vector{onFirst, onSecond, onFirst}), 2);
}

TEST(GpuSharing, DecidesHowKernelsAreLaunched) {
  const auto on = [](uint64_t gpu, uint64_t process, bool underMps) {
    return GpuUse{.own = gpu, .isTimeSliced = !underMps, .process = process};
  };
  EXPECT_EQ(launchingOf(std::vector{on(1, 1, false), on(2, 1, false)}), Launching::alone);
  EXPECT_EQ(launchingOf(std::vector{on(1, 1, true), on(1, 2, true)}), Launching::alone);
  EXPECT_EQ(launchingOf(std::vector{on(1, 1, false), on(1, 1, false)}), Launching::together);
  EXPECT_EQ(launchingOf(std::vector{on(1, 1, false), on(2, 2, false), on(2, 3, false)}), Launching::timeSliced);
}

TEST(Planner, TimeSlicedRanksGetDirectAlgorithms) {
  for (const int ranks : {2, 4, 16}) {
    Machine machine = gpuMachine(ranks);
    machine.launching = Launching::timeSliced;
    const Planner planner(machine, {}, 0);
    for (size_t kind = 0; kind < kCollectiveCount; ++kind) {
      for (uint64_t bytes = 1; bytes <= 1024 * kMiB; bytes *= 2) {
        EXPECT_TRUE(isDirect(planner.plan(callOf(static_cast<Collective>(kind), bytes)).shape.algorithm)) << bytes;
      }
    }
  }
}

TEST(Planner, SeeksZeroCopyOnlyWhereItPaysAndIsAllowed) {
  const auto seeks = [](Fabric fabric, const Settings& settings, uint64_t bytes) {
    return Planner(gpuMachine(4, fabric), settings, 0).plan(callOf(Collective::allReduce, bytes)).seeksZeroCopy;
  };
  EXPECT_TRUE(seeks(Fabric::nvlink, {}, 16 * kMiB));
  EXPECT_FALSE(seeks(Fabric::nvlink, {}, 4 * kKiB));
  EXPECT_FALSE(seeks(Fabric::pcie, {}, 16 * kMiB));
  EXPECT_FALSE(seeks(Fabric::nvlink, {.algorithms = "Ring"}, 16 * kMiB));
  EXPECT_FALSE(seeks(Fabric::nvlink, {.protocols = "^Simple"}, 16 * kMiB));
}

TEST(Planner, AGroupsLargeCallsRunInTheirPlacesAsLoneCalls) {
  const std::array calls{callOf(Collective::allGather, 16 * kMiB), callOf(Collective::broadcast, kKiB),
                         callOf(Collective::allReduce, 32 * kMiB), callOf(Collective::allGather, kKiB)};
  const Planner planner(gpuMachine(4), {}, 0);
  const std::vector<Task> tasks = planner.schedule(calls).collectives;
  ASSERT_EQ(tasks.size(), 4);
  for (const Task& small : {tasks[1], tasks[3]}) EXPECT_FALSE(small.isAlone || small.seeksZeroCopy);
  for (const Task& large : {tasks[0], tasks[2]}) {
    const Task lone = planner.plan(calls.at(large.signature.place));
    EXPECT_TRUE(large.isAlone && large.seeksZeroCopy);
    EXPECT_EQ(std::tuple(large.shape.algorithm, large.protocol, large.shape.channels, large.firstChannel),
              std::tuple(lone.shape.algorithm, lone.protocol, lone.shape.channels, 0));
  }
}

TEST(Planner, OnlySoManyOfAGroupsCallsTakeALaunchEach) {
  const std::vector calls(1000, callOf(Collective::broadcast, 32 * kMiB));
  const Schedule schedule = Planner(gpuMachine(4), {}, 0).schedule(calls);
  EXPECT_EQ(std::ranges::count_if(schedule.collectives, &Task::isAlone), kMostCallsApart);
}

TEST(Planner, ChoosesEachCallsKernel) {
  const auto kernelOf = [](const Settings& settings, uint64_t bytes, Launching launching = Launching::alone,
                           Factor factor = Factor::none) {
    Machine machine = gpuMachine(4);
    machine.launching = launching;
    Call call = callOf(Collective::allReduce, bytes);
    call.factor = factor;
    return Planner(machine, settings, 1, launching == Launching::timeSliced).plan(call).kernel;
  };
  EXPECT_EQ(kernelOf({}, 16), Kernel::directTiny);
  EXPECT_EQ(kernelOf({.algorithms = "TwoShot", .protocols = "LL128"}, kMiB), Kernel::direct);
  EXPECT_EQ(kernelOf({.algorithms = "TwoShot", .protocols = "Simple"}, kMiB), Kernel::collective);
  EXPECT_EQ(kernelOf({.algorithms = "Ring"}, kMiB), Kernel::ring);
  EXPECT_EQ(kernelOf({.algorithms = "Tree"}, kMiB), Kernel::collective);
  EXPECT_EQ(kernelOf({}, 16, Launching::timeSliced), Kernel::collectiveByStep);
  EXPECT_EQ(kernelOf({}, 16, Launching::alone, Factor::immediate), Kernel::collective);
}

TEST(Planner, ARankWithItsOwnGpuSharesLaunchesBesideTimeSlicedPeers) {
  Machine machine = gpuMachine(4);
  machine.launching = Launching::timeSliced;
  const Schedule schedule = Planner(machine, {}, 0).schedule(std::vector(2000, callOf(Collective::allGather, 64)));
  EXPECT_EQ(nextLaunch(schedule.collectives, 0, 1).tasks, kMaxDirectGroupTasks);
}

TEST(Planner, PacksAGroupIntoLaunches) {
  using Launches = std::vector<std::pair<Kernel, size_t>>;
  const auto launchesOf = [](const std::vector<Call>& calls, size_t members, Launching launching = Launching::alone) {
    Machine machine = gpuMachine(4);
    machine.launching = launching;
    const Schedule schedule =
        Planner(machine, {.fusionBytes = kMiB}, 0, launching == Launching::timeSliced).schedule(calls);
    Launches launches;
    for (size_t first = 0; first < schedule.collectives.size(); first += launches.back().second) {
      const Launch launch = nextLaunch(schedule.collectives, first, members);
      launches.emplace_back(launch.kernel, launch.tasks);
    }
    EXPECT_TRUE(schedule.fused.empty() || schedule.fused.front().isStaged == (launches.front().first != Kernel::fused));
    return launches;
  };
  const std::vector gathers(20, callOf(Collective::allGather, 64));
  EXPECT_EQ(launchesOf(gathers, 1), (Launches{{Kernel::directGroup, 16}, {Kernel::directGroup, 4}}));
  EXPECT_EQ(launchesOf(gathers, 4),
            (Launches{{Kernel::collective, 8}, {Kernel::collective, 8}, {Kernel::collective, 4}}));
  EXPECT_EQ(launchesOf(gathers, 1, Launching::timeSliced), Launches(20, {Kernel::collectiveByStep, 1}));
  const std::vector sums(20, callOf(Collective::allReduce, 64));
  EXPECT_EQ(launchesOf(sums, 1), (Launches{{Kernel::fused, 1}}));
  EXPECT_EQ(launchesOf(sums, 2, Launching::together), (Launches{{Kernel::collective, 1}}));
  EXPECT_EQ(launchesOf(sums, 1, Launching::timeSliced), (Launches{{Kernel::collectiveByStep, 1}}));
}

TEST(Planner, ASmallCallKeepsTheProtocolOfTheLaunchBeforeIt) {
  const Planner planner(gpuMachine(4, Fabric::nvlink), {}, 0);
  const Call small = callOf(Collective::allGather, 64);
  int changes = 0;
  for (size_t count = kKiB; count <= kMiB; count += count / 4) {
    const Call large = callOf(Collective::allGather, count);
    const std::vector<Task> tasks = planner.schedule(std::array{small, large, small, large}).collectives;
    // Simple is so much slower for a small call that another launch is worth it.
    if (tasks[1].isAlone || tasks[0].protocol == tasks[1].protocol || tasks[1].protocol == Protocol::simple) continue;
    ++changes;
    EXPECT_EQ(tasks[2].protocol, tasks[1].protocol) << count;
  }
  EXPECT_GT(changes, 0);
}

TEST(Planner, BuffersChangeNothingButWhichCallsWait) {
  std::vector<std::byte> memory(kMiB);
  const auto planWith = [&](size_t stride) {
    std::vector<Call> calls;
    for (size_t i = 0; i < 80; ++i) {
      Call& call = calls.emplace_back(callOf(i < 70 ? Collective::allReduce : Collective::broadcast, 4 + 100 * i));
      call.input = call.output = &memory.at(i * stride);
    }
    return Planner(gpuMachine(4), {.fusionBytes = kMiB}, 0).schedule(calls);
  };
  const Schedule apart = planWith(8 * kKiB);
  const Schedule chained = planWith(0);
  const auto onWire = [](const Task& task) {
    return std::tuple(task.hash, task.shape.algorithm, task.protocol, task.firstChannel, task.shape.channels,
                      task.shape.chunk, task.shape.rounds);
  };
  EXPECT_TRUE(std::ranges::equal(apart.collectives, chained.collectives, {}, onWire, onWire));
  EXPECT_EQ(std::ranges::count_if(apart.collectives, &Task::waitsForEarlier), 2);
  EXPECT_EQ(std::ranges::count_if(chained.collectives, &Task::waitsForEarlier), 11);
  EXPECT_EQ(apart.fused.at(0).waitingCalls.size(), 0);
  EXPECT_EQ(chained.fused.at(0).waitingCalls.size(), 69);
}

TEST(Planner, SlotsFitTheKernelsForLoneCalls) {
  for (int ranks = 1; ranks <= kMaxDirectGpuRanks; ++ranks) {
    for (const int channels : {1, 2, 7, 32, kMaxChannels}) {
      const Routes routes = gpuRoutes(ranks, channels);
      for (const Protocol protocol : {Protocol::ll, Protocol::ll128, Protocol::simple}) {
        const auto tilesOf = [&](Route route) {
          return routes[indexOf(route)].slotPayload[indexOf(protocol)] / gpuFormat(protocol).payload;
        };
        EXPECT_LE(tilesOf(Route::ring), kMostRingTiles);
        if (protocol == Protocol::simple) continue;
        EXPECT_LE(std::max(tilesOf(Route::mesh), tilesOf(Route::fan)), mostDirectTiles(ranks));
      }
    }
  }
}

TEST(Planner, ChoosesBySizeAndFabric) {
  const auto choice = [](const Machine& machine, uint64_t bytes) {
    const Task task = Planner(machine, {}, 0).plan(callOf(Collective::allReduce, bytes));
    return std::pair(task.shape.algorithm, task.protocol);
  };
  EXPECT_EQ(choice(gpuMachine(8), 16), std::pair(Algorithm::oneShot, Protocol::ll));
  EXPECT_EQ(choice(gpuMachine(8), 256 * kKiB), std::pair(Algorithm::twoShot, Protocol::ll128));
  EXPECT_EQ(choice(gpuMachine(4), 16 * kMiB), std::pair(Algorithm::ring, Protocol::ll128));
  EXPECT_EQ(choice(gpuMachine(4, Fabric::nvlink), kMiB).first, Algorithm::twoShot);
  EXPECT_EQ(choice(gpuMachine(8, Fabric::nvlink), 256 * kMiB).second, Protocol::simple);
  EXPECT_EQ(choice(gpuMachine(8, Fabric::pcie), 256 * kMiB), std::pair(Algorithm::ring, Protocol::simple));
  EXPECT_EQ(choice(gpuMachine(64, Fabric::nvlink), 16).first, Algorithm::tree);
}

TEST(Planner, RespectsTheHierarchy) {
  const Machine machine = modelMachine(Fabric::cpu, 32, 8, {}, 1, {});
  const Planner planner(machine, {}, 0);
  for (const Collective kind : {Collective::allReduce, Collective::reduceScatter, Collective::allGather}) {
    const Shape small = planner.plan(callOf(kind, 16)).shape;
    EXPECT_LE(stepCount(small), 2 + 4 * 8) << nameOf(small.algorithm);
    EXPECT_EQ(planner.plan(callOf(kind, 256 * kMiB)).shape.algorithm, Algorithm::hierarchical);
  }
  const Planner exact(machine, {.deterministic = true}, 0);
  EXPECT_EQ(exact.plan(callOf(Collective::allReduce, 256 * kMiB)).shape.algorithm, Algorithm::halving);
}

/// The slots that rank 0 sends to other hosts on one channel, and their bytes.
std::pair<uint64_t, uint64_t> sentAway(const Machine& machine, const Shape& shape) {
  const Wiring wiring(Wiring::hostsOf(machine.hostOfRank), false);
  std::pair<uint64_t, uint64_t> sent;
  for (uint64_t index = 0; index < stepCount(shape); ++index) {
    const Pieces pieces = stepAt(shape, wiring.topo(0, 0), {0, 0, index}).spread;
    if (pieces.ports.count == 0) continue;
    const auto far = wiring.farEnd({0, 0, pieces.ports.route, pieces.ports.first}, Direction::out);
    if (far && machine.hostOfRank[far->rank] != 0) sent = {sent.first + 1, sent.second + pieces.bytes};
  }
  return sent;
}

TEST(Planner, GathersAndScattersInLogarithmicallyManyStepsWhereThatIsFaster) {
  for (const int hosts : {128, 4096}) {
    const Machine machine = modelMachine(Fabric::cpu, hosts, 8, {}, 1, {});
    const Planner planner(machine, {}, 0);
    for (const Collective kind : {Collective::reduceScatter, Collective::allGather}) {
      const uint64_t block = 2 * kMiB / machine.ranks;
      const Shape shape = planner.plan(callOf(kind, block)).shape;
      ASSERT_EQ(shape.algorithm, Algorithm::halving) << hosts;
      // A host's eight ranks share its traffic, and no byte crosses the network twice.
      EXPECT_EQ(sentAway(machine, shape), std::pair(uint64_t(levelCount(hosts)), (hosts - 1) * block));
      EXPECT_EQ(planner.plan(callOf(kind, 16 * kMiB)).shape.algorithm, Algorithm::hierarchical) << hosts;
    }
  }
  const Planner onGpus(modelMachine(Fabric::nvlink, 4096, 8, {}, 1, {}), {}, 0);
  EXPECT_EQ(onGpus.plan(callOf(Collective::allGather, 4 * kKiB)).shape.algorithm, Algorithm::halving);
}

TEST(Planner, ColumnsCoverTheirBlocksAndFitTheScratch) {
  std::mt19937_64 random(2);
  for (const auto& [fabric, hosts] : {std::pair(Fabric::cpu, 3), {Fabric::nvlink, 129}, {Fabric::nvlink, 4096}}) {
    const Machine machine = modelMachine(fabric, hosts, 8, {}, 1, {});
    const CostModel model(machine);
    for (int i = 0; i < 1000; ++i) {
      const uint64_t bytes = 1 + (random() >> (30 + random() % 34));
      const Choice choice{Algorithm::halving, i % 2 == 0 ? Protocol::ll : Protocol::simple, uint8_t(1 + random() % 16)};
      const Shape shape = model.cut(Collective::reduceScatter, bytes, choice, 1 << i % 3);
      ASSERT_GE(ColumnHalving::width(shape) * shape.channels * shape.rounds, bytes);
      ASSERT_LE(scratchBytesOf(shape), machine.scratchBytes());
      ASSERT_LE(shape.chunk * shape.widening,
                machine.routes[indexOf(Route::cube)].slotPayload[indexOf(choice.protocol)]);
    }
  }
}

TEST(Planner, EveryCutCoversItsBlockWithinTheSlots) {
  std::mt19937_64 random(1);
  for (const int ranks : {1, 2, 3, 8, 16}) {
    Machine machine = gpuMachine(ranks);
    machine.minChannels = 3;
    const Planner planner(machine, {}, 0);
    for (int i = 0; i < 2000; ++i) {
      const auto kind = static_cast<Collective>(random() % kCollectiveCount);
      const uint64_t bytes = 1 + (random() >> (24 + random() % 40));
      const Task task = planner.plan(callOf(kind, bytes));
      const Shape& shape = task.shape;
      const uint64_t round = uint64_t{shape.chunk} * shape.channels * partsPerRound(shape.algorithm, kind, {ranks});
      ASSERT_TRUE(round * shape.rounds >= bytes && round * (shape.rounds - 1) < bytes) << bytes;
      ASSERT_TRUE(shape.chunk % 16 == 0 && shape.channels >= 3 && shape.channels <= 16) << bytes;
      const Step step = stepAt(shape, Wiring(ranks).topo(0, 0), {});
      for (const Ports& ports : {step.spread.ports, step.combine.to}) {
        ASSERT_TRUE(ports.count == 0 ||
                    shape.chunk <= machine.routes[indexOf(ports.route)].slotPayload[indexOf(task.protocol)]);
      }
    }
  }
}

TEST(Planner, SpreadsAGroupOverTheChannels) {
  const Schedule schedule =
      Planner(gpuMachine(4), {}, 1).schedule(std::vector(32, callOf(Collective::allGather, 4096)));
  std::vector<int> load(16);
  for (const Task& task : schedule.collectives) {
    for (int channel = 0; channel < task.shape.channels; ++channel) ++load.at(task.firstChannel + channel);
  }
  EXPECT_THAT(load, testing::Each(2));
}

TEST(Planner, NoRankIsEveryonesFirstTarget) {
  std::vector<Call> calls(4);
  for (int peer = 0; peer < 4; ++peer) calls[peer] = callOf(Collective::send, 8, peer);
  for (int rank = 0; rank < 4; ++rank) {
    std::vector<Call> own = calls;
    own.erase(own.begin() + rank);
    EXPECT_EQ(Planner(gpuMachine(4), {}, rank).schedule(own).transfers.front().shape.root, (rank + 1) % 4);
  }
}

}  // namespace
}  // namespace braid
