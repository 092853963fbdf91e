// The device API's structs and memory, read as a kernel would read them.
#include "api/device_api.hpp"

#include "simulated/machines.hpp"
#include "support/faults.hpp"
#include "support/window.hpp"

namespace braid::test {
namespace {

using DeviceApi = OnSimulatedGpus;
using device_abi::DevComm230;
using device_abi::DevComm231;
using device_abi::Requirements;

constexpr uint32_t kNewestHeaders = NCCL_VERSION(2, 32, 3);

template <class T>
T readFromGpu(const void* address) {
  T value{};
  EXPECT_EQ(driver().cudaMemcpyAsync(&value, address, sizeof value, cudaMemcpyDefault, nullptr), cudaSuccess);
  EXPECT_EQ(driver().cudaStreamSynchronize(nullptr), cudaSuccess);
  return value;
}

void writeToGpu(void* address, int32_t value) {
  EXPECT_EQ(driver().cudaMemcpyAsync(address, &value, sizeof value, cudaMemcpyDefault, nullptr), cudaSuccess);
  EXPECT_EQ(driver().cudaStreamSynchronize(nullptr), cudaSuccess);
}

template <class DevComm>
std::byte* resourceOn(const DevComm& comm, int peer, uint32_t handle) {
  return comm.flatBase + (uint64_t{comm.strideIn4GiB} << 32) * peer + size_t{handle} * 128;
}

/// As ncclFindWindow, but null if there is none.
void* findWindowAt(const device_abi::WindowTable* table, const void* address) {
  while (table != nullptr) {
    const auto node = readFromGpu<device_abi::WindowTable>(table);
    for (const auto& entry : node.entries) {
      if (reinterpret_cast<uintptr_t>(address) - entry.base < entry.bytes) return entry.window;
    }
    table = node.next;
  }
  return nullptr;
}

template <class DevComm>
void expectSharedResources(Rank& rank, ncclComm_t comm, uint32_t version, size_t size) {
  device_abi::ResourceHandle slots;
  uint32_t buffer = 0;
  device_abi::ResourceRequirement last{.bytes = 4, .alignment = 4096, .handle = &buffer};
  device_abi::ResourceRequirement first;
  ASSERT_OK(ncclLLA2ACreateRequirement(2, device_abi::ncclLLA2ACalcSlots(4, 12), &slots, &first));
  first.next = &last;
  // What lies beyond an older struct's size must not count.
  const Requirements wanted{.size = size,
                            .version = version,
                            .resources = &first,
                            .lsaBarriers = 5,
                            .cftBarriers = size < sizeof(Requirements) ? 1 : 0};
  struct {
    DevComm made;
    uint64_t guard = 1;
  } out;
  const DevComm& made = out.made;
  ASSERT_OK(ncclDevCommCreate(comm, &wanted, &out.made));
  EXPECT_EQ(out.guard, 1);
  EXPECT_EQ(std::tuple(made.head.lsaRank, made.head.lsaRanks, made.head.lsaRanksReciprocal, made.barriers.count),
            std::tuple(rank.rank, 3, 0x55555555U, 5));
  EXPECT_EQ(std::tuple(slots.buffer, slots.count, first.bytes, buffer), std::tuple(1U, 8, size_t{544}, 32U));
  EXPECT_EQ(*made.abortFlag, 0);
  EXPECT_THAT((readFromGpu<std::array<int32_t, 1025>>(resourceOn(made, rank.rank, 0))), testing::Each(0));
  rank.barrier();
  writeToGpu(resourceOn(made, (rank.rank + 1) % 3, buffer), rank.rank + 10);
  rank.barrier();
  EXPECT_EQ(readFromGpu<int32_t>(resourceOn(made, rank.rank, buffer)), (rank.rank + 2) % 3 + 10);

  const auto window = readFromGpu<device_abi::Window>(made.head.resourceWindow);
  EXPECT_EQ(window.flatBase, made.flatBase);
  EXPECT_THAT((readFromGpu<std::array<int32_t, 3>>(window.distances)), testing::ElementsAre(0, 1, 2));
  EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &made));
  EXPECT_ERROR(device_abi::ncclDevCommDestroy(comm, &made), ncclInvalidArgument, "destroyed already");
}

