// A thread's part in a call that goes without copies. Its loops are short, since up to a few MiB the time goes to
// fetching instructions.
#pragma once

#include "algorithm/zero_copy.hpp"
#include "executor/cuda/device/pack_math.cuh"
#include "executor/cuda/device/pointer_exchange.cuh"

namespace braid::gpu {

class ZeroCopyMove {
 public:
  /// Deals the grid's warps to the passages.
  BRAID_DEVICE ZeroCopyMove(Shape shape, int own, const SharedBuffers& buffers) : buffers_(buffers) {
    shape.rank = own;
    const auto passages = static_cast<uint32_t>(ZeroCopy::passages(shape));
    // Neighbouring warps are in different blocks, so that a short call still reaches them all.
    const uint32_t warp = warpIndex() * gridDim.x + blockIdx.x;
    const uint32_t index = warp % passages;
    passage_ = ZeroCopy::passage(shape, static_cast<int>(index));
    warp_ = warp / passages;
    warps_ = ceilDiv(kZeroCopyThreads / kWarp * gridDim.x - index, passages);
  }

  [[nodiscard]] BRAID_DEVICE bool writesToPeers(int own) const {
    return passage_.to.ranks > 1 || passage_.to.firstRank != own;
  }

  BRAID_DEVICE void run(const Reduction& how) const {
    const int sources = passage_.from.ranks;
    if (sources == 1) return stream<1>([](const std::array<Pack, 1>& packs) { return packs[0]; });
    if (!isLikely(isFloatSum(how) && sources <= kWidest)) return reduceAny(how);
    withFloat(how, [&]<class Element>(Element) {
      using Packs = PackMath<Element, sizeof(Pack)>;
      const auto headroom = Arithmetic<Element>::headroom(how);
      const auto sum = [&](const auto& packs) {
        return Packs::finish(Packs::template fold<Fold::sum>(packs, sources, headroom, how), true, headroom, how);
      };
      if (sources == 2) return stream<2>(sum);
      sources <= 4 ? stream<4>(sum) : stream<kWidest>(sum);
    });
  }

 private:
  /// How many loads a thread keeps outstanding.
  static constexpr int kInFlight = 8;
  static constexpr int kTileBytes = kWarp * sizeof(Pack);
  static constexpr int kWidest = 8;
  static_assert(2 * kWidest >= kMaxDirectGpuRanks);

  /// Where the thread starts, if warps take runs of so many tiles.
  [[nodiscard]] BRAID_DEVICE uint32_t firstOf(int tiles) const {
    return warp_ * tiles * kTileBytes + threadInWarp() * sizeof(Pack);
  }

  [[nodiscard]] BRAID_DEVICE const std::byte* source(int i) const {
    return buffers_.inputs[passage_.from.firstRank + i] + passage_.from.offset;
  }

  template <size_t kSources, size_t kPacks>
  BRAID_DEVICE void load(int firstSource, uint64_t at, std::array<std::array<Pack, kSources>, kPacks>& packs) const {
#pragma unroll
    for (int i = 0; i < int{kSources}; ++i) {
      const bool exists = firstSource + i < passage_.from.ranks;
      const std::byte* from = source(exists ? firstSource + i : 0) + at;
#pragma unroll
      for (uint32_t pack = 0; pack < kPacks; ++pack) {
        if (exists && at + pack * kTileBytes < passage_.bytes)
          packs[pack][i] = __ldcg(reinterpret_cast<const Pack*>(from + pack * kTileBytes));
      }
    }
  }

  template <size_t kPacks>
  BRAID_DEVICE void store(uint64_t at, const std::array<Pack, kPacks>& packs) const {
    // A block in place is where it belongs already.
    const std::byte* original = passage_.from.ranks == 1 ? source(0) : nullptr;
#pragma unroll 1
    for (int i = 0; i < passage_.to.ranks; ++i) {
      std::byte* to = buffers_.outputs[passage_.to.firstRank + i] + passage_.to.offset;
#pragma unroll
      for (uint32_t pack = 0; pack < kPacks; ++pack) {
        if (to != original && at + pack * kTileBytes < passage_.bytes)
          __stcg(reinterpret_cast<Pack*>(to + at + pack * kTileBytes), packs[pack]);
      }
    }
  }

  template <int kSources, class Reduce>
  BRAID_DEVICE void stream(Reduce reduce) const {
    constexpr int kPacks = kInFlight / kSources;
#pragma unroll 1
    for (uint64_t at = firstOf(kPacks); at < passage_.bytes; at += warps_ * kPacks * kTileBytes) {
      std::array<std::array<Pack, kSources>, kPacks> operands{};
      load(0, at, operands);
      std::array<Pack, kPacks> results;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) results[pack] = reduce(operands[pack]);
      store(at, results);
    }
  }

  BRAID_DEVICE void reduceAny(const Reduction& how) const {
    const int sources = passage_.from.ranks;
    withElement(how.dataType(), [&]<class Element>(Element) {
      using Packs = PackMath<Element, sizeof(Pack)>;
      const auto headroom = Arithmetic<Element>::headroom(how);
      for (uint64_t at = firstOf(1); at < passage_.bytes; at += warps_ * kTileBytes) {
        typename Packs::Values total{};
#pragma unroll 1
        for (int first = 0; first < sources; first += kWidest) {
          std::array<std::array<Pack, kWidest>, 1> operands{};
          load(first, at, operands);
          Packs::foldInto(total, first == 0, operands[0], sources - first, headroom, how);
        }
        store(at, std::array{Packs::finish(total, true, headroom, how)});
      }
    });
  }

  const SharedBuffers& buffers_;
  Passage passage_;
  uint32_t warp_;  ///< Among those of the passage.
  uint32_t warps_;
};

}  // namespace braid::gpu
