// One rank's communicator: its life cycle, and the way from a call to its executor.
#pragma once

#include <future>

#include "comm/async/async_queue.hpp"
#include "comm/config.hpp"
#include "comm/health/tracer.hpp"
#include "comm/health/watchdog.hpp"
#include "comm/recent_plans.hpp"
#include "comm/scaled_sums.hpp"
#include "plan/planner.hpp"

namespace braid {

/// Far beyond any memory, and small enough for a slot's header to hold.
constexpr uint64_t kMaxBufferBytes = uint64_t{1} << 48;

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  /// Does what must happen on the caller's thread, and waits for nobody. The communicator keeps itself alive until
  /// close().
  static std::shared_ptr<Communicator> create(int rank, int ranks, const Placement& placement, const Config& config);
  static Communicator& from(ncclComm_t handle) {
    auto* communicator = reinterpret_cast<Communicator*>(handle);
    if (communicator == nullptr || communicator->magic_.load(std::memory_order_relaxed) != kMagic) rejectHandle(handle);
    return *communicator;
  }
  ncclComm_t handle() { return reinterpret_cast<ncclComm_t>(this); }

  Communicator(int rank, int ranks, Settings settings, const Config& config, std::unique_ptr<Device> device);

  /// Meets the other ranks, calls `whenMet`, and connects to them. If it fails here, it fails on all.
  void init(const UniqueId& id, const std::function<void()>& whenMet = {});
  /// Throws if it was called before.
  void claimFinalize();
  /// Waits for this rank's enqueued work, and refuses any more.
  void finalize();
  /// Runs `work` on a thread of its own, after any earlier work. Its error fails the communicator.
  void runInBackground(std::function<void()> work);
  /// Ends this rank's calls at once, and leaves it fit for split, shrink and grow. Any thread may call it.
  void revoke();
  /// Waits until the calls that revoke() has ended have stopped touching their buffers.
  void quiesce();
  /// Ends all of this rank's waits at once. Any thread may call it.
  void abort();
  /// Waits for this rank's enqueued work, unless aborted, and frees everything. It never waits for a peer to close.
  void close();
  /// What ncclCommGetAsyncError tells.
  [[nodiscard]] std::optional<Error> error() { return health_.isWell() ? std::nullopt : errorOnceUnwell(); }

  /// Runs a call that isOneTask().
  void run(const Call& call, cudaStream_t stream);
  [[nodiscard]] bool isOneTask(const Call& call) const { return isReady() && planner_->isOneTask(call.signature); }

  /// Keeps close() from freeing anything, and throws if the communicator has failed.
  [[nodiscard]] std::unique_lock<std::mutex> hold();
  /// hold() for the caller's thread, once background work has ended and if the communicator takes calls.
  [[nodiscard]] std::unique_lock<std::mutex> use();
  /// Like hold(), but it throws only once the communicator is aborted or destroyed.
  [[nodiscard]] std::unique_lock<std::mutex> holdEvenIfFailed();

  // These need the communicator held.
  [[nodiscard]] Batch batchOf(std::span<const Call> calls);
  [[nodiscard]] double microseconds(std::span<const Call> calls) const {
    return planner_->microseconds(planner_->schedule(calls));
  }
  /// Under NCCL_DEBUG=SYNC, ranks meet before collectives. If this returns true, finishBarrier() must follow.
  [[nodiscard]] bool startBarrier(cudaStream_t stream);
  void finishBarrier(const Signature& call);
  /// Null unless calls are traced.
  [[nodiscard]] const Tracer* tracer() const { return tracer_.get(); }
  [[nodiscard]] ControlRing& ring() const { return *ring_; }

  /// Every rank's value, by rank, even after revoke(). If it fails here, the communicator fails on all.
  template <class T>
  std::vector<T> allGather(const T& own) {
    if (asyncQueue_ && !health_.isRevoked()) asyncQueue_->yield();
    const auto lock = health_.isRevoked() ? holdEvenIfFailed() : hold();
    requireOpen();
    try {
      return ring_->allGather(own, deadlineUntil(health_.isRevoked() ? health_.ending() : health_.failure()));
    } catch (const std::exception&) {
      health_.fail(currentError());
      throw;
    }
  }

