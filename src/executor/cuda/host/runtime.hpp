// What all communicators of one CUDA context share: the loaded kernels, the budget of blocks, and a pool of the small
// allocations that each rank needs. The pool's memory is reused and never freed, because cudaFree waits for every
// running kernel, and one of those may itself be waiting to be aborted.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "driver/driver.hpp"
#include "executor/cuda/host/block_budget.hpp"
#include "executor/cuda/host/enqueue_lock.hpp"
#include "executor/cuda/kernel_table.hpp"

namespace braid::gpu {

struct Grid {
  int blocks = 1;
  int members = 1;
  unsigned threads = kBlockThreads;
  unsigned sharedBytes = 0;
  bool usesPdl = true;  ///< Whether to use programmatic dependent launch; see pdlWaitForPrevious().
  /// Whether the kernel writes across a wire. From Hopper on it then runs in the remote memory-sync domain, so that the
  /// fences of the user's kernels beside it do not wait for those writes.
  bool writesRemotely = false;
};

/// A rank's share of the pool.
struct RankMemory {
  RankState state;
  DeviceTables* tables = nullptr;
  std::shared_ptr<std::byte> statusMemory;  ///< Owns `state.status`.
};

/// How many streams of this process a GPU serves side by side.
int hardwareQueues();

class Runtime {
 public:
  /// Loads every kernel now, since CUDA's lazy loading at a first launch could block behind a kernel that spins. Needs
  /// a SetupScope.
  static Runtime& of(const Context& context);
  explicit Runtime(const Context& context);
  /// These alone wait for the init of a communicator that has multicast. Needs a SetupScope.
  void loadNvlsKernels();

  /// `arguments` points to the kernel's one parameter. `started`, unless null, is recorded once all blocks have
  /// started.
  void launch(KernelId kernel, const Grid& grid, const void* arguments, cudaStream_t stream,
              cudaEvent_t started = nullptr) const;

  BlockBudget& budget() { return budget_; }
  /// Hold it while putting work on a stream, if that work may wait for a peer.
  EnqueueLock& enqueueLock() { return enqueueLock_; }

  /// The memory holds whatever its last user left. Needs a SetupScope.
  RankMemory takeMemory();
  /// No kernel may still be using the memory.
  void giveBack(const RankMemory& memory);

 private:
  std::array<CUfunction, indexOf(KernelId::count)> kernels_;
  bool hasSyncDomains_ = false;  ///< Memory-sync domains came with Hopper.
  bool supportsPdl_ = false;
  Context context_;
  BlockBudget budget_;
  EnqueueLock enqueueLock_;

  std::mutex mutex_;
  std::vector<RankMemory> spare_;
};

}  // namespace braid::gpu
