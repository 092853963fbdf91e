// The benchmark's core: times and checks the same work on one or two libraries, over a range of sizes. Three interfaces
// keep it apart from how ranks start (Team), what is measured (Library) and where buffers live (Workspace).
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "bench/options.hpp"

namespace braid::bench {

/// How the ranks synchronise, without using the libraries under test.
class Team {
 public:
  virtual ~Team() = default;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// Returns the largest of all ranks' values, and so is also a barrier.
  virtual double largest(double value) = 0;
  /// Gives all ranks rank 0's id.
  virtual void share(ncclUniqueId& id) = 0;
};

/// One call to make. The root of a rooted collective is rank 0.
struct Work {
  Collective collective;
  ncclDataType_t type;
  ncclRedOp_t op;
  size_t count;
  const std::byte* input;
  std::byte* output;
  bool isOnePair = false;  ///< Of a send: rank 0 sends to rank 1, and the other ranks do nothing.

  [[nodiscard]] bool sends(int rank) const { return !isOnePair || rank == 0; }
  [[nodiscard]] bool receives(int rank) const { return !isOnePair || rank == 1; }
};

class Library {
 public:
  virtual ~Library() = default;
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::string version() const = 0;
  /// Makes the calls, as one group if there are several.
  virtual void run(std::span<const Work> calls, cudaStream_t stream) = 0;
  /// The microseconds that the library expects run() to take. Throws if it has no model.
  virtual double predict(std::span<const Work> calls, cudaStream_t stream) = 0;
  /// Allocates and registers memory that lives as long as the library. All ranks must call this together.
  virtual std::byte* allocateRegistered(size_t bytes, Registering how) = 0;
  /// Registers the workspace's memory for as long as the library lives, and returns its start.
  virtual std::byte* registered(std::byte* start, size_t bytes) = 0;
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
  /// One rank's share of the memory in use, in a job of `ranks` ranks. Differences between two readings hold only if
  /// nothing else on the device allocates or frees in between.
  [[nodiscard]] virtual double bytesInUse(int ranks) const = 0;
  /// Copies synchronously. Either side may be host memory.
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  /// Copies within the workspace's own memory, in the order of its stream.
  virtual void enqueueCopy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  /// Enqueues a kernel that does next to nothing. Only a GPU can. Its first use allocates, so must not be recorded.
  virtual void enqueueSmallKernel() = 0;
  virtual void synchronize() = 0;
  /// Returns a function that repeats what `enqueue` does. On a GPU, that function replays a CUDA graph.
  virtual std::function<void()> record(const std::function<void()>& enqueue) = 0;
};

std::unique_ptr<Workspace> makeHostWorkspace();
/// Rank r takes visible GPU r modulo their number. Returns null if there is no GPU.
std::unique_ptr<Workspace> makeGpuWorkspace(int rank);

/// Sets the variables through which later communicators, of any library, obey --hosts, --blocks and --register.
void exportSettings(const Options& options, const Team& team);

/// The first library is Braid. Rank 0 prints. Returns whether every result was right on every rank.
bool sweep(const Options& options, Team& team, Workspace& workspace, std::span<Library* const> libraries);

}  // namespace braid::bench
