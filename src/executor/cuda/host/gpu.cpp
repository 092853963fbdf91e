// The Device of a GPU rank: the facts that it tells its peers at init, the transports that it can use, and the making
// of its executor.
#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

#include "base/system.hpp"
#include "driver/virtual_gpus.hpp"
#include "executor/cuda/host/cuda_executor.hpp"
#include "executor/cuda/host/nvls_memory.hpp"
#include "memory/gpu_memory.hpp"
#include "transport/cuda/cuda_gpu_direct.hpp"
#include "transport/cuda/gpu_transports.hpp"

namespace braid {
namespace gpu {
namespace {

int gpuCount() {
  int count = 0;
  check(driver().cudaGetDeviceCount(&count), "find a GPU");
  return count;
}

/// A hash of the GPU's UUID, which unlike its ordinal is the same in every process. It is never 0.
uint64_t identityOf(int ordinal) {
  CUuuid uuid{};
  check(driver().cuDeviceGetUuid(&uuid, ordinal), "identify a GPU");
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(uuid);
  return scramble(scramble(halves[0]) ^ halves[1]) | 1;
}

bool askAboutPair(cudaDeviceP2PAttr which, int from, int to) {
  int value = 0;
  check(driver().cudaDeviceGetP2PAttribute(&value, which, from, to), "ask how two GPUs are connected");
  return value != 0;
}

/// Tells processes apart. The process id alone would not, since ids repeat between containers.
uint64_t processIdentity() {
  static const auto kSalt = randomValue<uint64_t>();
  return kSalt + getpid();
}

/// By GPU identity, the most ranks that any communicator of this process has had on that GPU. A later communicator
/// leaves room for those ranks' kernels, and does not count their GPU as unused.
struct GpuOccupancy {
  std::mutex mutex;
  std::map<uint64_t, int> mostRanks;
};

GpuOccupancy& occupancy() {
  static auto& instance = *new GpuOccupancy;  // Never destroyed: threads may still init while the process exits.
  return instance;
}

class Gpu : public Device {
 public:
  Gpu(int ordinal, int programsOrdinal) : context_(Context::of(ordinal)), programsOrdinal_(programsOrdinal) {
    for (int visible = 0; visible < gpuCount(); ++visible) visible_.push_back(identityOf(visible));
  }

  [[nodiscard]] int ordinal() const override { return context_.ordinal; }
  [[nodiscard]] int programsOrdinal() const override { return programsOrdinal_; }

  [[nodiscard]] DeviceFacts facts() const override {
    if (!service_) service_ = std::make_shared<PeerService>();
    DeviceFacts facts{.isGpu = true,
                      .sharesMemory = Allocation::isSupported(context_),
                      .gpuDirect = context_.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0,
                      .multiprocessors = context_.multiprocessors(),
                      .sm = 10 * context_.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                            context_.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                      .busId = busId(),
                      .gpu = {.own = visible_[ordinal()],
                              .isTimeSliced = !context_.hasFeature(CU_DEVICE_ATTRIBUTE_MPS_ENABLED),
                              .process = processIdentity()},
                      .service = service_->address()};
    const std::scoped_lock lock(occupancy().mutex);
    facts.gpu.sharersBefore = occupancy().mostRanks[facts.gpu.own];
    size_t listed = 0;
    for (const uint64_t gpu : visible_) {
      if (occupancy().mostRanks[gpu] == 0 && listed < facts.gpu.unclaimed.size()) facts.gpu.unclaimed[listed++] = gpu;
    }
    return facts;
  }

  void noteJob(std::span<const GpuUse> peers) const override {
    std::map<uint64_t, int> ranksOnGpu;
    const std::scoped_lock lock(occupancy().mutex);
    for (const GpuUse& peer : peers) {
      int& known = occupancy().mostRanks[peer.own];
      known = std::max(known, ++ranksOnGpu[peer.own]);
    }
  }

  [[nodiscard]] std::shared_ptr<std::byte> allocate(size_t bytes) const override {
    std::vector<int> peers;
    for (int other = 0; other < std::ssize(visible_); ++other) {
      if (other != ordinal() && askAboutPair(cudaDevP2PAttrAccessSupported, other, ordinal())) peers.push_back(other);
    }
    return allocateForUser(context_, bytes, peers);
  }

  [[nodiscard]] std::shared_ptr<std::byte> slotMemory(size_t bytes, SlotMemory kind) const override {
    if (kind == SlotMemory::host) return allocatePinned(context_, bytes);
    auto block = allocateForNic(context_, bytes);
    forNics_.push_back(block);
    return block;
  }

  [[nodiscard]] std::shared_ptr<const GpuDirect> gpuDirect() const override { return makeGpuDirect(context_); }

  /// Only NVLink carries atomics between GPUs, so native atomics tell it from PCIe. A GPU that this process cannot see
  /// is assumed to be behind PCIe.
  [[nodiscard]] Fabric fabricTo(const DeviceFacts& peer) const override {
    if (peer.gpu.own == visible_[ordinal()]) return Fabric::sharedGpu;
    return pairAttribute(cudaDevP2PAttrNativeAtomicSupported, peer).value_or(false) ? Fabric::nvlink : Fabric::pcie;
  }

