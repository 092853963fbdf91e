// All that a GPU rank's kernels touch. It lives until the communicator and every graph that captured it are gone and
// the last kernel has ended, and is then freed on a thread of its own, since a CUDA call can block for any time.
#pragma once

#include <future>

#include "executor/cuda/host/stream_order.hpp"
#include "executor/cuda/host/traffic_reader.hpp"
#include "executor/cuda/timeslice/stream_barrier.hpp"
#include "memory/gpu_registry.hpp"

namespace braid::gpu {

class Resources {
 public:
  static std::shared_ptr<Resources> make(const Context& context, Connections connections,
                                         std::shared_ptr<PeerService> service, const Settings& settings);
  /// Drops the caller's share. If it was the last, waits a moment for the memory to come back.
  static void release(std::shared_ptr<Resources> resources);
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources();

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const Connections& connections() const { return connections_; }
  [[nodiscard]] const RankState& state() const { return memory_->state; }
  [[nodiscard]] DeviceTables* tables() const { return memory_->tables; }
  /// How far a channel's ports are in use.
  [[nodiscard]] int ports() const { return ports_; }
  [[nodiscard]] const Sharing& sharing() const { return sharing_; }
  /// Null unless this rank takes turns on its GPU with others.
  [[nodiscard]] StreamBarrier* streamBarrier() const { return streamBarrier_.get(); }
  [[nodiscard]] const std::shared_ptr<GpuRegistry>& registry() const { return registry_; }
  /// Null, on all ranks or none, if no call is to go without copies.
  [[nodiscard]] const GpuRegistry* registryForCalls() const {
    return connections_.machine.ranks > 1 && !sharing_.anyTakeTurns ? registry_.get() : nullptr;
  }
  TrafficReader& traffic() { return traffic_; }
  StreamOrder& order() { return order_; }
  /// The first of the links with a peer in one direction, in GPU memory.
  [[nodiscard]] Link* pairLinks(int peer, Direction direction) const {
    return state().device->pairLinks.data() + pairIndex(peer, direction);
  }
  /// Where a group's fused calls are gathered. It is allocated when first needed, and never moves.
  std::byte* staging();
  /// Keeps the proxy awake until so many more blocks have ended. It makes no CUDA call.
  void tellProxy(uint32_t blocks);

 private:
  /// Owns a share of the runtime's pool.
  class Lease {
   public:
    explicit Lease(Runtime& runtime) : runtime_(runtime), memory_(runtime.takeMemory()) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { runtime_.giveBack(memory_); }
    const RankMemory* operator->() const { return &memory_; }

   private:
    Runtime& runtime_;
    RankMemory memory_;
  };

  Resources(const Context& context, Connections connections, const Settings& settings);
  static void freeInBackground(Resources* resources);
  void meetNeighbours(std::shared_ptr<PeerService> service, const Settings& settings);
  void startProxy();
  void upload(uint64_t firstSequence);
  void copyLinks(int channel, LinkTable& links, DeviceState& image);
  [[nodiscard]] size_t pairIndex(int peer, Direction direction) const {
    return (2 * size_t(peer) + indexOf(direction)) * connections_.machine.routes[indexOf(Route::pair)].channels;
  }

  Context context_;
  Runtime& runtime_;
  Connections connections_;
  Lease memory_;
  StreamOrder order_;
  TrafficReader traffic_;
  int ports_ = 0;
  std::shared_ptr<std::byte> scratch_;
  size_t stagingBytes_;
  std::shared_ptr<std::byte> staging_;
  std::atomic<uint32_t> expectedBlocks_{0};
  Sharing sharing_;
  std::unique_ptr<StreamBarrier> streamBarrier_;
  std::shared_ptr<GpuRegistry> registry_;
  std::shared_ptr<PeerService> service_;
  std::promise<void> freed_;
};

}  // namespace braid::gpu
