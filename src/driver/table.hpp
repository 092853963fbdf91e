// The table through which the library makes every host call into CUDA, of the runtime API and of the driver API.
// A call reads `driver().cudaMalloc(...)`. Pointers to functions have no default arguments, so pass them all.
//
// To use another CUDA function, add it to one of the lists. scripts/layers.py refuses direct calls.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

namespace braid::gpu {

// clang-format off
/// The runtime API's functions, which are linked statically.
#define BRAID_RUNTIME_FUNCTIONS(X) \
  X(cudaDeviceGetP2PAttribute) X(cudaDeviceSynchronize) X(cudaDriverGetVersion) \
  X(cudaEventCreateWithFlags) X(cudaEventDestroy) X(cudaEventQuery) X(cudaEventRecord) \
  X(cudaFree) X(cudaFreeHost) X(cudaFuncGetAttributes) X(cudaFuncSetAttribute) X(cudaGetDevice) X(cudaGetDeviceCount) \
  X(cudaGetErrorString) X(cudaGetFuncBySymbol) X(cudaGraphAddEventRecordNode) X(cudaGraphAddHostNode) \
  X(cudaGraphRetainUserObject) X(cudaHostAlloc) X(cudaHostGetDevicePointer) X(cudaHostRegister) X(cudaHostUnregister) \
  X(cudaLaunchHostFunc) X(cudaMalloc) X(cudaMemcpyAsync) X(cudaMemsetAsync) X(cudaStreamCreateWithFlags) \
  X(cudaStreamDestroy) X(cudaStreamQuery) X(cudaStreamSynchronize) X(cudaStreamWaitEvent) \
  X(cudaThreadExchangeStreamCaptureMode) X(cudaUserObjectCreate) X(cudaUserObjectRelease)

/// The driver API's functions, each with the CUDA version whose signature Braid uses. They are looked up by name.
#define BRAID_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent, 4000) X(cuCtxGetDevice, 2000) X(cuCtxGetId, 12000) X(cuCtxPopCurrent, 4000) \
  X(cuCtxPushCurrent, 4000) X(cuDeviceGetAttribute, 2000) X(cuDeviceGetUuid, 11040) X(cuDevicePrimaryCtxRetain, 7000) \
  X(cuFlushGPUDirectRDMAWrites, 11030) X(cuGetErrorString, 6000) X(cuGraphAddDependencies, 10000) \
  X(cuGraphClone, 10000) X(cuGraphDestroy, 10000) X(cuGraphGetNodes, 10000) X(cuGraphNodeGetType, 10000) \
  X(cuGraphExecDestroy, 10000) X(cuGraphInstantiateWithParams, 12000) \
  X(cuGraphRemoveDependencies, 10000) X(cuLaunchKernelEx, 11060) X(cuMemAddressFree, 10020) \
  X(cuMemAddressReserve, 10020) X(cuMemCreate, 10020) X(cuMemExportToShareableHandle, 10020) \
  X(cuMemGetAddressRange, 3020) X(cuMemGetAllocationGranularity, 10020) X(cuMemImportFromShareableHandle, 10020) \
  X(cuMemGetHandleForAddressRange, 11070) \
  X(cuMemMap, 10020) X(cuMemRelease, 10020) X(cuMemRetainAllocationHandle, 11000) X(cuMemSetAccess, 10020) \
  X(cuMemUnmap, 10020) X(cuStreamGetCaptureInfo, 11030) X(cuStreamGetId, 12000) \
  X(cuStreamUpdateCaptureDependencies, 11030) X(cuStreamWaitValue32, 11070) \
  X(cuIpcCloseMemHandle, 4010) X(cuIpcGetMemHandle, 4010) X(cuIpcOpenMemHandle, 11000) X(cuPointerGetAttributes, 7000)

/// Those that came with a feature of newer drivers than Braid needs. They are null where the driver lacks them.
#define BRAID_NEWER_DRIVER_FUNCTIONS(X) X(cuCtxGetDevResource, 12040) \
  X(cuMulticastAddDevice, 12010) X(cuMulticastBindMem, 12010) X(cuMulticastCreate, 12010) \
  X(cuMulticastGetGranularity, 12010) X(cuMulticastUnbind, 12010)
// clang-format on

struct Driver {
#define BRAID_RUNTIME_MEMBER(name) decltype(&::name) name;                // NOLINT(bugprone-macro-parentheses)
#define BRAID_DRIVER_MEMBER(name, version) PFN_##name##_v##version name;  // NOLINT(bugprone-macro-parentheses)
  BRAID_RUNTIME_FUNCTIONS(BRAID_RUNTIME_MEMBER)
  BRAID_DRIVER_FUNCTIONS(BRAID_DRIVER_MEMBER)
  BRAID_NEWER_DRIVER_FUNCTIONS(BRAID_DRIVER_MEMBER)

  // The runtime API's functions can always be called. The driver API's can be called once Context::of() has succeeded,
  // which reports these two failures.
  cudaError_t lookupResult;     ///< Why the driver could not be opened, or cudaSuccess.
  const char* missingFunction;  ///< The first function that the driver lacks, or null.

  bool kernelsDelayLinks;  ///< Whether the kernels that this table launches were built with BRAID_DELAYS_LINKS.
};

/// Fills the table, also on a machine with no driver. load_driver.cpp defines nothing else, so a test build can link a
/// simulated driver in its place.
Driver loadDriver() noexcept;

inline const Driver& driver() noexcept {
  static const Driver kTable = loadDriver();
  return kTable;
}

}  // namespace braid::gpu
