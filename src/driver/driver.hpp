// The way into CUDA. The runtime is linked statically and opens the driver only when first used, so the library loads
// on machines without one.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <span>
#include <string_view>

namespace braid::gpu {

/// Name and interface version of each driver function in use.
#define BRAID_DRIVER_FUNCTIONS(X)             \
  X(cuGetErrorString, 6000)                   \
  X(cuCtxGetCurrent, 4000)                    \
  X(cuCtxGetDevice, 2000)                     \
  X(cuCtxGetId, 12000)                        \
  X(cuCtxPushCurrent, 4000)                   \
  X(cuCtxPopCurrent, 4000)                    \
  X(cuDevicePrimaryCtxRetain, 7000)           \
  X(cuDeviceGetAttribute, 2000)               \
  X(cuDeviceGetUuid, 11040)                   \
  X(cuMemGetAllocationGranularity, 10020)     \
  X(cuMemCreate, 10020)                       \
  X(cuMemRelease, 10020)                      \
  X(cuMemExportToShareableHandle, 10020)      \
  X(cuMemImportFromShareableHandle, 10020)    \
  X(cuMemAddressReserve, 10020)               \
  X(cuMemAddressFree, 10020)                  \
  X(cuMemMap, 10020)                          \
  X(cuMemUnmap, 10020)                        \
  X(cuMemSetAccess, 10020)                    \
  X(cuLaunchKernelEx, 11060)                  \
  X(cuStreamGetId, 12000)                     \
  X(cuStreamWaitValue32, 11070)               \
  X(cuMemRetainAllocationHandle, 11000)       \
  X(cuMemGetAddressRange, 3020)               \
  X(cuFlushGPUDirectRDMAWrites, 11030)        \
  X(cuStreamGetCaptureInfo, 12030)            \
  X(cuStreamUpdateCaptureDependencies, 11030) \
  X(cuGraphAddDependencies, 10000)            \
  X(cuGraphRemoveDependencies, 10000)

struct Driver {
#define BRAID_MEMBER(name, version) PFN_##name##_v##version name##_;
  BRAID_DRIVER_FUNCTIONS(BRAID_MEMBER)
#undef BRAID_MEMBER
};

/// Throws if the driver is missing or too old.
const Driver& driver();

[[noreturn]] void failCuda(cudaError_t result, std::string_view action);
[[noreturn]] void failCuda(CUresult result, std::string_view action);

/// Throws ncclUnhandledCudaError unless the call succeeded. `action` completes "cannot ...".
template <class Result>
void check(Result result, std::string_view action) {
  if (result != Result{}) failCuda(result, action);
}

/// A GPU and the context through which a rank uses it.
struct Context {
  int ordinal = 0;
  CUcontext handle = nullptr;

  /// The calling thread's context if it is on that GPU, else the GPU's primary one.
  static Context of(int ordinal);
  [[nodiscard]] int attribute(CUdevice_attribute which) const;
};

/// Makes a context current, and restores the caller's.
class ContextScope {
 public:
  explicit ContextScope(const Context& context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  PFN_cuCtxPopCurrent_v4000 pop_ = nullptr;  ///< Null if the context was current already.
};

/// A ContextScope for work of our own, such as allocation, which must not disturb a graph capture on any thread.
class SetupScope {
 public:
  explicit SetupScope(const Context& context);
  SetupScope(const SetupScope&) = delete;
  SetupScope& operator=(const SetupScope&) = delete;
  ~SetupScope();

 private:
  ContextScope context_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Destroy {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};
using Stream = std::unique_ptr<CUstream_st, Destroy>;
using Event = std::unique_ptr<CUevent_st, Destroy>;

/// It does not synchronise with the default stream.
Stream makeStream();
Event makeEvent();

/// Both return when done, and wait for no other stream.
void uploadNow(void* to, std::span<const std::byte> bytes);
void clearNow(void* start, size_t bytes);

}  // namespace braid::gpu
