// One rank's communicator, the object behind an ncclComm_t. It owns the rank's parts, builds them in init() and frees
// them in close():
//
//   LifeCycle        how far init, finalize and close have come
//   Health           the first error, which ends every wait
//   BackgroundJobs   the unfinished work of a non-blocking communicator
//   ControlRing      the control connections to the other ranks; its thread runs the Watchdog
//   Dispatcher       the planner and the executor, which every call goes through
//   AsyncQueue       a CPU communicator's asynchronous calls
//   Suspender        frees the memory for a while, and brings it back
//   Windows          the windows that the ranks have registered together
//   ParentState      what split, shrink and grow need
//
// Threads: one thread at a time may make calls, while any thread may abort, revoke or ask for the state. To "hold" the
// communicator is to own its mutex, which keeps close() from freeing the parts. An abort never needs that mutex to take
// effect: it sets an error in Health, the holder's wait ends on that error, and only then does the teardown get in.
#pragma once

#include "base/fork.hpp"
#include "comm/background_jobs.hpp"
#include "comm/dispatcher.hpp"
#include "comm/health/watchdog.hpp"
#include "comm/init/parent_state.hpp"
#include "comm/life_cycle.hpp"
#include "comm/scaled_sums.hpp"
#include "comm/suspender.hpp"
#include "comm/windows.hpp"

namespace braid {

class AsyncQueue;
class NetPlugin;
struct PluginSearch;

/// What a program asks of a new communicator through ncclConfig_t. The environment overrides it, as in NCCL.
struct Config {
  bool blocking = true;
  int minChannels = 0;  ///< 0 leaves the choice to Braid, as for maxChannels.
  int maxChannels = 0;
  std::string netName;
  std::optional<int> trafficClass;
  std::string parentsKey;  ///< The encryption key that a child has if none is in force.
};

/// Which device a new rank runs on.
struct Placement {
  DeviceChoice choice = DeviceChoice::automatic;  ///< Automatic defers to BRAID_DEVICE.
  std::optional<int> gpu;                         ///< Empty means the calling thread's current one.
};

/// Opens the device that `placement` asks for. Without a usable GPU, the automatic choice is the CPU.
std::unique_ptr<Device> openDevice(const Placement& placement, const Settings& settings);

/// The deadline of a wait in init, split, shrink or grow: BRAID_INIT_TIMEOUT, or as soon as `cancel` holds an error.
inline Deadline initDeadline(const Settings& settings, const FirstError& cancel) {
  return Deadline(Seconds(settings.diagnostics.initTimeout), &cancel);
}

/// The largest buffer that a call accepts: far beyond any memory, and small enough for a slot's header to hold.
constexpr uint64_t kMaxBufferBytes = uint64_t{1} << 48;

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  using Lock = std::unique_lock<std::mutex>;
  /// The second half of an operation. It may wait, and so a non-blocking communicator runs it in the background.
  using Remainder = std::function<void()>;

  /// Does the part of an init that must happen on the caller's thread, such as finding the current GPU, and waits for
  /// no other rank. The communicator keeps itself alive until close().
  static std::shared_ptr<Communicator> create(int rank, int ranks, const Placement& placement, Config config);
  static Communicator& from(ncclComm_t handle) {
    auto* communicator = reinterpret_cast<Communicator*>(handle);
    if (communicator == nullptr || !communicator->lifeCycle_.isLive()) rejectHandle(handle);
    return *communicator;
  }
  /// As from(), for work that involves the peers. A forked child shares its parent's slots, so its data would enter the
  /// peers' next call.
  static Communicator& forUse(ncclComm_t handle) {
    Communicator& communicator = from(handle);
    if (!communicator.isInherited()) return communicator;
    fail(ncclInvalidUsage, "the communicator belongs to process {}, and a forked child cannot use it",
         communicator.process_);
  }
  /// Whether this process is a forked child of the one that made the communicator.
  [[nodiscard]] bool isInherited() const { return forkDepth_ != forkDepth.load(std::memory_order_relaxed); }
  ncclComm_t handle() { return reinterpret_cast<ncclComm_t>(this); }

  /// Joins the control ring through the bootstrap root in `ids`, calls `whenJoined`, and sets up the transports and the
  /// executor. If init fails on one rank, it fails on all.
  void init(const JobIds& ids, const std::function<void()>& whenJoined = {});
  /// Throws if it was called before. The remainder refuses further calls, and waits for this rank's enqueued ones and
  /// for the delivery of what they have sent.
  [[nodiscard]] Remainder finalize();
  /// Takes finalize() back, if its remainder will never run.
  void cancelFinalize() { lifeCycle_.cancelFinalize(); }
  /// Ends this rank's calls at once, and leaves it fit for split, shrink and grow. The remainder waits until those
  /// calls have stopped touching their buffers. Any thread may call it.
  [[nodiscard]] Remainder revoke();
  /// These two wait for the other ranks, but not for background jobs, since they may be such jobs.
  void suspend();
  void resume();
  [[nodiscard]] MemoryUse memoryUse();
  /// Ends all of this rank's waits at once. Any thread may call it.
  void abort();
  /// Waits for this rank's enqueued work and its delivery, unless aborted, and frees everything. It never waits for a
  /// peer to close, or to receive. Returns an error if something that was sent could not be delivered.
  std::optional<Error> close();
  /// The error that ncclCommGetAsyncError reports. Any thread may call it.
  [[nodiscard]] std::optional<Error> error() {
    return health_.isHealthyUnderLock() ? std::nullopt : errorWhenUnhealthy();
  }

