// The interfaces between a communicator and the CPU or GPU that its rank runs on. A Device describes the rank to its
// peers, offers the transports that can reach them, and makes the executor. An Executor runs the rank's planned tasks.
#pragma once

#include "base/settings.hpp"
#include "executor/suspendable_memory.hpp"
#include "memory/multicast.hpp"
#include "memory/registry.hpp"
#include "memory/service_address.hpp"
#include "plan/gpu_sharing.hpp"
#include "plan/one_sided.hpp"
#include "protocol/status.hpp"
#include "transport/link_table.hpp"
#include "transport/proxy.hpp"
#include "transport/transport.hpp"

namespace braid {

class Executor;
class GpuDirect;

/// One communicator's part of a group.
struct Batch {
  Executor* executor = nullptr;
  Schedule schedule;
  std::vector<cudaStream_t> streams;
  bool hasBegun = false;  ///< Set once its collectives have started, or have been enqueued.
  bool gaveUp = false;    ///< Set if a wait ended on an abort or a fault. Only a CPU knows that by its return.
};

/// What this rank has sent to one peer, over all their links.
struct PeerTraffic {
  uint64_t bytes = 0;
  uint64_t creditWaitNanoseconds = 0;
};

/// What both kinds of executor can do. Only the thread that holds the communicator may run tasks.
class Executor {
 public:
  virtual ~Executor() = default;

  /// Runs the task on a CPU, or enqueues it on a GPU. Returns false if it gave up; status() then says why.
  [[nodiscard]] virtual bool run(const Task& task, cudaStream_t stream) = 0;
  /// Runs or enqueues the batches of one group together. Their executors must all be on this executor's device.
  virtual void runGroup(std::span<Batch> batches) = 0;

  /// The status page, through which the host stops waits and the executor reports its calls and faults.
  virtual Status& status() = 0;
  virtual PeerStatus peerStatus() = 0;
  /// Makes sleeping waits look at status() again. Any thread may call it; it never blocks.
  virtual void wake() = 0;
  /// For a rank that has failed: once it returns, no put that the rank itself receives writes to a window. Any
  /// thread may call it.
  virtual void refusePuts() = 0;
  /// Indexed by rank. Any thread may call it, while calls run.
  [[nodiscard]] virtual std::vector<PeerTraffic> traffic() const = 0;
  /// False if the rank is surely in no wait, although the status page may still hold one that has ended. Any thread
  /// may call it.
  [[nodiscard]] virtual bool mayBeWaiting() const = 0;
};

/// What only a GPU's executor can do, because its calls run later, on CUDA streams.
class StreamControl {
 public:
  virtual ~StreamControl() = default;

  [[nodiscard]] virtual bool isCapturing(cudaStream_t stream) const = 0;
  /// Whether only the calling thread may put work on the stream, as under a capture or on cudaStreamPerThread.
  [[nodiscard]] virtual bool isBoundToThread(cudaStream_t stream) const = 0;
  /// Makes each stream wait for all that the others hold so far. Throws unless they are in the same capture, or in
  /// none.
  virtual void join(std::span<const cudaStream_t> streams) = 0;
  /// Calls `callback`, which must make no CUDA call, when the stream gets to this point.
  virtual void whenReached(cudaStream_t stream, const std::function<void()>& callback) = 0;
  /// Waits for all that this executor has enqueued.
  virtual void drain() = 0;
  /// Releases a stream that has waited too long at the stream-wait barrier of time-sliced ranks. The watchdog calls it
  /// a few times a second. It never blocks.
  virtual void limitStreamWaits() = 0;
  /// Null unless work that the host does for a stream has failed. Any thread may call it.
  [[nodiscard]] virtual const Error* failure() const = 0;
};

/// The point-to-point engine, which only a CPU's executor has. It runs sends and receives that start and end one by one
/// while others are in flight, as tagged messages do. Its user must hold the communicator.
class P2pEngine {
 public:
  virtual ~P2pEngine() = default;

  /// A peer may have one task in flight in each direction. The task must stay where it is until it has ended.
  virtual void start(const Task& task) = 0;
  /// Moves all the data that can move, or else idles for a moment; Executor::wake() cuts that short. Returns false on
  /// an abort or a fault.
  [[nodiscard]] virtual bool advance() = 0;
  [[nodiscard]] virtual bool isInFlight(const Task& task) const = 0;

  /// Whether the start of a send from that peer has arrived.
  [[nodiscard]] virtual bool hasSendFrom(int peer) = 0;
  /// Whether data has arrived for a collective that this rank has not begun.
  [[nodiscard]] virtual bool isAwaited() = 0;
};

/// Runs puts, signals and waits for signals. Its user must hold the communicator.
class OneSidedEngine {
 public:
  virtual ~OneSidedEngine() = default;