TEST_F(DeviceApi, ResourcesAreZeroedAndSharedInEachVersionsLayout) {
  runConnected("switched", 3, Processes::seeOneGpu, {}, [](Rank& rank, ncclComm_t comm) {
    expectSharedResources<DevComm230>(rank, comm, NCCL_VERSION(2, 30, 7), 96);
    expectSharedResources<DevComm231>(rank, comm, kNewestHeaders, sizeof(Requirements));
    device_abi::Properties older{.size = 56, .version = NCCL_VERSION(2, 30, 7), .hash = 7};
    ASSERT_OK(ncclCommQueryProperties(comm, &older));
    EXPECT_EQ(std::tuple(older.cudaDevice, older.nvmlDevice, older.hasDeviceApi, older.lsaTeams, older.hash),
              std::tuple(0, rank.rank, true, 1, uint64_t{7}));
  });
}

TEST_F(DeviceApi, TheTableHasEarlierAndLaterWindows) {
  runConnected("switched", 2, Processes::seeAllGpus, {}, [](Rank&, ncclComm_t comm) {
    std::byte* memory = nullptr;
    std::array<ncclWindow_t, 34> windows{};
    ASSERT_OK(ncclMemAlloc(reinterpret_cast<void**>(&memory), windows.size() * 4096));
    const Requirements wanted{.version = kNewestHeaders};
    DevComm231 made;
    for (size_t i = 0; i < windows.size(); ++i) {
      ASSERT_OK(ncclCommWindowRegister(comm, memory + i * 4096, 4096, &windows[i], 0));
      if (i == 0) {
        ASSERT_OK(ncclDevCommCreate(comm, &wanted, &made));
      }
    }
    for (size_t i = 0; i < windows.size(); ++i)
      EXPECT_EQ(findWindowAt(made.head.windowTable, memory + i * 4096 + 4095), windows[i]);
    EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &made));
    EXPECT_OK(ncclMemFree(memory));
  });
}

TEST_F(DeviceApi, TheTableDropsADeregisteredWindow) {
  runConnected("switched", 2, Processes::seeAllGpus, {}, [](Rank&, ncclComm_t comm) {
    void* memory = nullptr;
    std::array<ncclWindow_t, 2> windows{};
    ASSERT_OK(ncclMemAlloc(&memory, 4096));
    for (ncclWindow_t& window : windows) ASSERT_OK(ncclCommWindowRegister(comm, memory, 4096, &window, 0));
    const Requirements wanted{.version = kNewestHeaders};
    DevComm231 made;
    ASSERT_OK(ncclDevCommCreate(comm, &wanted, &made));
    EXPECT_OK(ncclCommWindowDeregister(comm, windows[0]));
    EXPECT_EQ(findWindowAt(made.head.windowTable, memory), windows[1]);
    EXPECT_OK(ncclCommWindowDeregister(comm, windows[1]));
    EXPECT_EQ(findWindowAt(made.head.windowTable, memory), nullptr);
    EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &made));
    EXPECT_OK(ncclMemFree(memory));
  });
}

TEST_F(DeviceApi, ItsMemoryCountsAsPersistentAndAStaleCopyDestroysNoSuccessor) {
  runConnected("switched", 2, Processes::seeAllGpus, {}, [](Rank&, ncclComm_t comm) {
    const auto persistent = [&] {
      uint64_t bytes = 0;
      EXPECT_OK(ncclCommMemStats(comm, ncclStatGpuMemPersist, &bytes));
      return bytes;
    };
    const uint64_t without = persistent();
    const Requirements wanted{.version = kNewestHeaders};
    DevComm231 first;
    DevComm231 second;
    ASSERT_OK(ncclDevCommCreate(comm, &wanted, &first));
    EXPECT_GT(persistent(), without);
    EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &first));
    EXPECT_EQ(persistent(), without);
    ASSERT_OK(ncclDevCommCreate(comm, &wanted, &second));
    first.head = second.head;  // As if the addresses had been used again.
    EXPECT_ERROR(device_abi::ncclDevCommDestroy(comm, &first), ncclInvalidArgument, "destroyed already");
    EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &second));
  });
}