  /// Runs a call that is outside any group. Returns false, having done nothing, if the call needs the machinery of a
  /// group after all: it runs as several tasks, or init has yet to finish.
  [[nodiscard]] bool runAlone(const Call& call, cudaStream_t stream);
  /// Runs the calls of a OneSidedRun. The caller must hold the communicator.
  void runOneSided(std::span<const OneSidedCall> calls);

  /// Holds the communicator for a new call. It first waits for background jobs and asynchronous calls, and throws
  /// unless the communicator is healthy and accepts calls.
  [[nodiscard]] Lock use();
  /// Holds the communicator for work that was accepted earlier. Throws if the communicator has failed.
  [[nodiscard]] Lock hold();
  /// Like hold(), but throws only once the communicator is aborted or destroyed.
  [[nodiscard]] Lock holdEvenIfFailed();

  CallTimeout& timeout() { return watchdog_.timeout(); }
  /// For reports. Any thread may call it.
  void setName(std::string_view name) { watchdog_.setName(name); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int deviceOrdinal() const { return device_->ordinal(); }
  [[nodiscard]] int programsDeviceOrdinal() const { return device_->programsOrdinal(); }
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }

  [[nodiscard]] const LifeCycle& lifeCycle() const { return lifeCycle_; }
  Health& health() { return health_; }
  BackgroundJobs& backgroundJobs() { return backgroundJobs_; }
  /// Exists once LifeCycle::isInitialized().
  Dispatcher& dispatcher() { return *dispatcher_; }
  /// Null before the first asynchronous call.
  [[nodiscard]] AsyncQueue* asyncQueue() const {
    return hasAsyncQueue_.load(std::memory_order_acquire) ? asyncQueue_.get() : nullptr;
  }
  /// The queue, which `make` builds on first use. That throws as use() does, so none is made after an abort, a revoke
  /// or a finalize.
  const std::shared_ptr<AsyncQueue>& asyncQueue(std::shared_ptr<AsyncQueue> (*make)(Communicator&));
  ScaledSums& scaledSums() { return scaledSums_; }
  Windows& windows() { return windows_; }
  /// The device's memory that a barrier reduces. It is allocated on first use.
  std::byte* barrierByte();
  ParentState& asParent() { return asParent_; }

 private:
  Communicator(int rank, int ranks, Settings settings, const Config& config, std::unique_ptr<Device> device);

  [[noreturn]] static void rejectHandle(ncclComm_t handle);
  void connect(const UniqueId& id, const Deadline& deadline);
  std::optional<Error> errorWhenUnhealthy();
  PluginSearch startPlugin(const UniqueId& id);
  void keepBarrierByte();
  /// Null before the first barrier.
  std::shared_ptr<std::byte> barrierBlock();
  void closeAsyncQueue();
  std::optional<Error> deliver();
  std::optional<Error> tearDown();

  LifeCycle lifeCycle_;  ///< First, so that checking a foreign handle reads little of what it points to.
  const int rank_;
  const int ranks_;
  const unsigned forkDepth_ = forkDepth.load(std::memory_order_relaxed);
  const pid_t process_ = getpid();  ///< A forked child has a copy of the communicator, but none of its threads.
  Settings settings_;               ///< Init changes only parts that no other thread reads.
  const Config config_;
  std::shared_ptr<const void> keyForInit_;  ///< See holdEncryptionKey().
  const std::unique_ptr<Device> device_;

  /// The user's handle owns the communicator through this pointer. Of several threads that close at once, the one that
  /// takes it does the teardown.
  std::shared_ptr<Communicator> self_;
  std::mutex selfMutex_;

  Health health_{rank_};
  ParentState asParent_{rank_, ranks_};
  Watchdog watchdog_{health_, asParent_.notices, rank_, ranks_, settings_.diagnostics};
  BackgroundJobs backgroundJobs_{health_};
  ScaledSums scaledSums_;
  Windows windows_;
  std::shared_ptr<std::byte> barrierByte_;
  std::mutex barrierMutex_;

  /// It is set once, and may be read by a thread that has seen `hasAsyncQueue_`.
  std::shared_ptr<AsyncQueue> asyncQueue_;
  std::atomic<bool> hasAsyncQueue_{false};  ///< Stored with release, and loaded with acquire.
  /// Orders the making of the queue with closeAsyncQueue(), which cannot wait to hold the communicator.
  std::mutex asyncQueueMutex_;
  bool refusesAsyncQueue_ = false;

  std::mutex inUse_;  ///< Guards the parts below against tearDown().
  /// Held even if no link uses it, since a plugin may undo much of its start when its last communicator ends.
  std::shared_ptr<NetPlugin> plugin_;
  std::shared_ptr<Proxy> proxy_;
  std::unique_ptr<Dispatcher> dispatcher_;
  std::unique_ptr<ControlRing> ring_;
  std::unique_ptr<Suspender> suspender_;
};

}  // namespace braid