  /// Runs the calls of a OneSidedRun on a CPU, or enqueues them on a GPU. Returns false if it gave up;
  /// Executor::status() then says why.
  [[nodiscard]] virtual bool run(std::span<const OneSidedCall> calls) = 0;
};

/// An executor, with the abilities that only its kind has. The plain pointers are valid as long as the executor.
struct ExecutorParts {
  std::unique_ptr<Executor> executor;
  std::unique_ptr<SuspendableMemory> memory;  ///< Null on a CPU, which has only its arena.

  StreamControl* streams = nullptr;    ///< Null on a CPU, where every call has ended by its return.
  P2pEngine* p2pEngine = nullptr;      ///< Null on a GPU, whose calls are asynchronous already.
  std::weak_ptr<Registry> registry;    ///< Empty where a GPU lacks virtual memory management.
  OneSidedEngine* oneSided = nullptr;  ///< Null where there is no registry.
  WindowTeam team;
  /// A GPU's registry again, unless its team is just this rank among others. Holding it keeps all that the rank's
  /// kernels may touch, beyond the executor's end.
  std::weak_ptr<KernelRegistry> kernelRegistry;
};

/// What ranks tell each other about their devices.
struct DeviceFacts {
  bool isGpu = false;
  bool sharesMemory = false;  ///< Whether other processes can map its memory.

  bool gpuDirect = false;  ///< Whether a NIC can reach its memory (GPUDirect RDMA).
  int32_t multiprocessors = 0;
  int32_t sm = 0;      ///< The compute capability, as in 90.
  uint64_t busId = 0;  ///< The PCI address's hex digits, as one number.
  GpuUse gpu;
  ServiceAddress service;  ///< Where peers ask the rank to map registered buffers.
};

/// A rank's finished connections, which its executor takes over.
struct Connections {
  Machine machine;
  Wiring wiring;
  int rank = 0;
  uint64_t job = 0;         ///< The same on all ranks of a communicator.
  bool crowded = false;     ///< Whether the ranks outnumber the cores that they may use.
  bool joinsHosts = false;  ///< Whether a host of the machine is several physical ones, which NVLink joins.
  HandleKind handles = HandleKind::descriptor;  ///< What passes memory between the ranks of this rank's host.
  bool hasNetworkInHosts = false;               ///< Whether any two ranks of a host share no memory.
  std::vector<std::unique_ptr<Transport>> transports;
  std::vector<ArenaPair> arenas;
  std::vector<DeviceFacts> devices;  ///< By rank.
  std::shared_ptr<Proxy> proxy;      ///< Null if no peer is reached over a network.
  uint64_t bytesForNics = 0;         ///< The proxy's slots in GPU memory.
  std::unique_ptr<NvlsMemory> nvls;  ///< Null unless the machine hasNvls().
};

class Device {
 public:
  static constexpr int kCpu = -1;

  virtual ~Device() = default;

  /// The CUDA device number, or kCpu.
  [[nodiscard]] virtual int ordinal() const = 0;
  /// The number by which the program knows the device. It differs from ordinal() under `braid run --gpus`.
  [[nodiscard]] virtual int programsOrdinal() const { return ordinal(); }
  [[nodiscard]] virtual DeviceFacts facts() const = 0;
  /// Memory for a user's buffers. The memory may outlive this object.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate(size_t bytes) const = 0;
  /// Zeroed, page-aligned memory for the slots of network links, which may also outlive this object. Null if the device
  /// has no memory of that kind.
  [[nodiscard]] virtual std::shared_ptr<std::byte> slotMemory(size_t bytes, SlotMemory kind) const = 0;
  /// Null unless NICs may reach the device's memory.
  [[nodiscard]] virtual std::shared_ptr<const GpuDirect> gpuDirect() const = 0;
  /// Tells the process's later communicators which GPUs this one uses. `peers` is indexed by rank.
  virtual void noteJob(std::span<const GpuUse> peers) const = 0;
  [[nodiscard]] virtual Fabric fabricTo(const DeviceFacts& peer) const = 0;
  /// The transports to try within a host, best first; the last uses host memory. `peers` is indexed by rank.
  [[nodiscard]] virtual std::vector<std::unique_ptr<Transport>> transports(const Settings& settings,
                                                                           std::vector<DeviceFacts> peers,
                                                                           HandleKind handles) const = 0;
  /// Null if the device has no multicast.
  [[nodiscard]] virtual std::unique_ptr<NvlsMemory> nvlsMemory(const Connections& connections) const = 0;
  [[nodiscard]] virtual ExecutorParts makeExecutor(Connections connections, const Settings& settings) const = 0;
};

std::unique_ptr<Device> openCpu();

/// Why this process has no GPU; empty if it has one. Throws if there is a GPU that Braid cannot use.
std::string whyNoGpu();
/// The calling thread's current device. This number and openGpu()'s are the program's: see Device::programsOrdinal().
int currentGpu();
std::unique_ptr<Device> openGpu(int ordinal);

}  // namespace braid
