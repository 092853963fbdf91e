// One call with random data and guard bytes, and its check against the tests' own arithmetic.
#pragma once

#include <random>

#include "support/memory.hpp"

namespace braid::test {

enum class Kind : uint8_t {
  allReduce,
  broadcast,
  reduce,
  allGather,
  reduceScatter,
  allToAll,
  gather,
  scatter,
  shift  ///< Each rank sends to the one `root` places ahead; for 0 that is itself.
};
constexpr int kKindCount = 9;

/// The same on all ranks.
struct Recipe {
  Kind kind = Kind::allReduce;
  ncclDataType_t type = ncclFloat32;
  ncclRedOp_t op = ncclSum;
  size_t count = 0;
  int root = 0;
  bool inPlace = false;
  bool aligned = true;  ///< Otherwise each rank shifts each buffer by its own number of elements.
  /// Whether results must have the bits of the pairwise tree. If not, the data is such that order does not matter.
  bool pairwise = false;
  uint64_t seed = 0;

  /// `bytes` bounds the larger buffer.
  static Recipe random(std::mt19937_64& random, int ranks, size_t bytes, bool pairwise);
  [[nodiscard]] std::string toString() const;
};

class Operation {
 public:
  /// `rank.rank` and `rank.size` must be those of the communicator that it will run on.
  Operation(const Rank& rank, const Recipe& recipe, const Placer& place = {})
      : Operation(rank, rank.rank, rank.size, recipe, place) {}
  Operation(const Rank& rank, int own, int ranks, const Recipe& recipe, const Placer& place = {});

  /// Puts the buffers back as they were before the call.
  void reset() const { memory_.write(0, before_); }
  [[nodiscard]] ncclResult_t enqueue(ncclComm_t comm, cudaStream_t stream) const;
  /// Checks the output, and that no other byte has changed.
  void check() const;

 private:
  struct Span {
    size_t start = 0;
    size_t blocks = 0;
  };
  using Period = std::vector<std::byte>;

  size_t layOut();
  [[nodiscard]] uint64_t element(int owner, size_t index) const;
  [[nodiscard]] Period periodOf(const std::function<uint64_t(size_t)>& value) const;
  void repeat(const Period& period, size_t phase, std::byte* to, size_t count) const;
  void expectOutput(std::vector<std::byte>& image) const;
  [[nodiscard]] bool isCloseEnough(const std::byte* actual, const std::byte* expected) const;

  Recipe recipe_;
  int own_;
  int ranks_;
  size_t size_;
  Span input_;
  Span output_;
  std::vector<std::byte> before_;
  Memory memory_;
};

/// Runs `batches` seeded batches of unlike calls, each enqueued back to back or in a group, with random delays.
void runRandomOperations(const Rank& rank, ncclComm_t comm, uint64_t seed, int batches, size_t maxBytes, bool pairwise);

}  // namespace braid::test
