#include "executor/cuda/host/runtime.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>

namespace braid::gpu {
namespace {

CUfunction load(const void* symbol, int sharedBytes = 0) {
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

}  // namespace

int hardwareQueues() {
  // CUDA reads the variable once too, and has no call that gives the result.
  static const int kQueues = [] {
    const char* given = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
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

  unsigned long long id = 0;  // Unlike a handle, it is not reused after a reset.
  check(driver().cuCtxGetId(context.handle, &id), "identify the CUDA context");
  const std::scoped_lock lock(known.mutex);
  return known.runtimes.try_emplace(id, context).first->second;
}

Runtime::Runtime(const Context& context)
    : collective_{load(gpu::collectiveKernel<Protocol::ll>()), load(gpu::collectiveKernel<Protocol::ll128>()),
                  load(gpu::collectiveKernel<Protocol::simple>())},
      direct_{load(gpu::directKernel<Protocol::ll, kRunTiles>(), kMostStageBytes),
              load(gpu::directKernel<Protocol::ll128, kRunTiles>(), kMostStageBytes)},
      directGroup_{load(gpu::directGroupKernel<Protocol::ll>(), kMostStageBytes),
                   load(gpu::directGroupKernel<Protocol::ll128>(), kMostStageBytes)},
      tiny_(load(gpu::directKernel<Protocol::ll, 1>())),
      ring_{load(gpu::ringKernel<Protocol::ll>()), load(gpu::ringKernel<Protocol::ll128>()),
            load(gpu::ringKernel<Protocol::simple>())},
      zeroCopy_(load(gpu::zeroCopyKernel())),
      fused_(load(gpu::fusedKernel())),
      transfer_(load(gpu::transferKernel())),
      stash_(load(gpu::stashKernel())),
      arrival_(load(gpu::arrivalKernel())),
      inquiry_(load(gpu::inquiryKernel())),
      survey_(load(gpu::surveyKernel())) {
  // Code built for an older GPU lacks the wait that makes an early start safe, even when it runs on a newer one.
  cudaFuncAttributes attributes{};
  check(driver().cudaFuncGetAttributes(&attributes, gpu::stashKernel()), "inspect a kernel");
  supportsPdl_ = attributes.ptxVersion >= 90 && context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9;
}

void Runtime::launch(CUfunction kernel, const Grid& grid, const void* arguments, cudaStream_t stream) const {
  CUlaunchAttribute overlap{};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(grid.blocks),
                              .gridDimY = static_cast<unsigned>(grid.members),
                              .gridDimZ = 1,
                              .blockDimX = grid.threads,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = grid.sharedBytes,
                              .hStream = stream,
                              .attrs = &overlap,
                              .numAttrs = supportsPdl_ && grid.usesPdl ? 1U : 0U};
  void* parameter = const_cast<void*>(arguments);
  check(driver().cuLaunchKernelEx(&config, kernel, &parameter, nullptr), "launch a kernel");
}

RankMemory Runtime::takeMemory() {
  const std::scoped_lock lock(mutex_);
  if (spare_.empty()) spare_.emplace_back();
  // If one allocation fails, the earlier ones stay here for the next attempt.
  auto& [state, tables] = spare_.back();
  const auto allocate = []<class T>(T*& block) {
    if (block == nullptr)
      check(driver().cudaMalloc(reinterpret_cast<void**>(&block), sizeof(T)), "allocate GPU memory");
  };
  allocate(state.device);
  allocate(tables);
  if (state.status == nullptr) {
    check(driver().cudaHostAlloc(reinterpret_cast<void**>(&state.status), sizeof(HostPage), cudaHostAllocMapped),
          "allocate pinned memory");
  }
  const RankMemory taken = spare_.back();
  spare_.pop_back();
  return taken;
}

void Runtime::giveBack(const RankMemory& memory) {
  const std::scoped_lock lock(mutex_);
  spare_.push_back(memory);
}

}  // namespace braid::gpu
