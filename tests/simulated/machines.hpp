// Jobs on the made-up machine of tests/topology, whose sysfs, NVML and simulated CUDA driver agree.
#pragma once

#include <fcntl.h>

#include <fstream>

#include "base/descriptor.hpp"
#include "simulated/simulated.hpp"
#include "support/job.hpp"
#include "topology/discovery/discovery.hpp"
#include "topology/made_up_sysfs.hpp"

namespace braid::test {

using gpu::driver;

/// With SIMULATED_TEST_REAL_GPU set, the kernels that would run on the CPU run on this machine's GPU.
inline bool isOverRealGpu() { return std::getenv("SIMULATED_TEST_REAL_GPU") != nullptr; }

enum class Processes : uint8_t { seeAllGpus, seeOneGpu };

class OnSimulatedGpus : public testing::Test, public MadeUpSysfs {
 protected:
  /// Writes the topology file of one of fake_nvml.cpp's variants, and returns its path.
  std::string describe(const std::string& variant) {
    Settings settings;
    settings.topology.systemRoot = root_;
    settings.topology.nvmlLibrary = builtLibrary("fake_nvml");
    setenv("FAKE_NVML_MACHINE", variant.c_str(), 1);
    put(variant + ".xml", topology::formatTopology(topology::describeMachine(settings).system));
    unsetenv("FAKE_NVML_MACHINE");
    return root_ + "/" + variant + ".xml";
  }

  /// Runs `body` in each of so many processes, and fails if any misuses CUDA. linesWith() reads their logs. Kernels
  /// are only recorded.
  void run(const std::string& variant, int processes, const Environment& environment,
           const std::function<void(Rank&)>& body) {
    runOn(variant, {.ranks = processes, .environment = environment}, [&](Rank& rank) {
      unsetenv("CUDA_VISIBLE_DEVICES");
      body(rank);
    });
  }

  /// The same, but kernels run. Rank r has a stream on GPU r, and support/memory.hpp and support/operation.hpp work
  /// as on a real machine. Time grows with the number of blocks, which NCCL_MAX_CTAS limits.
  void runKernels(const std::string& variant, JobOptions job, const std::function<void(Rank&)>& body) {
    job.device = Device::gpu;
    if (isOverRealGpu()) job.environment.merge(toShareRealGpu(job));
    job.environment.insert({{"SIMULATED_CUDA_KERNELS", "run"}, {"CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7"}});
    runOn(variant, job, body);
  }

  /// One or two processes may drive all 8 GPUs. Each GPU's kernels need a hardware queue, of which MPS has few in all.
  static Environment toShareRealGpu(const JobOptions& job) {
    const int processes = job.asThreads ? 1 : job.ranks;
    const char* real = std::getenv("CUDA_VISIBLE_DEVICES");
    return {{"SIMULATED_CUDA_KERNELS", "gpu"},
            {"SIMULATED_CUDA_REAL_GPU", real != nullptr ? real : "0"},
            {"SIMULATED_CUDA_SHARES", std::to_string(job.ranks <= 2 ? 8 : job.ranks)},
            {"CUDA_DEVICE_MAX_CONNECTIONS", std::to_string(std::max(32 / processes, 2))}};
  }

  void runOn(const std::string& variant, JobOptions job, const std::function<void(Rank&)>& body) {
    job.environment.insert({{"BRAID_DEVICE", "auto"},
                            {"SIMULATED_CUDA_MACHINE", describe(variant)},
                            {"BRAID_SYSTEM_ROOT", root_},
                            {"BRAID_NVML_LIBRARY", builtLibrary("fake_nvml")},
                            {"FAKE_NVML_MACHINE", variant},
                            {"NCCL_DEBUG", "INFO"},
                            {"NCCL_DEBUG_SUBSYS", "ALL"},
                            {"NCCL_DEBUG_FILE", "/dev/stderr"},
                            {"NCCL_IB_DISABLE", "1"},
                            {"NCCL_SOCKET_IFNAME", "lo"}});
    put("output", "");
    runJob(job, [&](Rank& rank) {
      dup2(Descriptor(open((root_ + "/output").c_str(), O_WRONLY | O_APPEND), "open the log").get(), STDERR_FILENO);
      body(rank);
      EXPECT_THAT(simulated::record().misuses, testing::IsEmpty());
    });
  }

