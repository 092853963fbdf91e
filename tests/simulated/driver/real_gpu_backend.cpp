// All simulated GPUs on one real one, which runs the kernels that nvcc made. A process has one real context. The
// simulated queues still decide when a kernel starts, so a real stream holds only kernels that may run now.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <cstring>
#include <map>

#include "base/text.hpp"
#include "executor/cuda/kernel_table.hpp"
#include "simulated/driver/backend.hpp"
#include "simulated/driver/state.hpp"

namespace braid::gpu {
/// The library's own loadDriver(), which the build compiles once more under this name.
Driver loadRealDriver() noexcept;
}  // namespace braid::gpu

namespace braid::simulated {
namespace {

/// Copies and fills are kernels too, and need room beside those that wait for peers.
constexpr int kSpareMultiprocessors = 4;

template <class Result>
void must(Result result, const char* action) {
  if (result == Result{}) return;
  std::fprintf(stderr, "The real GPU cannot %s: CUDA's error %d\n", action, static_cast<int>(result));
  std::abort();
}

void setVariable(const char* name, const char* value) { value != nullptr ? setenv(name, value, 1) : unsetenv(name); }

struct RealGpu {
  /// CUDA reads the visible GPUs once, and to the rest of the process that variable names simulated ones.
  RealGpu() {
    const char* given = std::getenv("CUDA_VISIBLE_DEVICES");
    const std::string simulatedGpus = given != nullptr ? given : "";
    setVariable("CUDA_VISIBLE_DEVICES", std::getenv("SIMULATED_CUDA_REAL_GPU"));
    table = gpu::loadRealDriver();
    must(table.lookupResult, "be found");
    must(table.cuDevicePrimaryCtxRetain(&context, 0), "make a context");
    setVariable("CUDA_VISIBLE_DEVICES", given != nullptr ? simulatedGpus.c_str() : nullptr);
  }

  gpu::Driver table{};
  CUcontext context = nullptr;
};

/// The real CUDA, once this thread has the context.
const gpu::Driver& cuda() {
  const RealGpu& real = lasting<RealGpu>();
  thread_local const CUresult kPushed = real.table.cuCtxPushCurrent(real.context);
  must(kPushed, "select its context");
  return real.table;
}

cudaStream_t makeRealStream() {
  cudaStream_t stream = nullptr;
  must(cuda().cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
  return stream;
}

CUdeviceptr pointerTo(std::span<std::byte> range) { return reinterpret_cast<CUdeviceptr>(range.data()); }

/// A Memory's descriptor is a socket in which one such message waits for ever, with the real descriptor attached.
/// Whoever gets the socket peeks at the message, and the memory lives as long as the socket does.
struct MemoryMessage {
  explicit MemoryMessage(const MemoryFacts& known = {}) : facts(known) {}

  MemoryFacts facts;
  iovec part{&facts, sizeof facts};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

Descriptor wrap(const MemoryFacts& facts, const Descriptor& real) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) failErrno("share simulated GPU memory");
  const Descriptor sender(ends[0]);
  MemoryMessage passed(facts);
  cmsghdr* header = CMSG_FIRSTHDR(&passed.message);
  *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int number = real.get();
  std::memcpy(CMSG_DATA(header), &number, sizeof number);
  if (sendmsg(sender.get(), &passed.message, 0) < 0) failErrno("share simulated GPU memory");
  return Descriptor(ends[1]);
}

auto own(CUmemGenericAllocationHandle handle) {
  return std::shared_ptr<const CUmemGenericAllocationHandle>(new auto(handle), [](const auto* held) {
    must(cuda().cuMemRelease(*held), "release memory");
    delete held;
  });
}

/// Kernels that overlap by programmatic dependent launch share a stream, and count as ended together.
class RealExecution final : public device::Execution {
 public:
  explicit RealExecution(std::shared_ptr<CUstream_st> stream) : stream_(std::move(stream)) {}

  bool advance(int /*multiprocessors*/) override {
    if (hasEnded_) return false;
    const cudaError_t result = cuda().cudaStreamQuery(stream_.get());
    if (result != cudaErrorNotReady) must(result, "run a kernel");
    return hasEnded_ = result == cudaSuccess;
  }
  [[nodiscard]] bool hasEnded() const override { return hasEnded_; }
  [[nodiscard]] const std::shared_ptr<CUstream_st>& stream() const { return stream_; }

