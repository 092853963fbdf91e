// Runs zero copy's passages on buffers whose units say where they came from.
#include "algorithm/zero_copy.hpp"

#include <gmock/gmock.h>

#include "algorithm/buffers.hpp"

namespace braid {
namespace {

constexpr uint64_t kUnit = 16;

/// Ranks, each with an index in its input.
using Terms = std::vector<std::pair<int, uint64_t>>;

Terms expectedAt(const Shape& shape, uint64_t index) {
  const uint64_t units = shape.bytes / kUnit;
  const auto block = static_cast<int>(index / units);
  const uint64_t inOwnBlock = shape.rank * units + index % units;
  Terms terms;
  for (int rank = 0; rank < shape.ranks; ++rank)
    terms.emplace_back(rank, shape.collective == Collective::reduceScatter ? inOwnBlock : index);
  if (reduces(shape.collective)) return terms;
  if (shape.collective == Collective::broadcast) return {{shape.root, index}};
  if (shape.collective == Collective::scatter) return {{shape.root, inOwnBlock}};
  return {{block, shape.collective == Collective::allToAll ? inOwnBlock : index % units}};
}

void run(const Passage& passage, std::vector<std::vector<Terms>>& outputs) {
  const auto& [from, to, bytes] = passage;
  ASSERT_EQ((from.offset | to.offset | bytes) % kUnit, 0);
  for (uint64_t unit = 0; unit < bytes / kUnit; ++unit) {
    for (int writer = to.firstRank; writer < to.firstRank + to.ranks; ++writer) {
      for (int reader = from.firstRank; reader < from.firstRank + from.ranks; ++reader)
        outputs.at(writer).at(to.offset / kUnit + unit).emplace_back(reader, from.offset / kUnit + unit);
    }
  }
}

void expectEachUnitWrittenOnce(Shape shape) {
  std::vector<std::vector<Terms>> outputs(shape.ranks);
  for (int rank = 0; rank < shape.ranks; ++rank)
    outputs[rank].resize(blocksOf(shape.collective, shape.ranks, rank == shape.root).output * shape.bytes / kUnit);
  for (shape.rank = 0; shape.rank < shape.ranks; ++shape.rank) {
    for (int i = 0; i < ZeroCopy::passages(shape); ++i) run(ZeroCopy::passage(shape, i), outputs);
  }
  for (shape.rank = 0; shape.rank < shape.ranks; ++shape.rank) {
    for (uint64_t index = 0; index < outputs[shape.rank].size(); ++index) {
      ASSERT_EQ(outputs[shape.rank][index], expectedAt(shape, index))
          << nameOf(shape.collective) << " of " << shape.bytes << " B, rank " << shape.rank << " of " << shape.ranks;
    }
  }
}

TEST(ZeroCopy, PassagesMakeUpEveryCollective) {
  for (size_t kind = 0; kind < kCollectiveCount; ++kind) {
    for (const int ranks : {2, 3, 8, 16}) {
      for (const uint64_t bytes : {16, 528, 4096, 8208}) {
        expectEachUnitWrittenOnce(
            {.bytes = bytes, .ranks = ranks, .root = ranks / 2, .collective = static_cast<Collective>(kind)});
      }
    }
  }
}

}  // namespace
}  // namespace braid
