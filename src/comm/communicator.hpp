// One rank's communicator: its life cycle, and the way from a call to its executor.
#pragma once

#include "comm/health.hpp"
#include "plan/planner.hpp"

namespace braid {

/// Which device a new communicator is to use.
struct Placement {
  DeviceChoice choice = DeviceChoice::automatic;  ///< Automatic defers to BRAID_DEVICE.
  std::optional<int> gpu;                         ///< Empty means the calling thread's current one.
};

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  /// Does what must happen on the caller's thread, and waits for nobody. The communicator keeps itself alive until
  /// close(). On failure it calls the meeting off for the other ranks.
  static std::shared_ptr<Communicator> create(const UniqueId& id, int rank, int ranks, const Placement& placement);
  static Communicator& from(ncclComm_t handle) {
    auto* communicator = reinterpret_cast<Communicator*>(handle);
    if (communicator == nullptr || communicator->magic_.load(std::memory_order_relaxed) != kMagic) rejectHandle(handle);
    return *communicator;
  }
  ncclComm_t handle() { return reinterpret_cast<ncclComm_t>(this); }

  Communicator(const UniqueId& id, int rank, int ranks, Settings settings, std::unique_ptr<Device> device);

  /// Meets the other ranks and connects to them. If it fails here, it fails on all.
  void init();
  /// In place of init(): tells the other ranks why this one will not come.
  void withdraw(const Error& cause) const;
  /// Ends this rank's waits at once. Any thread may call it.
  void abort();
  /// Waits for this rank's enqueued work, unless aborted, and frees everything. It never waits for a peer to close.
  void close();

  /// Runs a call that isOneTask().
  void run(const Call& call, cudaStream_t stream);
  [[nodiscard]] bool isOneTask(const Call& call) const { return isReady() && planner_->isOneTask(call.signature); }

  /// Keeps close() from freeing the executor, and throws if the communicator has failed.
  [[nodiscard]] std::unique_lock<std::mutex> use();
  /// Needs use().
  [[nodiscard]] Batch batchOf(std::span<const Call> calls) const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int deviceOrdinal() const { return device_->ordinal(); }
  [[nodiscard]] uint64_t job() const { return id_.label(); }
  [[nodiscard]] bool isReady() const { return ready_.load(std::memory_order_acquire); }
  Health& health() { return health_; }

 private:
  static constexpr uint64_t kMagic = 0x6d6d6f4364697242;

  [[noreturn]] static void rejectHandle(ncclComm_t handle);
  void connect();
  void logPlan(const Machine& machine, std::span<const RankFacts> ranks) const;
  void logTask(const Task& task) const;

  std::atomic<uint64_t> magic_{kMagic};
  std::shared_ptr<Communicator> self_;
  const UniqueId id_;
  const int rank_;
  const int ranks_;
  const Settings settings_;
  const std::unique_ptr<Device> device_;

  Health health_;
  std::atomic<bool> ready_{false};
  std::mutex inUse_;
  std::unique_ptr<Planner> planner_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<ControlRing> ring_;
};

}  // namespace braid