TEST_F(DeviceApi, WhatBraidLacksIsRefusedByName) {
  runConnected("switched", 2, Processes::seeAllGpus, {}, [](Rank& rank, ncclComm_t comm) {
    DevComm231 made;
    const auto create = [&](Requirements wanted) {
      if (wanted.version == 0) wanted.version = kNewestHeaders;
      return ncclDevCommCreate(comm, &wanted, &made);
    };
    device_abi::ResourceRequirement loop{.next = &loop};
    device_abi::ResourceRequirement huge{.bytes = SIZE_MAX};
    device_abi::ResourceRequirement signals{.ginSignals = 1};
    device_abi::TeamRequirement team{.multimem = 1};
    EXPECT_ERROR(create({.ginConnection = 1}), ncclInvalidArgument, "ginConnectionType asks for GIN");
    EXPECT_ERROR(create({.resources = &signals}), ncclInvalidArgument, "resourceRequirementsList asks for GIN");
    EXPECT_ERROR(create({.multimem = 1}), ncclInvalidArgument, "lsaMultimem asks for multimem");
    EXPECT_ERROR(create({.teams = &team}), ncclInvalidArgument, "teamRequirementsList asks for multimem");
    EXPECT_ERROR(create({.cftBarriers = 1}), ncclInvalidArgument, "asks for CFT");
    EXPECT_ERROR(create({.resources = &loop}), ncclInvalidArgument, "has a loop");
    EXPECT_ERROR(create({.resources = &huge}), ncclInvalidArgument, "the resources take more than");
    EXPECT_ERROR(create({.version = NCCL_VERSION(2, 29, 7)}), ncclInvalidUsage, "headers of NCCL 2.29");
    EXPECT_ERROR(create({.magic = 0}), ncclInvalidUsage, "NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER");
    EXPECT_ERROR(create({.lsaBarriers = 1 + rank.rank}), ncclInvalidUsage, "different barriers or resources");
    ASSERT_OK(create({.lsaBarriers = 1}));
    EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &made));
  });
}

