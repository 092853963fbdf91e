// The host side of GPU communicators, on machines that CI does not have.
#include "simulated/machines.hpp"

#include <set>
#include <thread>

#include "executor/executor.hpp"
#include "transport/network/gpu_direct.hpp"

namespace braid::test {
namespace {

using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;

constexpr const char* kFaults = "SIMULATED_CUDA_FAULTS";
constexpr const char* kFallBack = "planned without that peer access";
constexpr const char* kPeerMemory = "through peer GPU memory";
constexpr const char* kHostMemory = "through shared host memory";

void useEveryKind(Rank& /*rank*/, ncclComm_t comm) {
  enqueueEveryKind(comm, gpuBuffer());
  EXPECT_THAT(kernelsLaunched(), SizeIs(testing::Ge(21)));
}

void doNothing(Rank& /*rank*/, ncclComm_t /*comm*/) {}

struct Box {
  const char* name;
  const char* variant;
  Environment environment;
  const char* fabric;
  bool usesPeerMemory;
  bool usesHostMemory;
};

class SimulatedBox : public OnSimulatedGpus, public testing::WithParamInterface<Box> {
 protected:
  void expectItsPlan() const {
    const Box& box = GetParam();
    EXPECT_THAT(linesWith(text("8 ranks on {},", box.fabric)), SizeIs(1));
    const auto reaches = linesWith(" reaches ");
    EXPECT_THAT(reaches, Contains(HasSubstr(kPeerMemory)).Times(box.usesPeerMemory ? 8 : 0));
    EXPECT_THAT(reaches, Contains(HasSubstr(kHostMemory)).Times(box.usesHostMemory ? 8 : 0));
    EXPECT_THAT(linesWith("WARN"), IsEmpty());
    // Only NVLink keeps LL128's stores whole.
    EXPECT_EQ(linesWith("LL128").empty(), box.fabric != std::string_view("NVLink"));
  }
};

INSTANTIATE_TEST_SUITE_P(, SimulatedBox,
                         testing::Values(Box{"NvSwitch", "switched", {}, "NVLink", true, false},
                                         Box{"Mesh", "mesh", {}, "PCIe", true, true},
                                         Box{"PcieWithP2p", "pcie", {{"NCCL_P2P_LEVEL", "SYS"}}, "PCIe", true, false},
                                         Box{"PcieWithoutP2p", "pcie", {{kFaults, "no-p2p"}}, "PCIe", false, true}),
                         [](const auto& each) { return each.param.name; });

TEST_P(SimulatedBox, AProcessForEachGpu) {
  runConnected(GetParam().variant, 8, Processes::seeAllGpus, GetParam().environment, useEveryKind);
  expectItsPlan();
}

TEST_P(SimulatedBox, EachProcessSeesOneGpu) {
  runConnected(GetParam().variant, 8, Processes::seeOneGpu, GetParam().environment, useEveryKind);
  expectItsPlan();
}

TEST_P(SimulatedBox, OneThreadDrivesAll) {
  run(GetParam().variant, 1, GetParam().environment, [](Rank&) {
    std::array<ncclComm_t, 8> comms{};
    std::array<std::byte*, 8> buffers{};
    ASSERT_OK(ncclCommInitAll(comms.data(), 8, nullptr));
    for (int gpu = 0; gpu < 8; ++gpu) {
      simulated::setDevice(gpu);
      buffers[gpu] = gpuBuffer();
    }
    EXPECT_OK(ncclGroupStart());
    for (int gpu = 0; gpu < 8; ++gpu) enqueueEveryKind(comms[gpu], buffers[gpu]);
    EXPECT_OK(ncclGroupEnd());
    for (int gpu = 0; gpu < 8; ++gpu) {
      EXPECT_THAT(simulated::record().launches, Contains(testing::Field(&simulated::Launch::ordinal, gpu)));
      EXPECT_OK(ncclCommDestroy(comms[gpu]));
    }
    expectAllFreed();
    EXPECT_THAT(simulated::record().contexts, SizeIs(8));
  });
  expectItsPlan();
}

class SimulatedHosts : public OnSimulatedGpus {
 protected:
  /// Two hosts of two GPUs each.
  void runOnTwo(const Environment& environment) {
    run("switched", 4, environment, [](Rank& rank) {
      setenv("NCCL_HOSTID", rank.rank < 2 ? "a" : "b", 1);
      simulated::setDevice(rank.rank % 2);
      ncclComm_t comm = rank.connect();
      useEveryKind(rank, comm);
      rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
      expectAllFreed();
      EXPECT_THAT(simulated::record().contexts, ElementsAre(rank.rank % 2));
    });
    EXPECT_THAT(linesWith(kPeerMemory), SizeIs(4));
  }

