// One rank's executor in a communicator that outgrows the fixed tables in GPU memory. The other ranks do not exist.
#include <cstring>

#include "executor/cuda/kernel_arguments.hpp"
#include "executor/executor.hpp"
#include "plan/planner.hpp"
#include "simulated/machines.hpp"
#include "transport/slot_sizes.hpp"

namespace braid::test {
namespace {

template <class T>
T download(const T* onGpu) {
  T copy{};
  EXPECT_EQ(driver().cudaMemcpyAsync(&copy, onGpu, sizeof copy, cudaMemcpyDeviceToHost, nullptr), cudaSuccess);
  return copy;
}

template <class T>
T readAs(std::span<const std::byte> bytes) {
  T value{};
  std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof value);
  return value;
}

Connections connectionsOfRankZero(const braid::Device& device, int hosts, const Settings& settings) {
  const Machine machine = modelMachine(Fabric::nvlink, hosts, 8, {}, 1, settings);
  const ArenaPair arenas{gpuBuffer(), gpuBuffer()};  // All peers share one, and write nothing.
  Connections connections{.machine = machine,
                          .wiring = {Wiring::hostsOf(machine.hostOfRank), false},
                          .arenas = std::vector(machine.ranks, arenas),
                          .devices = std::vector(machine.ranks, device.facts())};
  for (int peer = 1; peer < machine.ranks; ++peer) connections.devices[peer].gpu.own += peer;
  return connections;
}

/// Follows the pointers that the kernel would follow for a send to the last rank.
void expectTablesFor(const simulated::Launch& send, int ranks) {
  const auto queue = readAs<gpu::TransferQueue>(readAs<gpu::LongTransferList>(send.arguments).list);
  EXPECT_EQ(download(queue.links).peer, ranks - 1);
  ASSERT_EQ(queue.isLarge, ranks > kFixedTableRanks);
  if (!queue.isLarge) {
    EXPECT_TRUE(queue.rank.status->hasDeparted(ranks - 1));
    return;
  }
  EXPECT_EQ(send.kernel, "SendRecvAdmitted");
  const gpu::LargeTables tables = download(&queue.rank.device->large);
  EXPECT_EQ(download(tables.sent + ranks - 1).bytes, 0);
  EXPECT_TRUE(simulated::canAccess(0, &tables.peers.waits[ranks - 1]));
  EXPECT_TRUE(tables.peers.hasDeparted(ranks - 1));
}

using SimulatedLargeJob = OnSimulatedGpus;

TEST_F(SimulatedLargeJob, TheTablesReachTheLastRank) {
  for (const int ranks : {kFixedTableRanks, kFixedTableRanks + 8, 4 * kFixedTableRanks}) {
    SCOPED_TRACE(ranks);
    run("switched", 1, {}, [&](Rank&) {
      simulated::setDevice(0);
      const Settings settings;
      const std::unique_ptr<braid::Device> device = openGpu(0);
      Connections connections = connectionsOfRankZero(*device, ranks / 8, settings);
      const Planner planner(connections.machine, settings, 0);
      std::unique_ptr<Executor> executor = device->makeExecutor(std::move(connections), settings).executor;
      executor->peerStatus().noteDeparture(ranks - 1);
      EXPECT_THAT(executor->traffic(), testing::SizeIs(ranks));

      std::byte* buffer = gpuBuffer();
      for (const Collective kind : {Collective::send, Collective::allReduce, Collective::allToAll}) {
        const int root = kind == Collective::send ? ranks - 1 : 0;
        const Call call{{.count = 64, .root = root, .collective = kind}, buffer, buffer + kBufferBytes / 2};
        Batch batch{.executor = executor.get(), .schedule = planner.schedule({&call, 1}), .streams = {nullptr}};
        const size_t before = kernelsLaunched().size();
        executor->runGroup({&batch, 1});
        ASSERT_GT(kernelsLaunched().size(), before);
        if (kind == Collective::send) expectTablesFor(simulated::record().launches.back(), ranks);
      }
      executor.reset();
      expectAllFreed();
    });
  }
}

TEST_F(SimulatedLargeJob, KernelsUseTheLargeTables) {
  constexpr int kRanks = kFixedTableRanks + 8;
  const Environment environment{{"SIMULATED_CUDA_KERNELS", "run"}};
  for (const Collective waiting : {Collective::receive, Collective::allReduce}) {
    run("switched", 1, environment, [&](Rank&) {
      simulated::setDevice(0);
      const Settings settings;
      const std::unique_ptr<braid::Device> device = openGpu(0);
      Connections connections = connectionsOfRankZero(*device, kRanks / 8, settings);
      const Planner planner(connections.machine, settings, 0);
      const std::unique_ptr<Executor> executor = device->makeExecutor(std::move(connections), settings).executor;
      std::byte* buffer = gpuBuffer();
      const auto runAlone = [&](Collective kind, int root) {
        const Call call{{.count = 64, .root = root, .collective = kind}, buffer, buffer};
        Batch batch{.executor = executor.get(), .schedule = planner.schedule({&call, 1}), .streams = {nullptr}};
        executor->runGroup({&batch, 1});
        ASSERT_EQ(driver().cudaStreamSynchronize(nullptr), cudaSuccess);
        if (kind != Collective::send) return;
        EXPECT_EQ(executor->traffic().back().bytes, batch.schedule.transfers[0].shape.bytes);
      };
      runAlone(Collective::send, kRanks - 1);
      // Nothing but the large table of departures can end these waits.
      for (int peer = 1; peer < kRanks; ++peer) executor->peerStatus().noteDeparture(peer);
      runAlone(waiting, waiting == Collective::receive ? kRanks - 2 : 0);
      EXPECT_EQ(executor->status().fault.kind, FaultKind::peerLeft);
    });
  }
}

}  // namespace
}  // namespace braid::test
