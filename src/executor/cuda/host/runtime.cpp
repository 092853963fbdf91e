#include "executor/cuda/host/runtime.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "base/environment.hpp"
#include "memory/gpu_memory.hpp"

namespace braid::gpu {

// To host code a kernel is a function with the same name, whose address identifies it to CUDA.
#define BRAID_DECLARE(name, Arguments, sharedBytes) extern "C" void ncclDevKernel_Braid_##name(Arguments);
BRAID_KERNELS(BRAID_DECLARE)
#undef BRAID_DECLARE

namespace {

CUfunction load(const void* symbol, int sharedBytes) {
  cudaFuncAttributes attributes{};
  check(driver().cudaFuncGetAttributes(&attributes, symbol), "load Braid's kernels (see CMAKE_CUDA_ARCHITECTURES)");
  if (sharedBytes > 0) {
    check(driver().cudaFuncSetAttribute(symbol, cudaFuncAttributeMaxDynamicSharedMemorySize, sharedBytes),
          "give a kernel its shared memory");
  }
  cudaFunction_t function = nullptr;
  check(driver().cudaGetFuncBySymbol(&function, symbol), "find a kernel");
  return function;
}

constexpr bool needsMulticast(KernelId kernel) {
  return kernel == KernelId::Nvls || kernel == KernelId::NvlsHosts || kernel == KernelId::NvlsTrial;
}

}  // namespace

int hardwareQueues() {
  // CUDA reads the variable once too, and has no call that gives the result.
  static const int kQueues = [] {
    const char* given = readEnvironment("CUDA_DEVICE_MAX_CONNECTIONS");
    const long wanted = given != nullptr ? std::strtol(given, nullptr, 10) : 0;
    return wanted > 0 ? static_cast<int>(std::min(wanted, 32L)) : 8;
  }();
  return kQueues;
}

Runtime& Runtime::of(const Context& context) {
  struct Known {
    std::mutex mutex;
    std::map<unsigned long long, Runtime> runtimes;
  };
  static auto& known = *new Known;  // Never destroyed: CUDA may be gone before static destructors run.

  const std::scoped_lock lock(known.mutex);
  return known.runtimes.try_emplace(context.id, context).first->second;
}

#define BRAID_LOAD(name, Arguments, sharedBytes) \
  needsMulticast(KernelId::name) ? nullptr       \
                                 : load(reinterpret_cast<const void*>(ncclDevKernel_Braid_##name), sharedBytes),

Runtime::Runtime(const Context& context) : kernels_{BRAID_KERNELS(BRAID_LOAD)}, context_(context), budget_(context) {
  // Code built for a GPU before Hopper lacks the wait that makes programmatic dependent launch safe, even when it runs
  // on a newer one.
  cudaFuncAttributes attributes{};
  check(driver().cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(ncclDevKernel_Braid_SendRecv)),
        "inspect a kernel");
  const bool isHopperOrLater = context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9;
  hasSyncDomains_ = isHopperOrLater;
  supportsPdl_ = attributes.ptxVersion >= 90 && isHopperOrLater;
}

void Runtime::loadNvlsKernels() {
  const std::scoped_lock lock(mutex_);
  if (kernels_[indexOf(KernelId::Nvls)] != nullptr) return;
  kernels_[indexOf(KernelId::NvlsTrial)] = load(reinterpret_cast<const void*>(ncclDevKernel_Braid_NvlsTrial), 0);
  kernels_[indexOf(KernelId::NvlsHosts)] = load(reinterpret_cast<const void*>(ncclDevKernel_Braid_NvlsHosts), 0);
  kernels_[indexOf(KernelId::Nvls)] = load(reinterpret_cast<const void*>(ncclDevKernel_Braid_Nvls), 0);
}

void Runtime::launch(KernelId kernel, const Grid& grid, const void* arguments, cudaStream_t stream,
                     cudaEvent_t started) const {
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].value;
  };
  if (started != nullptr) {
    add(CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT).launchCompletionEvent.event = started;
  } else if (grid.usesPdl && supportsPdl_) {
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
  }
  if (grid.writesRemotely && hasSyncDomains_)
    add(CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN).memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(grid.blocks),
                              .gridDimY = static_cast<unsigned>(grid.members),
                              .gridDimZ = 1,
                              .blockDimX = grid.threads,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = grid.sharedBytes,
                              .hStream = stream,
                              .attrs = attributes.data(),
                              .numAttrs = count};
  void* parameter = const_cast<void*>(arguments);
  check(driver().cuLaunchKernelEx(&config, kernels_[indexOf(kernel)], &parameter, nullptr), "launch a kernel");
}

RankMemory Runtime::takeMemory() {
  const std::scoped_lock lock(mutex_);
  if (spare_.empty()) spare_.emplace_back();
  // If one allocation fails, the earlier ones stay here for the next attempt.
  auto& [state, tables, statusMemory] = spare_.back();
  const auto allocate = []<class T>(T*& block) {
    if (block == nullptr)
      check(driver().cudaMalloc(reinterpret_cast<void**>(&block), sizeof(T)), "allocate GPU memory");
  };
  allocate(state.device);
  allocate(tables);
  if (!statusMemory) statusMemory = allocatePinned(context_, sizeof(HostPage));
  state.status = reinterpret_cast<HostPage*>(statusMemory.get());
  RankMemory taken = std::move(spare_.back());
  spare_.pop_back();
  return taken;
}

void Runtime::giveBack(const RankMemory& memory) {
  const std::scoped_lock lock(mutex_);
  spare_.push_back(memory);
}

}  // namespace braid::gpu