TEST_F(DeviceApi, RanksThatMapNoOtherAreRefusedByName) {
  run("switched", 2, {}, [](Rank& rank) {
    setenv("NCCL_HOSTID", std::to_string(rank.rank).c_str(), 1);
    ncclComm_t comm = rank.connect();
    device_abi::Properties properties{.version = kNewestHeaders};
    ASSERT_OK(ncclCommQueryProperties(comm, &properties));
    EXPECT_EQ(std::tuple(properties.hasDeviceApi, properties.hasOneSided, properties.lsaTeams),
              std::tuple(false, true, 2));
    const Requirements wanted{.version = kNewestHeaders};
    DevComm231 made;
    EXPECT_ERROR(ncclDevCommCreate(comm, &wanted, &made), ncclInvalidUsage, "needs ranks that map each other's");
    EXPECT_ERROR(ncclSignal(1 - rank.rank, 0, 0, 0, comm, nullptr), ncclInvalidUsage, "have registered a window");
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_F(DeviceApi, ARankThatHasLeftAnotherHostIsNamed) {
  run("switched", 4, {}, [](Rank& rank) {
    simulated::setDevice(rank.rank);
    setenv("NCCL_HOSTID", std::to_string(rank.rank / 2).c_str(), 1);
    ncclComm_t comm = rank.connect();
    rank.barrier();
    if (rank.rank != 3) {
      const Requirements wanted{.version = kNewestHeaders};
      DevComm231 made;
      EXPECT_ERROR(ncclDevCommCreate(comm, &wanted, &made), ncclRemoteError, "rank 3");
      // The departure is known from the start this time.
      EXPECT_ERROR(ncclDevCommCreate(comm, &wanted, &made), ncclRemoteError, "rank 3");
    } else {
      EXPECT_OK(ncclCommAbort(std::exchange(comm, nullptr)));
    }
    rank.barrier();
    EXPECT_OK(ncclCommAbort(comm));
  });
}

/// Where a kernel's multimem instructions would go, as ncclGetMultimemPointer computes it.
std::byte* multicastAddressOf(const device_abi::MultimemHandle& handle, uint32_t offsetIn4KiB) {
  return static_cast<std::byte*>(handle.base) + size_t{offsetIn4KiB} * 4096;
}

template <class DevComm>
void expectMultimem(Rank& rank, ncclComm_t comm, uint32_t version) {
  const TestWindow earlier(rank, comm, 8);
  device_abi::MultimemHandle handle;
  device_abi::TeamRequirement team{.team = device_abi::ncclTeamLsa(comm), .multimem = 1, .handle = &handle};
  const Requirements wanted{.version = version, .teams = &team, .multimem = 1, .lsaBarriers = 1};
  DevComm made;
  ASSERT_OK(ncclDevCommCreate(comm, &wanted, &made));
  const TestWindow later(rank, comm, 8);
  EXPECT_EQ(handle.base, made.multimem.base);
  std::vector<std::pair<std::byte*, std::byte*>> places{
      {resourceOn(made, rank.rank, 0), multicastAddressOf(handle, made.multicastOffsetIn4KiB)}};
  for (const TestWindow* window : {&earlier, &later}) {
    const auto onGpu = readFromGpu<device_abi::Window>(window->handle);
    places.emplace_back(window->data(), multicastAddressOf(handle, onGpu.multicastOffsetIn4KiB));
    void* queried = nullptr;
    EXPECT_OK(device_abi::ncclGetLsaMultimemDevicePointer(window->handle, 4, &queried));
    EXPECT_EQ(queried, places.back().second + 4);
    EXPECT_OK(ncclGetMultimemDevicePointer(window->handle, 0, handle, &queried));
    EXPECT_EQ(queried, places.back().second);
    EXPECT_ERROR(ncclGetMultimemDevicePointer(window->handle, 0, device_abi::MultimemHandle{}, &queried),
                 ncclInvalidArgument, "not of the");
  }
  for (int32_t place = 0; const auto& [own, multicast] : places) {
    writeToGpu(own, 1 << rank.rank << ++place);
    rank.barrier();
    EXPECT_EQ(simulated::sumOfCopies(multicast), ((1 << rank.size) - 1) << place);
  }
  rank.barrier();
  EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &made));
}

TEST_F(DeviceApi, MultimemComesWithNvls) {
  const auto trayOf = [](int rank) { return Environment{{"NCCL_HOSTID", rank < 2 ? "a" : "b"}}; };
  for (const bool areTrays : {false, true}) {
    JobOptions job{.ranks = 4, .environment = {{"NCCL_ALGO", "NVLS"}, {"NCCL_MAX_CTAS", "1"}}};
    if (areTrays) job.environmentOf = trayOf;
    runKernels(areTrays ? "tray" : "switched", job, [](Rank& rank) {
      ncclComm_t comm = rank.connect();
      device_abi::Properties properties{.version = kNewestHeaders};
      ASSERT_OK(ncclCommQueryProperties(comm, &properties));
      EXPECT_EQ(std::tuple(properties.hasDeviceApi, properties.hasMultimem, properties.lsaTeams),
                std::tuple(true, true, 1));
      expectMultimem<DevComm230>(rank, comm, NCCL_VERSION(2, 30, 7));
      expectMultimem<DevComm231>(rank, comm, kNewestHeaders);
      DevComm231 made;
      const Requirements wanted{.version = kNewestHeaders, .multimem = rank.rank == 0};
      EXPECT_ERROR(ncclDevCommCreate(comm, &wanted, &made), ncclInvalidUsage, "different barriers or resources");
      EXPECT_OK(ncclCommDestroy(comm));
      expectAllFreed();
    });
  }
}

TEST_F(DeviceApi, EachHostOfAJobIsATeam) {
  run("switched", 4, {}, [](Rank& rank) {
    setenv("NCCL_HOSTID", std::to_string(rank.rank / 2).c_str(), 1);
    simulated::setDevice(rank.rank);
    ncclComm_t comm = rank.connect();
    const Requirements wanted{.version = kNewestHeaders, .lsaBarriers = 1};
    DevComm231 made;
    ASSERT_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    EXPECT_ERROR(ncclDevCommCreate(comm, &wanted, &made), ncclInvalidUsage, "is suspended");
    ASSERT_OK(ncclCommResume(comm));
    ASSERT_OK(ncclDevCommCreate(comm, &wanted, &made));
    const int place = rank.rank % 2;
    EXPECT_EQ(std::tuple(made.head.rank, made.head.ranks, made.head.lsaRank, made.head.lsaRanks),
              std::tuple(rank.rank, 4, place, 2));
    writeToGpu(resourceOn(made, 1 - place, 0), rank.rank + 10);
    rank.barrier();
    EXPECT_EQ(readFromGpu<int32_t>(resourceOn(made, place, 0)), (rank.rank ^ 1) + 10);
    EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &made));
    EXPECT_OK(ncclCommDestroy(comm));
    expectAllFreed();
  });
}

TEST_F(DeviceApi, ResourcesSpanAnNvlinkDomain) {
  run("tray", 3, {}, [](Rank& rank) {
    setenv("NCCL_HOSTID", std::to_string(rank.rank).c_str(), 1);
    simulated::setDevice(0);
    ncclComm_t comm = rank.connect();
    expectSharedResources<DevComm231>(rank, comm, kNewestHeaders, sizeof(Requirements));
    EXPECT_OK(ncclCommDestroy(comm));
    expectAllFreed();
  });
}

/// Makes a device communicator with one barrier, and returns once every rank has its own.
void createOnAllRanks(Rank& rank, ncclComm_t comm, DevComm231& made) {
  const Requirements wanted{.version = kNewestHeaders, .lsaBarriers = 1};
  ASSERT_OK(ncclDevCommCreate(comm, &wanted, &made));
  rank.barrier();
}

