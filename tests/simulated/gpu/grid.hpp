// A launch of a kernel on the simulated GPU, as the driver sees it. One host thread must make all these calls.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "simulated/gpu/thread.hpp"

namespace braid::simulated::device {

class Block;

struct Kernel {
  std::string name;
  unsigned mostThreads;
  KernelBody body;
};

/// Null if no kernel has that name.
const Kernel* findKernel(const std::string& name);

struct Launch {
  const Kernel* kernel;
  dim3 blocks;
  dim3 threads;
  unsigned sharedBytes = 0;
  bool usesPdl = false;
  CUlaunchMemSyncDomain syncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_DEFAULT;
  std::vector<std::byte> arguments;
  /// The allocation around an address. It is empty if the GPU has no access there.
  std::function<std::span<const std::byte>(const void*)> allocationAt;
};

/// A kernel that has started.
class Execution {
 public:
  virtual ~Execution() = default;

  /// Starts as many further blocks as there are `multiprocessors`, since a block may fill one, and gives all blocks a
  /// turn. Returns false if all were waiting.
  virtual bool advance(int multiprocessors) = 0;
  [[nodiscard]] virtual int residentBlocks() const = 0;
  [[nodiscard]] virtual bool hasEnded() const = 0;

  // Programmatic dependent launch.
  [[nodiscard]] virtual bool letsNextStart() const = 0;
  virtual void notePreviousEnded() = 0;
};

/// A kernel that runs on the CPU.
class Grid final : public Execution {
 public:
  explicit Grid(Launch launch);
  Grid(const Grid&) = delete;
  Grid& operator=(const Grid&) = delete;
  ~Grid() override;

  bool advance(int multiprocessors) override;
  [[nodiscard]] int residentBlocks() const override { return static_cast<int>(blocks_.size()); }
  [[nodiscard]] bool hasEnded() const override { return isWhollyStarted() && blocks_.empty(); }
  [[nodiscard]] bool letsNextStart() const override;
  void notePreviousEnded() override { previousHasEnded_ = true; }
  [[nodiscard]] const bool& previousHasEnded() const { return previousHasEnded_; }

  [[nodiscard]] const Launch& launch() const { return launch_; }
  bool reaches(const void* address, size_t bytes);

 private:
  [[nodiscard]] bool isWhollyStarted() const;

  Launch launch_;
  unsigned started_ = 0;
  bool previousHasEnded_ = false;
  std::vector<std::unique_ptr<Block>> blocks_;
  std::vector<std::span<const std::byte>> reached_;  ///< The allocations used so far, the busiest first.
};

}  // namespace braid::simulated::device
