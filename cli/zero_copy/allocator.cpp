// The library that `braid run --zero-copy` preloads. It has cudaMalloc take the segments of PyTorch's allocator from
// ncclMemAlloc. Peers can map that memory, and unlike cudaMalloc's it may be freed while they have it mapped. So when
// PyTorch deregisters a segment and frees it, nothing waits for a peer.
#include <dlfcn.h>
#include <link.h>
#include <nccl.h>

#include <array>
#include <chrono>
#include <cstring>
#include <mutex>
#include <set>
#include <string>
#include <thread>

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// A segment is a multiple of this, which is also the size of a GPU's page.
constexpr size_t kSegmentUnit = size_t{2} << 20;
/// Memory that was freed comes back only once the peers have unmapped it. PyTorch gives up if an allocation fails right
/// after it has emptied its cache, so one that fails is tried again for this long after a free.
constexpr auto kTimeToUnmap = 1s;

// From CUDA's headers, which this file does without so that it can define the two functions.
constexpr int kSuccess = 0;
constexpr int kSymbolNotFound = 500;
constexpr int kDeviceMemory = 2;

struct Segments {
  std::mutex mutex;
  std::set<void*> starts;
  Clock::time_point lastFree;
};

Segments& segments() {
  static auto& all = *new Segments;  // Programs free memory in their static destructors.
  return all;
}

/// Calls a function of the program's CUDA runtime. Python loads that outside the global scope, where RTLD_NEXT looks.
template <class... Arguments>
int callRuntime(const char* name, Arguments... arguments) {
  static void* const kLibrary = [] {
    std::string path;
    const auto find = [](dl_phdr_info* object, size_t, void* found) {
      if (std::strstr(object->dlpi_name, "libcudart") == nullptr || std::strstr(object->dlpi_name, "_stub") != nullptr)
        return 0;
      *static_cast<std::string*>(found) = object->dlpi_name;
      return 1;
    };
    return dl_iterate_phdr(find, &path) != 0 ? dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  }();
  const auto function = reinterpret_cast<int (*)(Arguments...)>(kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr);
  return function != nullptr ? function(arguments...) : kSymbolNotFound;
}

bool allocateSegment(void** start, size_t bytes) {
  if (ncclMemAlloc(start, bytes) != ncclSuccess) return false;
  // Under BRAID_DEVICE=cpu it is host memory. The type is the first field of cudaPointerAttributes.
  std::array<int, 64> attributes{};
  if (callRuntime("cudaPointerGetAttributes", attributes.data(), *start) != kSuccess ||
      attributes[0] != kDeviceMemory) {
    ncclMemFree(*start);
    return false;
  }
  const std::scoped_lock lock(segments().mutex);
  segments().starts.insert(*start);
  return true;
}

bool isUnmappingDue() {
  const std::scoped_lock lock(segments().mutex);
  return Clock::now() < segments().lastFree + kTimeToUnmap;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int cudaMalloc(void** start, size_t bytes) {
  while (start != nullptr && bytes > 0 && bytes % kSegmentUnit == 0) {
    if (allocateSegment(start, bytes)) return kSuccess;
    if (!isUnmappingDue()) break;
    std::this_thread::sleep_for(10ms);
  }
  return callRuntime("cudaMalloc", start, bytes);
}

extern "C" __attribute__((visibility("default"))) int cudaFree(void* start) {
  std::unique_lock lock(segments().mutex);
  const bool isSegment = segments().starts.erase(start) > 0;
  lock.unlock();
  if (!isSegment) return callRuntime("cudaFree", start);
  // Programs count on cudaFree to wait for the kernels of the memory's GPU, which is the second field.
  std::array<int, 64> attributes{};
  int current = 0;
  callRuntime("cudaGetDevice", &current);
  callRuntime("cudaPointerGetAttributes", attributes.data(), start);
  if (attributes[1] != current) callRuntime("cudaSetDevice", attributes[1]);
  const int result = callRuntime("cudaDeviceSynchronize");
  if (attributes[1] != current) callRuntime("cudaSetDevice", current);
  // After a failure kernels may still be using the memory.
  if (result == kSuccess) ncclMemFree(start);
  lock.lock();
  if (result != kSuccess) segments().starts.insert(start);
  segments().lastFree = Clock::now();
  return result;
}
