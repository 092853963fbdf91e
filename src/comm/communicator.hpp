// One rank's communicator: its life cycle, and the way from a call to its executor.
#pragma once

#include <future>

#include "comm/config.hpp"
#include "comm/health.hpp"
#include "comm/scaled_sums.hpp"
#include "plan/planner.hpp"

namespace braid {

/// Far beyond any memory, and small enough for a slot's header to hold.
constexpr uint64_t kMaxBufferBytes = uint64_t{1} << 48;

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  /// Does what must happen on the caller's thread, and waits for nobody. The communicator keeps itself alive until
  /// close().
  static std::shared_ptr<Communicator> create(const UniqueId& id, int rank, int ranks, const Placement& placement,
                                              const Config& config);
  static Communicator& from(ncclComm_t handle) {
    auto* communicator = reinterpret_cast<Communicator*>(handle);
    if (communicator == nullptr || communicator->magic_.load(std::memory_order_relaxed) != kMagic) rejectHandle(handle);
    return *communicator;
  }
  ncclComm_t handle() { return reinterpret_cast<ncclComm_t>(this); }

  Communicator(const UniqueId& id, int rank, int ranks, Settings settings, const Config& config,
               std::unique_ptr<Device> device);

  /// Meets the other ranks and connects to them. If it fails here, it fails on all.
  void init();
  /// In place of init(): tells the other ranks why this one will not come.
  void withdraw(const Error& cause) const;
  /// Throws if it was called before.
  void claimFinalize();
  /// Waits for this rank's enqueued work, and refuses any more.
  void finalize();
  /// Runs `work` on a thread of its own, after any earlier work. Its error fails the communicator.
  void runInBackground(std::function<void()> work);
  /// Ends this rank's waits at once. Any thread may call it.
  void abort();
  /// Waits for this rank's enqueued work, unless aborted, and frees everything. It never waits for a peer to close.
  void close();

  /// Runs a call that isOneTask().
  void run(const Call& call, cudaStream_t stream);
  [[nodiscard]] bool isOneTask(const Call& call) const { return isReady() && planner_->isOneTask(call.signature); }

  /// Keeps close() from freeing anything, and throws if the communicator has failed.
  [[nodiscard]] std::unique_lock<std::mutex> hold();
  /// hold() for the caller's thread, once background work has ended and if the communicator takes calls.
  [[nodiscard]] std::unique_lock<std::mutex> use();
  /// Both need use().
  [[nodiscard]] Batch batchOf(std::span<const Call> calls) const;
  [[nodiscard]] double microseconds(const Schedule& schedule) const { return planner_->microseconds(schedule); }

  /// Every rank's value, by rank. If it fails here, the communicator fails on all.
  template <class T>
  std::vector<T> allGather(const T& own) {
    const auto lock = hold();
    requireOpen();
    try {
      return ring_->allGather(own, Patience(Seconds(settings_.diagnostics.initTimeout), &health_.failure()));
    } catch (const std::exception&) {
      health_.fail(currentError());
      throw;
    }
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int deviceOrdinal() const { return device_->ordinal(); }
  [[nodiscard]] uint64_t job() const { return id_.label(); }
  [[nodiscard]] bool isReady() const { return ready_.load(std::memory_order_acquire); }
  [[nodiscard]] bool isBusy() const { return backgroundJobs_.load(std::memory_order_acquire) > 0; }
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] Placement placement() const;
  ScaledSums& scaledSums() { return scaledSums_; }
  Health& health() { return health_; }

 private:
  static constexpr uint64_t kMagic = 0x6d6d6f4364697242;

  [[noreturn]] static void rejectHandle(ncclComm_t handle);
  void connect();
  void requireOpen() const;
  void logPlan(const Machine& machine, std::span<const RankFacts> ranks) const;
  void logTask(const Task& task) const;

  std::atomic<uint64_t> magic_{kMagic};
  std::shared_ptr<Communicator> self_;
  const UniqueId id_;
  const int rank_;
  const int ranks_;
  const Settings settings_;
  const Config config_;
  const std::unique_ptr<Device> device_;

  Health health_;
  std::atomic<bool> ready_{false};
  std::atomic<int> backgroundJobs_{0};
  std::shared_future<void> lastJob_;
  bool finalizeClaimed_ = false;
  ScaledSums scaledSums_;

  std::mutex inUse_;
  bool finalized_ = false;
  std::unique_ptr<Planner> planner_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<ControlRing> ring_;
};

}  // namespace braid
