#include "driver/driver.hpp"

#include "base/error.hpp"

namespace braid::gpu {
namespace {

void* findFunction(const char* name, unsigned version) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
  check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableLegacyStream, &found),
        "open the CUDA driver");
  if (found != cudaDriverEntryPointSuccess)
    fail(ncclUnhandledCudaError, "the CUDA driver is too old: it lacks {}", name);
  return function;
}

}  // namespace

const Driver& driver() {
#define BRAID_FIND(name, version) reinterpret_cast<PFN_##name##_v##version>(findFunction(#name, version)),
  static const Driver kFunctions{BRAID_DRIVER_FUNCTIONS(BRAID_FIND)};
#undef BRAID_FIND
  return kFunctions;
}

void failCuda(cudaError_t result, std::string_view action) {
  fail(ncclUnhandledCudaError, "cannot {}: {}", action, cudaGetErrorString(result));
}

void failCuda(CUresult result, std::string_view action) {
  const char* cause = nullptr;
  driver().cuGetErrorString_(result, &cause);
  fail(ncclUnhandledCudaError, "cannot {}: {}", action, cause != nullptr ? cause : "unknown CUDA error");
}

Context Context::of(int ordinal) {
  Context context{ordinal};
  CUdevice current = -1;
  if (driver().cuCtxGetDevice_(&current) == CUDA_SUCCESS && current == ordinal) {
    check(driver().cuCtxGetCurrent_(&context.handle), "find the CUDA context");
  } else {
    // Never released, as with the runtime's own reference: the program goes on using the GPU.
    check(driver().cuDevicePrimaryCtxRetain_(&context.handle, ordinal), text("open GPU {}", ordinal));
  }
  return context;
}

int Context::attribute(CUdevice_attribute which) const {
  int value = 0;
  check(driver().cuDeviceGetAttribute_(&value, which, ordinal), "read a GPU's attribute");
  return value;
}

ContextScope::ContextScope(const Context& context) {
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent_(&current), "find the CUDA context");
  if (current == context.handle) return;
  check(driver().cuCtxPushCurrent_(context.handle), "select the communicator's GPU");
  pop_ = driver().cuCtxPopCurrent_;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pop_ != nullptr) pop_(&popped);
}

SetupScope::SetupScope(const Context& context) : context_(context) {
  check(cudaThreadExchangeStreamCaptureMode(&mode_), "relax the capture mode");
}

SetupScope::~SetupScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }

Stream makeStream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return Stream(stream);
}

Event makeEvent() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return Event(event);
}

void uploadNow(void* to, std::span<const std::byte> bytes) {
  const Stream stream = makeStream();
  check(cudaMemcpyAsync(to, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream.get()), "copy to the GPU");
  check(cudaStreamSynchronize(stream.get()), "copy to the GPU");
}

void clearNow(void* start, size_t bytes) {
  const Stream stream = makeStream();
  check(cudaMemsetAsync(start, 0, bytes, stream.get()), "clear GPU memory");
  check(cudaStreamSynchronize(stream.get()), "clear GPU memory");
}

}  // namespace braid::gpu