  // The real GPU places the blocks, and holds a kernel back until the previous one lets it start.
  [[nodiscard]] int residentBlocks() const override { return 0; }
  [[nodiscard]] bool letsNextStart() const override { return true; }
  void notePreviousEnded() override {}

 private:
  std::shared_ptr<CUstream_st> stream_;
  bool hasEnded_ = false;
};

class RealGpuBackend final : public Backend {
 public:
  /// It loads all kernels now, since loading one waits for those that run.
  RealGpuBackend() {
    prctl(PR_SET_PTRACER, getppid());  // This lets the job's other processes borrow descriptors.
#define BRAID_LOAD(name, Arguments, sharedBytes) load(#name, sharedBytes);
    using gpu::kMostOperandBytes;
    BRAID_KERNELS(BRAID_LOAD)
  }

  Memory create(const MemoryFacts& facts, bool isShared) override {
    const CUmemAllocationProp properties{
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = isShared ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemGenericAllocationHandle handle = 0;
    must(cuda().cuMemCreate(&handle, facts.bytes, &properties, 0), "allocate memory");
    if (!isShared) return {facts, {}, own(handle)};
    int file = -1;
    must(cuda().cuMemExportToShareableHandle(&file, handle, properties.requestedHandleTypes, 0), "export memory");
    return {facts, wrap(facts, Descriptor(file)), own(handle)};
  }

  Memory import(int descriptor) override {
    MemoryMessage passed;
    if (recvmsg(descriptor, &passed.message, MSG_PEEK | MSG_DONTWAIT) != sizeof passed.facts) return {};
    int number = -1;
    std::memcpy(&number, CMSG_DATA(CMSG_FIRSTHDR(&passed.message)), sizeof number);
    const Descriptor real(number);
    CUmemGenericAllocationHandle handle = 0;
    void* shared = reinterpret_cast<void*>(intptr_t{real.get()});  // NOLINT(*-int-to-ptr)
    must(cuda().cuMemImportFromShareableHandle(&handle, shared, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
         "import memory");
    return {passed.facts, Descriptor(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)), own(handle)};
  }

  /// A socket cannot be opened through /proc.
  Descriptor borrow(int process, int descriptor) override {
    const Descriptor owner(static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
    return Descriptor(static_cast<int>(syscall(SYS_pidfd_getfd, owner.get(), descriptor, 0)));
  }

  std::byte* reserve(size_t bytes) override {
    CUdeviceptr start = 0;
    must(cuda().cuMemAddressReserve(&start, bytes, kGranularity, 0, 0), "reserve addresses");
    return reinterpret_cast<std::byte*>(start);  // NOLINT(*-int-to-ptr)
  }

  void release(std::span<std::byte> range) override {
    must(cuda().cuMemAddressFree(pointerTo(range), range.size()), "free addresses");
  }

  void map(std::span<std::byte> range, const Memory& memory) override {
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    must(cuda().cuMemMap(pointerTo(range), range.size(), 0, *memory.onRealGpu, 0), "map memory");
    must(cuda().cuMemSetAccess(pointerTo(range), range.size(), &access, 1), "open a mapping");
  }

  void unmap(std::span<std::byte> range) override {
    must(cuda().cuMemUnmap(pointerTo(range), range.size()), "unmap memory");
  }

  void pin(std::span<std::byte> range) override {
    must(cuda().cudaHostRegister(range.data(), range.size(), cudaHostRegisterMapped), "pin host memory");
  }

  /// CUDA waits for running kernels here, and those may wait for the simulated queues, which need the driver's
  /// lock. The caller holds that exactly once.
  void unpin(std::byte* start) override {
    lasting<std::recursive_mutex>().unlock();
    must(cuda().cudaHostUnregister(start), "unpin host memory");
    lasting<std::recursive_mutex>().lock();
  }

  void copy(const Place& to, const Place& from, size_t bytes) override {
    must(cuda().cudaMemcpyAsync(to.address, from.address, bytes, cudaMemcpyDefault, forCopies_), "start a copy");
    must(cuda().cudaStreamSynchronize(forCopies_), "copy");
  }

  void fill(const Place& to, int value, size_t bytes) override {
    must(cuda().cudaMemsetAsync(to.address, value, bytes, forCopies_), "start a fill");
    must(cuda().cudaStreamSynchronize(forCopies_), "fill");
  }

  std::shared_ptr<device::Execution> start(const device::Launch& launch, const device::Execution* previous) override {
    if (launch.kernel->name.starts_with("Nvls")) publishMulticastRanges();
    const auto* overlapped = static_cast<const RealExecution*>(previous);
    auto execution = std::make_shared<RealExecution>(overlapped != nullptr ? overlapped->stream() : idleStream());
    std::array<CUlaunchAttribute, 2> attributes{
        {{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION}, {CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN}}};
    attributes[0].value.programmaticStreamSerializationAllowed = launch.usesPdl ? 1 : 0;
    attributes[1].value.memSyncDomain = launch.syncDomain;
    const auto [blocks, threads] = std::pair(launch.blocks, launch.threads);
    const CUlaunchConfig config{blocks.x,           blocks.y,
                                blocks.z,           threads.x,
                                threads.y,          threads.z,
                                launch.sharedBytes, execution->stream().get(),
                                attributes.data(),  static_cast<unsigned>(attributes.size())};
    void* argument = const_cast<std::byte*>(launch.arguments.data());
    must(cuda().cuLaunchKernelEx(&config, kernels_.at(launch.kernel->name), &argument, nullptr), "launch a kernel");
    return execution;
  }

  void noteKernelsRun(bool /*doRun*/) override {}  // Host code can never touch this memory.

  [[nodiscard]] int mostMultiprocessors() const override {
    const char* shares = std::getenv("SIMULATED_CUDA_SHARES");
    int all = 0;
    must(cuda().cuDeviceGetAttribute(&all, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0), "count its multiprocessors");
    return (all - kSpareMultiprocessors) / std::stoi(shares != nullptr ? shares : "1");
  }

  [[nodiscard]] int ptxVersion() const override { return ptxVersion_; }

 private:
  void load(const std::string& name, int sharedBytes) {
    const void* symbol = name.starts_with("Nvls") ? nvlsStandIn(name) : symbolOf(name);
    cudaFuncAttributes attributes{};
    must(cuda().cudaFuncGetAttributes(&attributes, symbol), "load a kernel");
    if (sharedBytes > 0) {
      must(cuda().cudaFuncSetAttribute(symbol, cudaFuncAttributeMaxDynamicSharedMemorySize, sharedBytes),
           "give a kernel its shared memory");
    }
    must(cuda().cudaGetFuncBySymbol(&kernels_[name], symbol), "find a kernel");
    ptxVersion_ = attributes.ptxVersion;
  }

  /// Streams are used again, so that there are few enough for each to have a hardware queue of its own.
  std::shared_ptr<CUstream_st> idleStream() {
    for (const auto& stream : streams_) {
      if (stream.use_count() == 1) return stream;
    }
    return streams_.emplace_back(makeRealStream(), [](cudaStream_t) {});
  }

  void publishMulticastRanges() {
    for (MulticastRange& range : takeNewMulticastRanges()) {
      must(published_ == kMostMulticastRanges ? cudaErrorMemoryAllocation : cudaSuccess, "list a multicast mapping");
      copy({reinterpret_cast<std::byte*>(&table_->ranges[published_])}, {reinterpret_cast<std::byte*>(&range)},
           sizeof range);
      int count = static_cast<int>(++published_);
      copy({reinterpret_cast<std::byte*>(&table_->count)}, {reinterpret_cast<std::byte*>(&count)}, sizeof count);
    }
  }

  cudaStream_t forCopies_ = makeRealStream();
  MulticastTable* table_ = findMulticastTable();
  size_t published_ = 0;
  std::vector<std::shared_ptr<CUstream_st>> streams_;
  std::map<std::string, CUfunction> kernels_;
  int ptxVersion_ = 0;
};

}  // namespace

Backend& realGpuBackend() { return lasting<RealGpuBackend>(); }

}  // namespace braid::simulated
