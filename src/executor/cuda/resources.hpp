// All that a GPU rank's kernels touch. It lives until the communicator and every graph that captured it are gone and
// the last kernel has ended, and is then freed on a thread of its own, since a CUDA call can block for any time.
#pragma once

#include <future>

#include "executor/cuda/runtime.hpp"
#include "executor/cuda/stream_order.hpp"
#include "executor/executor.hpp"

namespace braid::gpu {

class Resources {
 public:
  static std::shared_ptr<Resources> make(const Context& context, Connections connections, const Settings& settings);
  /// Drops the caller's share. If it was the last, waits a moment for the memory to come back.
  static void release(std::shared_ptr<Resources> resources);
  /// Gives the graph a share.
  static void lendTo(CUgraph graph, const std::shared_ptr<Resources>& resources);

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const Connections& connections() const { return connections_; }
  [[nodiscard]] const RankState& state() const { return *state_; }
  StreamOrder& order() { return order_; }
  /// The first of the links with a peer in one direction, in GPU memory.
  [[nodiscard]] Link* pairLinks(int peer, Direction direction) const {
    return state_->device->pairLinks.data() + pairIndex(peer, direction);
  }

 private:
  /// Owns a state from the runtime's pool.
  class Lease {
   public:
    explicit Lease(Runtime& runtime) : runtime_(runtime), state_(runtime.takeState()) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { runtime_.giveBack(state_); }
    const RankState& operator*() const { return state_; }
    const RankState* operator->() const { return &state_; }

   private:
    Runtime& runtime_;
    RankState state_;
  };

  Resources(const Context& context, Connections connections, const Settings& settings);
  static void freeInBackground(Resources* resources);
  void upload(uint64_t firstSequence) const;
  [[nodiscard]] size_t pairIndex(int peer, Direction direction) const {
    return (2 * size_t(peer) + indexOf(direction)) * connections_.machine.routes[indexOf(Route::pair)].channels;
  }

  Context context_;
  Runtime& runtime_;
  Connections connections_;
  Lease state_;
  StreamOrder order_;
  std::promise<void> freed_;
};

}  // namespace braid::gpu
