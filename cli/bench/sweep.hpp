// Times and checks the same work on one or two libraries.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "bench/options.hpp"

namespace braid::bench {

/// The ranks' way of meeting, apart from the libraries under test.
class Team {
 public:
  virtual ~Team() = default;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// The largest of all ranks' values. It is a barrier too.
  virtual double largest(double value) = 0;
  /// Gives all ranks rank 0's id.
  virtual void share(ncclUniqueId& id) = 0;
};

/// Rooted collectives use rank 0.
struct Work {
  Collective collective;
  ncclDataType_t type;
  size_t count;
  const std::byte* input;
  std::byte* output;
};

class Library {
 public:
  virtual ~Library() = default;
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::string version() const = 0;
  /// Several calls form a group.
  virtual void run(std::span<const Work> calls, cudaStream_t stream) = 0;
  /// The memory lives as long as the library. All ranks must call it.
  virtual std::byte* allocateRegistered(size_t bytes, Registering how) = 0;
};

/// Memory and a stream, on the host or on a GPU.
class Workspace {
 public:
  virtual ~Workspace() = default;
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual bool isGpu() const = 0;
  [[nodiscard]] virtual cudaStream_t stream() const = 0;
  /// The memory lives as long as the workspace.
  virtual std::byte* allocate(size_t bytes) = 0;
  /// A rank's share of the memory in use, if a job of so many is all that uses more or less of it.
  [[nodiscard]] virtual double bytesInUse(int ranks) const = 0;
  /// Either side may be host memory. Returns when done.
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  /// Within the workspace's own memory, and in its stream's order.
  virtual void enqueueCopy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual void synchronize() = 0;
  /// Returns something that repeats what `enqueue` does: on a GPU, by replaying a graph.
  virtual std::function<void()> record(const std::function<void()>& enqueue) = 0;
};

std::unique_ptr<Workspace> makeHostWorkspace();
/// Ranks take the visible GPUs in turn. Null if there are none.
std::unique_ptr<Workspace> makeGpuWorkspace(int rank);

/// Makes communicators from now on take the ranks for so many hosts, as `--hosts` asks.
void pretendHosts(int hosts, const Team& team);

/// The first library is Braid. Rank 0 prints. Returns whether every result was right on every rank.
bool sweep(const Options& options, Team& team, Workspace& workspace, std::span<Library* const> libraries);

}  // namespace braid::bench
