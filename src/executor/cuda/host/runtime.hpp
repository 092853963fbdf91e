// What all communicators of one CUDA context share: loaded kernels, and small memory that is reused and never freed,
// because freeing it waits for every running kernel, which may itself be waiting to be aborted.
#pragma once

#include <mutex>
#include <vector>

#include "driver/driver.hpp"
#include "executor/cuda/kernel_arguments.hpp"

namespace braid::gpu {

struct Grid {
  int blocks = 1;
  int members = 1;
  unsigned threads = kBlockThreads;
  unsigned sharedBytes = 0;
  bool usesPdl = true;  ///< Whether it may start while the kernel before it drains.
};

/// A rank's share of the pool.
struct RankMemory {
  RankState state;
  DeviceTables* tables = nullptr;
};

/// How many streams of this process a GPU serves side by side.
int hardwareQueues();

class Runtime {
 public:
  /// Loads every kernel now: a first launch could block behind a kernel that spins. Needs a SetupScope.
  static Runtime& of(const Context& context);
  explicit Runtime(const Context& context);

  [[nodiscard]] CUfunction collectiveKernel(Protocol protocol) const { return collective_[indexOf(protocol)]; }
  [[nodiscard]] CUfunction directKernel(Protocol protocol) const { return direct_[indexOf(protocol)]; }
  [[nodiscard]] CUfunction directGroupKernel(Protocol protocol) const { return directGroup_[indexOf(protocol)]; }
  [[nodiscard]] CUfunction tinyKernel() const { return tiny_; }
  [[nodiscard]] CUfunction ringKernel(Protocol protocol) const { return ring_[indexOf(protocol)]; }
  [[nodiscard]] CUfunction zeroCopyKernel() const { return zeroCopy_; }
  [[nodiscard]] CUfunction fusedKernel() const { return fused_; }
  [[nodiscard]] CUfunction transferKernel() const { return transfer_; }
  [[nodiscard]] CUfunction stashKernel() const { return stash_; }
  [[nodiscard]] CUfunction arrivalKernel() const { return arrival_; }
  [[nodiscard]] CUfunction inquiryKernel() const { return inquiry_; }
  [[nodiscard]] CUfunction surveyKernel() const { return survey_; }

  /// `arguments` points to the kernel's one parameter.
  void launch(CUfunction kernel, const Grid& grid, const void* arguments, cudaStream_t stream) const;

  /// It holds whatever its last user left. Needs a SetupScope.
  RankMemory takeMemory();
  /// No kernel may use it any more.
  void giveBack(const RankMemory& memory);

 private:
  PerProtocol<CUfunction> collective_;
  std::array<CUfunction, 2> direct_;
  std::array<CUfunction, 2> directGroup_;
  CUfunction tiny_;
  PerProtocol<CUfunction> ring_;
  CUfunction zeroCopy_;
  CUfunction fused_;
  CUfunction transfer_;
  CUfunction stash_;
  CUfunction arrival_;
  CUfunction inquiry_;
  CUfunction survey_;
  bool supportsPdl_;

  std::mutex mutex_;
  std::vector<RankMemory> spare_;
};

}  // namespace braid::gpu