TEST_F(DeviceApi, ADeathRaisesTheAbortFlagAndTheMemoryOutlastsTheAbort) {
  run("switched", 3, {}, [](Rank& rank) {
    simulated::setDevice(rank.rank);
    ncclComm_t comm = rank.connect();
    DevComm231 made;
    ASSERT_NO_FATAL_FAILURE(createOnAllRanks(rank, comm, made));
    if (rank.rank == 1) Rank::die();
    const std::atomic_ref flag(*const_cast<uint32_t*>(made.abortFlag));
    EXPECT_TRUE(becomesTrue([&] { return flag.load(std::memory_order_acquire) != 0; }));
    EXPECT_ERROR(stateOf(comm), ncclRemoteError, "rank 1 (host");
    EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("had a device communicator"));
    EXPECT_OK(ncclCommAbort(comm));
    for (int peer = 0; peer < 3; ++peer) EXPECT_TRUE(simulated::canAccess(rank.rank, resourceOn(made, peer, 0)));
    EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &made));
    expectAllFreed();
  });
}

TEST_F(DeviceApi, APeersAbortRaisesTheAbortFlag) {
  run("switched", 2, {}, [](Rank& rank) {
    simulated::setDevice(rank.rank);
    ncclComm_t comm = rank.connect();
    DevComm231 made;
    ASSERT_NO_FATAL_FAILURE(createOnAllRanks(rank, comm, made));
    if (rank.rank == 0) {
      const std::atomic_ref flag(*const_cast<uint32_t*>(made.abortFlag));
      EXPECT_TRUE(becomesTrue([&] { return flag.load(std::memory_order_acquire) != 0; }));
      EXPECT_ERROR(stateOf(comm), ncclRemoteError, "rank 1 (host");
      EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("aborted while it had a device communicator"));
    }
    EXPECT_OK(ncclCommAbort(comm));
    EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &made));
    expectAllFreed();
  });
}

TEST_F(DeviceApi, ALateRankIsNamedWithTheCall) {
  run("switched", 2, {{"BRAID_TIMEOUT", "1"}}, [](Rank& rank) {
    simulated::setDevice(rank.rank);
    ncclComm_t comm = rank.connect();
    const Requirements wanted{.version = kNewestHeaders};
    DevComm231 made;
    if (rank.rank == 0) {
      EXPECT_ERROR(ncclDevCommCreate(comm, &wanted, &made), ncclRemoteError, "to meet in ncclDevCommCreate");
    }
    rank.barrier();
    EXPECT_OK(ncclCommAbort(comm));
  });
}

TEST_F(DeviceApi, BarriersCanBeAskedForAsAResource) {
  runConnected("switched", 3, Processes::seeAllGpus, {}, [](Rank&, ncclComm_t comm) {
    device_abi::ResourceHandle barriers;
    device_abi::ResourceRequirement resource;
    const device_abi::Team team = device_abi::ncclTeamLsa(comm);
    EXPECT_ERROR(ncclLsaBarrierCreateRequirement(team, -1, &barriers, &resource), ncclInvalidArgument, "-1 barriers");
    ASSERT_OK(ncclLsaBarrierCreateRequirement(team, 7, &barriers, &resource));
    const Requirements wanted{.version = kNewestHeaders, .resources = &resource, .lsaBarriers = 1};
    DevComm231 made;
    ASSERT_OK(ncclDevCommCreate(comm, &wanted, &made));
    // A barrier has three words, and one more for each rank. They follow the communicator's own barrier.
    EXPECT_EQ(std::tuple(barriers.count, resource.bytes, barriers.buffer), std::tuple(7, size_t{7} * 6 * 4, 1U));
    EXPECT_OK(device_abi::ncclDevCommDestroy(comm, &made));
  });
}

TEST_F(DeviceApi, OneThreadMakesAllRanksInAGroupAndADestroyFreesThem) {
  run("switched", 1, {}, [](Rank&) {
    std::array<ncclComm_t, 2> comms{};
    std::array<DevComm231, 2> made;
    ASSERT_OK(ncclCommInitAll(comms.data(), 2, nullptr));
    ncclGroupStart();
    for (const int own : {0, 1}) {
      const Requirements wanted{.version = kNewestHeaders, .lsaBarriers = 1};
      EXPECT_OK(ncclDevCommCreate(comms[own], &wanted, &made[own]));
    }
    ASSERT_OK(ncclGroupEnd());
    EXPECT_TRUE(simulated::canAccess(1, resourceOn(made[1], 0, 0)));
    for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
    expectAllFreed();
    // PyTorch does this from a static destructor.
    for (const int own : {0, 1}) EXPECT_OK(device_abi::ncclDevCommDestroy(comms[own], &made[own]));
  });
}

}  // namespace
}  // namespace braid::test
