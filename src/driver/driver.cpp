#include "driver/driver.hpp"

#include <fcntl.h>

#include <algorithm>
#include <optional>

#include "base/descriptor.hpp"
#include "base/resource_limits.hpp"

namespace braid::gpu {
namespace {

/// Empty if the thread has no context, or one that has ended. cuCtxGetId alone would tell the first by failing, which
/// compute-sanitizer reports as an error of the program.
std::optional<unsigned long long> currentContextId() {
  CUcontext handle = nullptr;
  unsigned long long id = 0;
  if (driver().cuCtxGetCurrent(&handle) != CUDA_SUCCESS || handle == nullptr) return std::nullopt;
  return driver().cuCtxGetId(handle, &id) == CUDA_SUCCESS ? std::optional(id) : std::nullopt;
}

/// CUDA's errors name no resource limit. Its two APIs number them alike.
std::string limitsBehindCuda(int result) {
  const bool lacksDescriptors = !openFile("/dev/null", O_RDONLY) && errno == EMFILE;
  return (result == CUDA_ERROR_OUT_OF_MEMORY ? limitsBehind(ENOMEM) : "") +
         (lacksDescriptors || result == CUDA_ERROR_OPERATING_SYSTEM ? limitsBehind(EMFILE) : "");
}

}  // namespace

void failCuda(cudaError_t result, std::string_view action) {
  fail(ncclUnhandledCudaError, "cannot {}: {}{}", action, driver().cudaGetErrorString(result),
       limitsBehindCuda(result));
}

void failCuda(CUresult result, std::string_view action) {
  const char* cause = nullptr;
  driver().cuGetErrorString(result, &cause);
  fail(ncclUnhandledCudaError, "cannot {}: {}{}", action, cause != nullptr ? cause : "unknown CUDA error",
       limitsBehindCuda(result));
}

std::string describeVersions() {
  // A runtime runs on every driver of its major version, but kernels' arguments of over 4 KiB came with CUDA 12.1.
  constexpr int kOldestDriver = std::max(CUDART_VERSION / 1000 * 1000, 12010);
  const auto dotted = [](int version) { return text("{}.{}", version / 1000, version % 1000 / 10); };
  int version = 0;
  driver().cudaDriverGetVersion(&version);
  return text("the driver supports CUDA {}, and this build of Braid needs {} or later", dotted(version),
              dotted(kOldestDriver));
}

Context Context::of(int ordinal) {
  check(driver().lookupResult, "open the CUDA driver");
  if (const char* name = driver().missingFunction)
    fail(ncclUnhandledCudaError, "the CUDA driver is too old: it lacks {}; {}", name, describeVersions());
  if (currentContextId()) {
    if (const Context callers = current(); callers.ordinal == ordinal) return callers;
  }
  Context context{ordinal};
  // The reference is never released, like the runtime's own: the program goes on using the GPU after Braid is done.
  check(driver().cuDevicePrimaryCtxRetain(&context.handle, ordinal), text("open GPU {}", ordinal));
  check(driver().cuCtxGetId(context.handle, &context.id), "identify the CUDA context");
  return context;
}

Context Context::current() {
  Context context;
  check(driver().cuCtxGetCurrent(&context.handle), "find the CUDA context");
  check(driver().cuCtxGetDevice(&context.ordinal), "find the CUDA context's GPU");
  check(driver().cuCtxGetId(context.handle, &context.id), "identify the CUDA context");
  return context;
}

bool Context::isAlive() const noexcept {
  unsigned long long now = 0;
  return driver().cuCtxGetId(handle, &now) == CUDA_SUCCESS && now == id;
}

int Context::attribute(CUdevice_attribute which) const {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, ordinal), "read a GPU's attribute");
  return value;
}

bool Context::hasFeature(CUdevice_attribute which) const noexcept {
  int value = 0;
  return driver().cuDeviceGetAttribute(&value, which, ordinal) == CUDA_SUCCESS && value != 0;
}

int Context::multiprocessors() const {
  const int all = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  // A driver that cannot answer has no green contexts.
  CUdevResource share{};
  const bool isKnown = driver().cuCtxGetDevResource != nullptr &&
                       driver().cuCtxGetDevResource(handle, &share, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS;
  return isKnown && share.sm.smCount > 0 ? std::min(all, static_cast<int>(share.sm.smCount)) : all;
}

ContextScope::ContextScope(const Context& context) {
  if (currentContextId() == context.id) return;
  if (!context.isAlive()) {
    fail(ncclUnhandledCudaError,
         "the communicator's CUDA context on GPU {} has ended, by a reset of the GPU or with the process",
         context.ordinal);
  }
  check(driver().cuCtxPushCurrent(context.handle), "select the communicator's GPU");
  hasPushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (hasPushed_) driver().cuCtxPopCurrent(&popped);
}

SetupScope::SetupScope(const Context& context) : context_(context) {
  check(driver().cudaThreadExchangeStreamCaptureMode(&mode_), "relax the capture mode");
}

SetupScope::~SetupScope() { driver().cudaThreadExchangeStreamCaptureMode(&mode_); }

Stream makeStream() {
  const Destroy destroy{Context::current()};
  cudaStream_t stream = nullptr;
  check(driver().cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return {stream, destroy};
}

Event makeEvent() {
  const Destroy destroy{Context::current()};
  cudaEvent_t event = nullptr;
  check(driver().cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return {event, destroy};
}

void uploadNow(void* to, std::span<const std::byte> bytes) {
  const Stream stream = makeStream();
  check(driver().cudaMemcpyAsync(to, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream.get()),
        "copy to the GPU");
  check(driver().cudaStreamSynchronize(stream.get()), "copy to the GPU");
}

void copyNow(void* to, const void* from, size_t bytes) {
  const Stream stream = makeStream();
  check(driver().cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()), "copy GPU memory");
  check(driver().cudaStreamSynchronize(stream.get()), "copy GPU memory");
}

void clearNow(void* start, size_t bytes) {
  const Stream stream = makeStream();
  check(driver().cudaMemsetAsync(start, 0, bytes, stream.get()), "clear GPU memory");
  check(driver().cudaStreamSynchronize(stream.get()), "clear GPU memory");
}

}  // namespace braid::gpu
