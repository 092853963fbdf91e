// Loading and launching kernels.
#include "executor/cuda/kernel_table.hpp"
#include "simulated/driver/backend.hpp"
#include "simulated/driver/objects.hpp"

#define BRAID_DECLARE(name, Arguments, sharedBytes) extern "C" void ncclDevKernel_Braid_##name(braid::gpu::Arguments);
BRAID_KERNELS(BRAID_DECLARE)

/// A kernel as one context has loaded it.
struct CUfunc_st : braid::simulated::Object {  // NOLINT(readability-identifier-naming)
  const void* symbol = nullptr;
  unsigned sharedBytes = 48 * 1024;  ///< A block may have this much dynamic shared memory without asking.
};

namespace braid::simulated {
namespace {

/// The kernel's name, and the size of its one argument.
std::pair<const char*, size_t> describeKernel(const void* symbol) {
#define BRAID_MATCH(name, Arguments, sharedBytes) \
  if (symbol == reinterpret_cast<const void*>(ncclDevKernel_Braid_##name)) return {#name, sizeof(gpu::Arguments)};
  BRAID_KERNELS(BRAID_MATCH)
  throw Refusal{cudaErrorInvalidDeviceFunction, "that is no kernel"};
}

CUfunction loadKernel(const void* symbol) {
  describeKernel(symbol);
  using Loaded = std::map<std::pair<unsigned long long, const void*>, CUfunction>;
  CUfunction& function = lasting<Loaded>()[{currentContext().id, symbol}];
  if (function == nullptr) function = make<CUfunc_st>();
  live(function).symbol = symbol;
  return function;
}

int majorVersion() {
  int major = 0;
  gpu::driver().cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, currentContext().ordinal);
  return major;
}

void enqueueKernel(const std::string& name, device::Launch launch, cudaStream_t stream) {
  launch.kernel = device::findKernel(name);
  require(launch.kernel != nullptr, "no kernel of that name was compiled for the simulated GPU");
  const unsigned blocks = launch.blocks.x * launch.blocks.y * launch.blocks.z;
  const unsigned threads = launch.threads.x * launch.threads.y * launch.threads.z;
  require(blocks > 0 && threads > 0 && threads <= std::min(launch.kernel->mostThreads, 1024U), "the grid is not valid");
  const int ordinal = currentContext().ordinal;
  launch.allocationAt = [ordinal](const void* address) { return allocationAt(ordinal, address); };
  enqueue(stream, CU_GRAPH_NODE_TYPE_KERNEL, [=] {
    lasting<Record>().launches.push_back({ordinal, name, blocks, launch.arguments});
    return Work{.kernel = launch};
  });
}

void launchKernel(const CUlaunchConfig* config, CUfunction function, void** arguments, void** /*extra*/) {
  require(config->sharedMemBytes <= owned(function).sharedBytes, "the kernel was not given that much shared memory");
  const auto [name, bytes] = describeKernel(function->symbol);
  const auto* argument = static_cast<const std::byte*>(arguments[0]);
  device::Launch launch{.blocks = {config->gridDimX, config->gridDimY, config->gridDimZ},
                        .threads = {config->blockDimX, config->blockDimY, config->blockDimZ},
                        .sharedBytes = config->sharedMemBytes,
                        .arguments = {argument, argument + bytes}};
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    launch.usesPdl |= attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN) launch.syncDomain = attribute.value.memSyncDomain;
    if (attribute.id != CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT) continue;
    lasting<Record>().launchEvents.push_back(attribute.value.launchCompletionEvent.event);
    gpu::driver().cudaEventRecord(attribute.value.launchCompletionEvent.event, config->hStream);
  }
  require(!launch.usesPdl || majorVersion() >= 9, "programmatic dependent launch needs Hopper");
  enqueueKernel(name, std::move(launch), config->hStream);
}

}  // namespace

const void* symbolOf(std::string_view name) {
#define BRAID_FIND(kernel, Arguments, sharedBytes) \
  if (name == #kernel) return reinterpret_cast<const void*>(ncclDevKernel_Braid_##kernel);
  BRAID_KERNELS(BRAID_FIND)
  return nullptr;
}

int launch(const std::string& kernel, dim3 blocks, dim3 threads, std::span<const std::byte> arguments,
           cudaStream_t stream) {
  return runCall("launch", [&] {
    enqueueKernel(kernel, {.blocks = blocks, .threads = threads, .arguments = {arguments.begin(), arguments.end()}},
                  stream);
  });
}

void addKernelFunctions(gpu::Driver& table) {
  SIMULATE(cudaGetFuncBySymbol, [](CUfunction* function, const void* symbol) { *function = loadKernel(symbol); });
  SIMULATE(cudaFuncGetAttributes, [](cudaFuncAttributes* attributes, const void* symbol) {
    loadKernel(symbol);
    attributes->binaryVersion = 10 * majorVersion();
    attributes->ptxVersion = std::min(attributes->binaryVersion, backend().ptxVersion());
  });
  SIMULATE(cudaFuncSetAttribute, [](const void* symbol, cudaFuncAttribute which, int bytes) {
    require(which == cudaFuncAttributeMaxDynamicSharedMemorySize, "that attribute is not simulated");
    // Volta's limit is the lower of the two.
    require(bytes <= (majorVersion() >= 9 ? 227 : 96) * 1024, "the GPU does not have that much shared memory");
    live(loadKernel(symbol)).sharedBytes = bytes;
  });
  SIMULATE(cuLaunchKernelEx, [](auto... arguments) { launchKernel(arguments...); });
}

}  // namespace braid::simulated