  /// The same with a process for each GPU, each of which gets a communicator and must leave nothing behind.
  void runConnected(const std::string& variant, int ranks, Processes processes, const Environment& environment,
                    const std::function<void(Rank&, ncclComm_t)>& body) {
    run(variant, ranks, environment, [&](Rank& rank) {
      const int ordinal = processes == Processes::seeOneGpu ? 0 : rank.rank;
      if (processes == Processes::seeOneGpu) setenv("CUDA_VISIBLE_DEVICES", std::to_string(rank.rank).c_str(), 1);
      simulated::setDevice(ordinal);
      ncclComm_t comm = rank.connect();
      body(rank, comm);
      rank.barrier();
      EXPECT_OK(rank.rank % 2 == 0 ? ncclCommDestroy(comm) : ncclCommAbort(comm));
      expectAllFreed();
      EXPECT_THAT(simulated::record().contexts, testing::ElementsAre(ordinal));
    });
  }

  /// A thread of the library frees the memory, and a loaded machine may delay it.
  static void expectAllFreed() {
    for (int tries = 0; tries < 10'000 && simulated::vmmObjects() > 0; ++tries) usleep(1000);
    EXPECT_EQ(simulated::vmmObjects(), 0);
  }

  /// The lines of the last job's logs that contain `part`.
  [[nodiscard]] std::vector<std::string> linesWith(std::string_view part) const {
    std::vector<std::string> found;
    std::ifstream log(root_ + "/output");
    for (std::string line; std::getline(log, line);) {
      if (line.find(part) != std::string::npos) found.push_back(line);
    }
    return found;
  }
};

constexpr size_t kBufferBytes = size_t{32} << 20;

/// Memory on the current GPU, which lasts as long as the process.
inline std::byte* gpuBuffer() {
  void* buffer = nullptr;
  EXPECT_EQ(driver().cudaMalloc(&buffer, kBufferBytes), cudaSuccess);
  return static_cast<std::byte*>(buffer);
}

inline std::vector<std::string> kernelsLaunched() {
  std::vector<std::string> names;
  for (const simulated::Launch& launch : simulated::record().launches) names.push_back(launch.kernel);
  return names;
}

/// Enqueues a call of each kind, small and large, and a ring of sends.
inline void enqueueEveryKind(ncclComm_t comm, std::byte* buffer) {
  int rank = 0;
  int ranks = 0;
  EXPECT_OK(ncclCommUserRank(comm, &rank));
  EXPECT_OK(ncclCommCount(comm, &ranks));
  std::byte* output = buffer + kBufferBytes / 2;
  for (const size_t count : {size_t{4}, size_t{16} << 10, kBufferBytes / 2 / sizeof(float) / ranks}) {
    EXPECT_OK(ncclAllReduce(buffer, output, count, ncclFloat, ncclSum, comm, nullptr));
    EXPECT_OK(ncclAllGather(buffer, output, count, ncclFloat, comm, nullptr));
    EXPECT_OK(ncclReduceScatter(buffer, output, count, ncclFloat, ncclAvg, comm, nullptr));
    EXPECT_OK(ncclBroadcast(buffer, output, count, ncclFloat, 0, comm, nullptr));
    EXPECT_OK(ncclReduce(buffer, output, count, ncclFloat, ncclMax, ranks - 1, comm, nullptr));
    EXPECT_OK(ncclAlltoAll(buffer, output, count, ncclFloat, comm, nullptr));
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclSend(buffer, count, ncclFloat, (rank + 1) % ranks, comm, nullptr));
    EXPECT_OK(ncclRecv(output, count, ncclFloat, (rank + ranks - 1) % ranks, comm, nullptr));
    EXPECT_OK(ncclGroupEnd());
  }
}

}  // namespace braid::test