  [[nodiscard]] std::vector<std::unique_ptr<Transport>> transports(const Settings& settings,
                                                                   std::vector<DeviceFacts> peers,
                                                                   HandleKind handles) const override {
    std::vector<std::unique_ptr<Transport>> all;
    if (!settings.p2pDisabled && std::ranges::all_of(peers, &DeviceFacts::sharesMemory)) {
      std::vector<PeerAccess> access(peers.size());
      std::ranges::transform(peers, access.begin(), [&](const DeviceFacts& peer) { return accessTo(peer); });
      all.push_back(makePeerMemoryTransport(context_, std::move(access), handles));
    }
    all.push_back(makePinnedHostTransport(context_));
    return all;
  }

  [[nodiscard]] std::unique_ptr<NvlsMemory> nvlsMemory(const Connections& connections) const override {
    if (!MulticastObject::isSupported(context_)) return nullptr;
    const Machine& machine = connections.machine;
    if (machine.network == Network::none)
      return std::make_unique<GpuNvlsMemory>(context_, machine, connections.rank, connections.handles);
    return std::make_unique<ArenaNvlsMemory>(context_, machine, connections.rank, connections.handles,
                                             connections.transports.front()->arena());
  }

  [[nodiscard]] ExecutorParts makeExecutor(Connections connections, const Settings& settings) const override {
    for (const auto& block : forNics_) connections.bytesForNics += releasableBytes(block.lock());
    return makeCudaExecutor(context_, std::move(connections), std::move(service_), settings);
  }

 private:
  [[nodiscard]] uint64_t busId() const {
    const auto part = [&](CUdevice_attribute which) {
      return uint64_t{static_cast<uint32_t>(context_.attribute(which))};
    };
    return (part(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID) << 20) | (part(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) << 12) |
           (part(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID) << 4);
  }

  [[nodiscard]] PeerAccess accessTo(const DeviceFacts& peer) const {
    if (peer.gpu.own == visible_[ordinal()]) return PeerAccess::sameGpu;
    const std::optional<bool> isAllowed = pairAttribute(cudaDevP2PAttrAccessSupported, peer);
    if (!isAllowed) return PeerAccess::unknown;
    if (!*isAllowed) return PeerAccess::none;
    return fabricTo(peer) == Fabric::nvlink ? PeerAccess::nvlink : PeerAccess::pcie;
  }

  /// Asks CUDA about this GPU and the peer's. Empty if they are the same, or if this process cannot see the peer's.
  [[nodiscard]] std::optional<bool> pairAttribute(cudaDeviceP2PAttr which, const DeviceFacts& peer) const {
    const auto other = static_cast<int>(std::ranges::find(visible_, peer.gpu.own) - visible_.begin());
    if (other == ordinal() || other == std::ssize(visible_)) return std::nullopt;
    return askAboutPair(which, ordinal(), other);
  }

  Context context_;
  int programsOrdinal_;
  std::vector<uint64_t> visible_;  ///< The identity of each GPU that this process sees, by ordinal.
  /// facts() opens the service, to tell the peers its address, and makeExecutor() hands it on.
  mutable std::shared_ptr<PeerService> service_;
  mutable std::vector<std::weak_ptr<std::byte>> forNics_;  ///< The GPU memory that slotMemory() has given.
};

}  // namespace
}  // namespace gpu

std::string whyNoGpu() {
  int count = 0;
  const cudaError_t result = gpu::driver().cudaGetDeviceCount(&count);
  if (result == cudaSuccess) return count == 0 ? "CUDA sees no GPU" : "";
  const char* cause = gpu::driver().cudaGetErrorString(result);
  // The runtime gives the same error for a missing driver as for an old one, but a missing one has no version.
  int version = 0;
  gpu::driver().cudaDriverGetVersion(&version);
  if (version == 0 || result == cudaErrorNoDevice || result == cudaErrorStubLibrary)
    return text("CUDA says: {}", cause);
  // A CPU communicator would crash on the first GPU pointer that the program gave it.
  fail(ncclUnhandledCudaError, "cannot use this machine's GPUs: {} ({}). Set BRAID_DEVICE=cpu to run on CPUs", cause,
       gpu::describeVersions());
}

int currentGpu() {
  if (const gpu::VirtualGpus shown = gpu::virtualGpus(); shown.count > 0) return shown.current;
  int ordinal = 0;
  gpu::check(gpu::driver().cudaGetDevice(&ordinal), "find the current GPU");
  return ordinal;
}

std::unique_ptr<Device> openGpu(int ordinal) {
  const int virtualCount = gpu::virtualGpus().count;
  if (const int count = virtualCount > 0 ? virtualCount : gpu::gpuCount(); ordinal < 0 || ordinal >= count) {
    fail(ncclInvalidArgument, "there is no GPU {}: CUDA sees {}", ordinal, count);
  }
  return std::make_unique<gpu::Gpu>(virtualCount > 0 ? 0 : ordinal, ordinal);
}

}  // namespace braid