  /// The plugin's NICs are not beside the GPUs, hence the level.
  void runOverPlugin(const char* quirks, const char* faults = "") {
    runOnTwo({{"NCCL_NET_PLUGIN", builtLibrary("nccl-net-strict12")},
              {"BRAID_TEST_PLUGIN", quirks},
              {"NCCL_NET_GDR_LEVEL", "SYS"},
              {kFaults, faults}});
    EXPECT_THAT(linesWith("through the plugin Strict"), SizeIs(4));
  }
};

TEST_F(SimulatedHosts, OverTcp) {
  runOnTwo({});
  EXPECT_THAT(linesWith("through TCP"), SizeIs(4));
}

TEST_F(SimulatedHosts, APluginGetsGpuMemory) {
  for (const char* quirks : {"gpu", "gpu dmabuf"}) {
    runOverPlugin(quirks);
    EXPECT_THAT(linesWith("with GPUDirect RDMA"), SizeIs(4)) << quirks;
    EXPECT_THAT(linesWith("staged in host memory"), IsEmpty()) << quirks;
  }
}

TEST_F(SimulatedHosts, APluginThatLosesWritesGetsHostMemory) {
  runOverPlugin("gpu drops-writes");
  EXPECT_THAT(linesWith("with GPUDirect RDMA"), IsEmpty());
  EXPECT_THAT(linesWith("staged in host memory"), testing::AllOf(SizeIs(4), Each(HasSubstr("the wrong bytes"))));
}

using Simulated = OnSimulatedGpus;

/// A proxy thread has no context of its own, and Volta, unlike its successors, needs the flush.
TEST_F(Simulated, GpuDirectServesAThreadWithoutAContext) {
  run("mesh", 1, {}, [](Rank&) {
    const std::shared_ptr<const GpuDirect> direct = openGpu(3)->gpuDirect();
    const auto memory = direct->allocate(1 << 16);
    const std::byte sent{7};
    std::byte arrived{};
    direct->copy(memory.get() + 1, &sent, 1);
    direct->flush();
    direct->copy(&arrived, memory.get() + 1, 1);
    EXPECT_EQ(arrived, sent);
    EXPECT_TRUE(direct->exportDmaBuf({memory.get(), 1 << 16}));
    EXPECT_THAT(simulated::record().contexts, ElementsAre(3));
    simulated::resetDevice(3);
    direct->flush();
    EXPECT_EQ(direct->enter(), nullptr);
  });
}

TEST_F(Simulated, AGpuThatCannotBeUsedIsAnError) {
  const std::string needed = text("needs {}.", CUDART_VERSION / 1000);
  for (const auto& each : {std::pair{"old-driver", "supports CUDA 11.4"}, std::pair{"lacks-function", "it lacks cu"},
                           std::pair{"no-fabric-manager", "system not yet initialized"}}) {
    run("switched", 1, {{kFaults, each.first}}, [&](Rank& rank) {
      ncclComm_t comm = nullptr;
      EXPECT_ERROR(ncclCommInitRank(&comm, 1, rank.freshId(), 0), ncclUnhandledCudaError, each.second);
      EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(needed));
      void* memory = nullptr;
      EXPECT_ERROR(ncclMemAlloc(&memory, 1), ncclUnhandledCudaError, each.second);
      setenv("BRAID_DEVICE", "cpu", 1);
      EXPECT_OK(ncclCommDestroy(rank.connect()));
    });
  }
}

TEST_F(Simulated, NoDriverOrNoDeviceGivesACpuCommunicator) {
  for (const char* emptied : {"SIMULATED_CUDA_MACHINE", "CUDA_VISIBLE_DEVICES"}) {
    run("switched", 1, {}, [&](Rank& rank) {
      setenv(emptied, "", 1);
      EXPECT_OK(ncclCommDestroy(rank.connect()));
    });
    EXPECT_THAT(linesWith(", on the CPU"), SizeIs(1)) << emptied;
  }
}

TEST_F(Simulated, ThreadsWithoutAContextMakeNoneOnOtherGpus) {
  run("switched", 2, {{kFaults, "exclusive"}}, [](Rank& rank) {
    simulated::setDevice(rank.rank + 1);
    ncclComm_t comm = rank.connect();
    void* memory = nullptr;
    void* handle = nullptr;
    ASSERT_OK(ncclMemAlloc(&memory, kBufferBytes));
    std::thread([&] {
      EXPECT_OK(ncclCommRegister(comm, memory, kBufferBytes, &handle));
      enqueueEveryKind(comm, static_cast<std::byte*>(memory));
      ncclComm_t child = nullptr;
      EXPECT_OK(ncclCommSplit(comm, 0, 0, &child, nullptr));
      rank.barrier();
      EXPECT_OK(ncclCommAbort(child));
      EXPECT_OK(ncclCommDeregister(comm, handle));
      EXPECT_OK(ncclMemFree(memory));
      EXPECT_OK(ncclCommDestroy(comm));
    }).join();
    expectAllFreed();
    EXPECT_THAT(simulated::record().contexts, ElementsAre(rank.rank + 1));
  });
}

TEST_F(Simulated, AGpuThatAnotherProcessHoldsIsAnError) {
  run("switched", 2, {{kFaults, "exclusive"}}, [](Rank& rank) {
    if (rank.rank == 0) simulated::setDevice(0);
    rank.barrier();
    const int gpu = 0;
    ncclComm_t comm = nullptr;
    if (rank.rank == 1) {
      EXPECT_ERROR(ncclCommInitAll(&comm, 1, &gpu), ncclUnhandledCudaError, "cannot open GPU 0: CUDA-capable");
    }
    rank.barrier();
  });
}

TEST_F(Simulated, ACommunicatorIsFreedAfterAReset) {
  runConnected("switched", 2, Processes::seeAllGpus, {}, [](Rank& rank, ncclComm_t comm) {
    useEveryKind(rank, comm);
    simulated::resetDevice(rank.rank);
    EXPECT_ERROR(ncclAllReduce(&rank, &rank, 1, ncclInt, ncclSum, comm, nullptr), ncclUnhandledCudaError, "a reset");
  });
}

TEST_F(Simulated, RanksShareAGpu) {
  run("switched", 3, {}, [](Rank& rank) {
    simulated::setDevice(5);
    ncclComm_t comm = rank.connect();
    useEveryKind(rank, comm);
    EXPECT_THAT(kernelsLaunched(), Contains("BarrierArrive"));
    rank.barrier();
    EXPECT_OK(ncclCommDestroy(comm));
    expectAllFreed();
  });
  EXPECT_THAT(linesWith("3 ranks on one shared GPU"), SizeIs(1));
}

TEST_F(Simulated, LostPeerAccessIsPlannedAfreshAndReportedOnce) {
  runConnected("switched", 4, Processes::seeOneGpu, {{"NCCL_P2P_DISABLE", "1"}}, doNothing);
  const auto plan = [&] {
    std::set<std::string> choices;
    for (const std::string& line : linesWith("AllReduce: ")) choices.insert(line.substr(line.find("AllReduce: ")));
    return choices;
  };
  const std::set<std::string> withoutP2p = plan();
  ASSERT_THAT(withoutP2p, SizeIs(1));
  EXPECT_THAT(linesWith("WARN"), IsEmpty());
  for (const auto& [fault, cause] : {std::pair{"hidden-peers", "invalid device ordinal"},
                                     std::pair{"refuses-imports", "cannot import"}, std::pair{"mig", "cannot import"},
                                     std::pair{"drops-writes", "was lost"}, std::pair{"no-vmm", "virtual memory"}}) {
    SCOPED_TRACE(fault);
    runConnected("switched", 4, Processes::seeOneGpu, {{kFaults, fault}}, useEveryKind);
    EXPECT_THAT(linesWith("WARN"), ElementsAre(testing::AllOf(HasSubstr(kFallBack), HasSubstr(cause))));
    EXPECT_EQ(plan(), withoutP2p);
  }
}

TEST_F(Simulated, NvlinkIsKeptWhereOnlyPcieLacksPeerAccess) {
  runConnected("bridged", 4, Processes::seeAllGpus, {{kFaults, "no-p2p"}, {"NCCL_P2P_LEVEL", "SYS"}}, useEveryKind);
  EXPECT_THAT(linesWith(kFallBack), ElementsAre(HasSubstr("CUDA allows no peer access")));
  EXPECT_THAT(linesWith("rank 2 reaches"), Contains(EndsWith(text("3 {}", kPeerMemory))));
}

TEST_F(Simulated, ZeroCopyObeysTheP2pLevel) {
  for (const bool isAllowed : {true, false}) {
    const auto body = [&](Rank&, ncclComm_t comm) {
      void* memory = nullptr;
      void* handle = nullptr;
      ncclWindow_t window = nullptr;
      ASSERT_OK(ncclMemAlloc(&memory, kBufferBytes));
      EXPECT_OK(ncclCommRegister(comm, memory, kBufferBytes, &handle));
      EXPECT_OK(ncclCommWindowRegister(comm, memory, kBufferBytes, &window, NCCL_WIN_DEFAULT));
      EXPECT_OK(ncclAllReduce(memory, memory, kBufferBytes / sizeof(float), ncclFloat, ncclSum, comm, nullptr));
      EXPECT_THAT(kernelsLaunched(), Contains("ZeroCopy").Times(isAllowed ? 1 : 0));
      EXPECT_OK(ncclCommWindowDeregister(comm, window));
      EXPECT_OK(ncclCommDeregister(comm, handle));
      EXPECT_OK(ncclMemFree(memory));
    };
    runConnected("pcie", 2, Processes::seeAllGpus,
                 {{"NCCL_P2P_LEVEL", isAllowed ? "SYS" : "PIX"}, {"NCCL_ALGO", "TwoShot"}}, body);
    EXPECT_EQ(linesWith("every peer has mapped it").empty(), !isAllowed);
  }
}

TEST_F(Simulated, NcclMemAllocIsOpenToPeersAndNics) {
  run("bridged", 1, {{kFaults, "no-p2p"}}, [](Rank&) {
    simulated::setDevice(2);
    void* memory = nullptr;
    ASSERT_OK(ncclMemAlloc(&memory, 100));
    for (int gpu = 0; gpu < 8; ++gpu) EXPECT_EQ(simulated::canAccess(gpu, memory), gpu == 2 || gpu == 3) << gpu;
    EXPECT_TRUE(simulated::isRdmaCapable(memory));
    EXPECT_OK(ncclMemFree(memory));
    expectAllFreed();
    EXPECT_THAT(simulated::record().contexts, ElementsAre(2));
  });
}

TEST_F(Simulated, AllGpusLaunchAGroupsCommunicatorsInOneOrder) {
  run("switched", 1, {}, [](Rank&) {
    // Their protocols tell the communicators' kernels apart.
    std::array<std::array<ncclComm_t, 2>, 2> comms{};
    for (const int which : {0, 1}) {
      setenv("NCCL_PROTO", which == 0 ? "LL" : "Simple", 1);
      ASSERT_OK(ncclCommInitAll(comms[which].data(), 2, nullptr));
    }
    EXPECT_OK(ncclGroupStart());
    for (const int gpu : {0, 1}) {
      simulated::setDevice(gpu);
      std::byte* buffer = gpuBuffer();
      for (const int which : {gpu, 1 - gpu})
        EXPECT_OK(ncclAllReduce(buffer, buffer, 1000, ncclFloat, ncclSum, comms[which][gpu], nullptr));
    }
    EXPECT_OK(ncclGroupEnd());
    std::array<std::vector<std::string>, 2> kernels;
    for (const simulated::Launch& launch : simulated::record().launches)
      kernels.at(launch.ordinal).push_back(launch.kernel);
    EXPECT_THAT(kernels[0], testing::UnorderedElementsAre(EndsWith("_LL"), EndsWith("_Simple")));
    EXPECT_EQ(kernels[0], kernels[1]);
  });
}

TEST_F(Simulated, KernelsFitAGreenContext) {
  run("switched", 4, {}, [](Rank& rank) {
    constexpr unsigned kMultiprocessors = 8;
    rank.rank == 1 ? simulated::enterGreenContext(1, kMultiprocessors) : simulated::setDevice(rank.rank);
    ncclComm_t comm = rank.connect();
    useEveryKind(rank, comm);
    for (const simulated::Launch& launch : simulated::record().launches) {
      EXPECT_TRUE(rank.rank != 1 || launch.blocks <= kMultiprocessors) << launch.kernel << " has " << launch.blocks;
    }
    rank.barrier();
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_F(Simulated, AStaleTopologyFileBringsNoLl128ToPcie) {
  for (const Processes processes : {Processes::seeAllGpus, Processes::seeOneGpu}) {
    runConnected("pcie", 4, processes, {{"NCCL_TOPO_FILE", describe("switched")}}, useEveryKind);
    EXPECT_THAT(linesWith("4 ranks on PCIe"), SizeIs(1));
    EXPECT_THAT(linesWith("LL128"), IsEmpty());
    EXPECT_THAT(linesWith("check NCCL_TOPO_FILE"), Not(IsEmpty()));
  }
}

TEST_F(Simulated, TheP2pLevelHoldsWithoutNvml) {
  for (const auto& [variant, level, transport] :
       {std::tuple{"pcie", "NVL", kHostMemory}, std::tuple{"pcie", "SYS", kPeerMemory},
        std::tuple{"switched", "NVL", kPeerMemory}, std::tuple{"switched", "LOC", kHostMemory}}) {
    runConnected(variant, 2, Processes::seeAllGpus,
                 {{"BRAID_NVML_LIBRARY", root_ + "/missing.so"}, {"NCCL_P2P_LEVEL", level}}, doNothing);
    EXPECT_THAT(linesWith(" reaches "), ElementsAre(EndsWith(transport), EndsWith(transport))) << variant << level;
  }
}

TEST_F(Simulated, SomeRanksShareAGpuWithoutNvml) {
  run("switched", 3, {{"BRAID_NVML_LIBRARY", root_ + "/missing.so"}}, [](Rank& rank) {
    simulated::setDevice(rank.rank % 2);
    EXPECT_OK(ncclCommDestroy(rank.connect()));
  });
}

/// The other tests prove little unless the driver notices what they look for.
TEST_F(Simulated, TheDriverIsStrict) {
  runJob({.ranks = 1, .environment = {{"SIMULATED_CUDA_MACHINE", describe("switched")}}}, [](Rank&) {
    const auto expectRefused = [](int result, const char* rule) {
      ASSERT_NE(result, 0) << rule;
      EXPECT_THAT(simulated::record().misuses.back(), HasSubstr(rule));
    };
    unsetenv("CUDA_VISIBLE_DEVICES");
    cudaEvent_t event = nullptr;
    expectRefused(driver().cudaEventCreateWithFlags(&event, 0), "no context is current");
    simulated::setDevice(1);
    ASSERT_EQ(driver().cudaEventCreateWithFlags(&event, 0), cudaSuccess);
    std::byte* buffer = gpuBuffer();
    EXPECT_DEATH(*static_cast<volatile std::byte*>(buffer) = {}, "");
    expectRefused(driver().cudaMemsetAsync(buffer, 0, kBufferBytes + 1, nullptr), "passes the end");
    simulated::setDevice(0);
    expectRefused(driver().cudaEventRecord(event, nullptr), "another context");
    expectRefused(driver().cudaMemsetAsync(buffer, 0, 1, nullptr), "no access");

    const CUmemAllocationProp properties{.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE};
    const size_t bytes = size_t{2} << 20;
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr start = 0;
    int file = -1;
    ASSERT_EQ(driver().cuMemCreate(&handle, bytes, &properties, 0), CUDA_SUCCESS);
    expectRefused(driver().cuMemExportToShareableHandle(&file, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
                  "no handle of that type");
    ASSERT_EQ(driver().cuMemAddressReserve(&start, bytes, 0, 0, 0), CUDA_SUCCESS);
    ASSERT_EQ(driver().cuMemMap(start, bytes, 0, handle, 0), CUDA_SUCCESS);
    expectRefused(driver().cuStreamWaitValue32(nullptr, start, 0, 0), "no access");
    expectRefused(driver().cuMemAddressFree(start, bytes), "still mapped");
    EXPECT_EQ(simulated::vmmObjects(), 3);
    EXPECT_THAT(simulated::record().contexts, ElementsAre(1, 0));
  });
}

}  // namespace
}  // namespace braid::test