  /// BRAID_INIT_TIMEOUT, cut short by that error.
  [[nodiscard]] Deadline deadlineUntil(const FirstError& error) const {
    return Deadline(Seconds(settings_.diagnostics.initTimeout), &error);
  }
  /// For a wait that needs every rank.
  [[nodiscard]] Deadline deadline() const { return deadlineUntil(health_.failureOrDeparture()); }
  /// Overrides BRAID_TIMEOUT; 0 is off.
  void setTimeout(Seconds limit) { watchdog_.setTimeout(limit); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int deviceOrdinal() const { return device_->ordinal(); }
  [[nodiscard]] bool isReady() const { return ready_.load(std::memory_order_acquire); }
  [[nodiscard]] bool isBusy() const { return backgroundJobs_.load(std::memory_order_acquire) > 0; }
  void requireReady() const;
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// Only once it isReady().
  [[nodiscard]] const Machine& machine() const { return planner_->machine(); }
  [[nodiscard]] Placement placement() const;
  /// Null before the end of init. It takes no lock.
  [[nodiscard]] std::shared_ptr<Registry> registry() const { return isReady() ? registry_.lock() : nullptr; }
  [[nodiscard]] const std::shared_ptr<AsyncQueue>& asyncQueue() const { return asyncQueue_; }
  /// Once, under use().
  void setAsyncQueue(std::shared_ptr<AsyncQueue> asyncQueue) { asyncQueue_ = std::move(asyncQueue); }
  ScaledSums& scaledSums() { return scaledSums_; }
  Health& health() { return health_; }
  Invitations& invitations() { return watchdog_.invitations(); }
  /// The id from ncclCommGetUniqueId that no grow has used yet.
  std::optional<UniqueId>& idForGrowth() { return idForGrowth_; }

 private:
  static constexpr uint64_t kMagic = 0x6d6d6f4364697242;

  [[noreturn]] static void rejectHandle(ncclComm_t handle);
  void connect(const UniqueId& id, const std::function<void()>& whenMet);
  void link(const UniqueId& id, const Deadline& deadline);
  void requireOpen() const;
  void awaitBackground();
  std::optional<Error> errorOnceUnwell();
  void tearDown();
  bool runWatched(const Task& task, cudaStream_t stream);
  void logPlan(const Machine& machine, std::span<const RankFacts> ranks) const;
  void logTask(const Task& task) const;

  std::atomic<uint64_t> magic_{kMagic};
  std::shared_ptr<Communicator> self_;
  const int rank_;
  const int ranks_;
  const pid_t process_ = getpid();  ///< A forked child has a copy of the communicator, but none of its threads.
  const Settings settings_;
  const Config config_;
  const std::unique_ptr<Device> device_;

  Health health_;
  Watchdog watchdog_;
  std::atomic<bool> ready_{false};
  std::atomic<bool> closing_{false};
  bool finalizeClaimed_ = false;
  ScaledSums scaledSums_;
  std::optional<UniqueId> idForGrowth_;
  std::weak_ptr<Registry> registry_;
  std::shared_ptr<AsyncQueue> asyncQueue_;

  std::atomic<int> backgroundJobs_{0};
  std::mutex jobsMutex_;
  std::shared_future<void> lastJob_;
  std::optional<Error> lastJobError_;

  std::mutex inUse_;
  bool finalized_ = false;
  bool meetsBeforeCalls_ = false;
  uint64_t enqueuedCollectives_ = 0;
  std::unique_ptr<Planner> planner_;
  std::shared_ptr<Proxy> proxy_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Tracer> tracer_;
  std::unique_ptr<ControlRing> ring_;
  RecentPlans recentPlans_;
};

}  // namespace braid
