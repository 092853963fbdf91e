// What all communicators of one CUDA context share: loaded kernels, and small memory that is reused and never freed,
// because freeing it waits for every running kernel, which may itself be waiting to be aborted.
#pragma once

#include <mutex>
#include <vector>

#include "executor/cuda/kernels.hpp"
#include "transport/cuda/driver.hpp"

namespace braid::gpu {

struct Grid {
  int blocks = 1;
  int members = 1;
  int threads = kBlockThreads;
};

class Runtime {
 public:
  /// Loads every kernel now: a first launch could block behind a kernel that spins. Needs a SetupScope.
  static Runtime& of(const Context& context);
  explicit Runtime(const Context& context);

  /// `task` stands for all that may share its launch.
  [[nodiscard]] CUfunction collectiveKernel(const Task& task) const { return typed(task).collective[indexOf(task.protocol)]; }
  [[nodiscard]] CUfunction shortKernel(const Task& task) const { return typed(task).shortCall[indexOf(task.protocol)]; }
  [[nodiscard]] CUfunction transferKernel() const { return transfer_; }
  [[nodiscard]] CUfunction stashKernel() const { return stash_; }

  /// `arguments` points to the kernel's one parameter.
  void launch(CUfunction kernel, const Grid& grid, const void* arguments, cudaStream_t stream) const;

  /// Both parts hold whatever their last user left. Needs a SetupScope.
  RankState takeState();
  /// No kernel may use it any more.
  void giveBack(const RankState& state);

 private:
  struct Typed {
    PerProtocol<CUfunction> collective;
    std::array<CUfunction, 2> shortCall;
  };

  [[nodiscard]] const Typed& typed(const Task& task) const {
    return typed_[reduces(task.shape.collective) ? task.signature.type : int{ncclUint8}];
  }

  std::array<Typed, ncclNumTypes> typed_{};
  CUfunction transfer_;
  CUfunction stash_;
  bool overlapsLaunches_;

  std::mutex mutex_;
  std::vector<RankState> spare_;
};

}  // namespace braid::gpu
