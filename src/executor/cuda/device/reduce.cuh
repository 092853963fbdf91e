// The reductions that all kernels share, with their switches on element type and operator. Each switch is
// the same for the whole warp, and leaves the code for users' buffers outside, so that is compiled once for all types.
//
// Sources are combined as one pairwise tree, ((0+1)+(2+3))+..., in the element's wide type, and rounded once.
#pragma once

#include <climits>

#include "executor/cuda/device/pack_math.cuh"

namespace braid::gpu {

/// Kernels keep at most this many sources in registers. More take a second pass, and the tree is still pairwise.
constexpr int kMostSourcesAtOnce = 8;
static_assert(2 * kMostSourcesAtOnce >= kMaxDirectGpuRanks);

/// Whether sumFloats() serves. Training sums floats of 16 and 32 bits, so only those earn unrolled code.
BRAID_DEVICE bool isFloatSum(const Reduction& how) {
  constexpr uint32_t kTypes = 1 << ncclFloat32 | 1 << ncclFloat16 | 1 << ncclBfloat16;
  return how.fold == Fold::sum && (kTypes >> how.type & 1) != 0;
}

/// Adding -0 changes no number, so padding a float sum's terms with these makes their count a constant.
BRAID_DEVICE Pack negativeZeros(const Reduction& how) {
  const uint32_t word = how.type == ncclFloat32 ? 0x80000000 : 0x80008000;
  return {word, word, word, word};
}

/// How a float sum becomes an average; see Arithmetic::headroom(). By default it stays a sum.
struct Averaging {
  float headroom = 1;
  bool divides = false;

  static BRAID_DEVICE Averaging of(const Reduction& how, bool finishes) {
    return {Arithmetic<Float32>::headroom(how), finishes};
  }
};

/// Sums the first `count` sources of each tile. It skips the tiles that lie beyond a payload of `bytes`.
template <Protocol kProtocol, size_t kSources, size_t kTiles>
BRAID_DEVICE Run<kTiles> sumFloats(const Operands<kSources, kTiles>& operands, int count, const Reduction& how,
                                   Averaging averaging = {}, int bytes = INT_MAX) {
  Run<kTiles> sums;
#pragma unroll
  for (size_t tile = 0; tile < kTiles; ++tile) sums[tile] = operands[tile].back();
  const auto sumAs = [&]<class Element>(Element) {
    using Packs = PackMath<Element, SlotFormat<kProtocol>::kPackBytes>;
#pragma unroll
    for (int tile = 0; tile < int{kTiles}; ++tile) {
      if (tile > 0 && tile * SlotFormat<kProtocol>::kTilePayload >= bytes) break;
      const auto sum = Packs::sum(operands[tile], kSources == 2 ? 2 : count, averaging.headroom, how);
      sums[tile] = Packs::finish(sum, averaging.divides, averaging.headroom, how);
    }
  };
  how.type == ncclFloat32 ? sumAs(Float32{}) : how.type == ncclBfloat16 ? sumAs(BFloat16{}) : sumAs(Float16{});
  return sums;
}

/// Reduces one pack from each of `count` sources, for any type and operator. `load(first)` gives an array with the
/// packs of the sources from `first` on, and is called again if there are more than it holds. It is compiled once for
/// each type, so it should be short. With `finishes`, an average is divided.
template <int kPackBytes, class Load>
BRAID_DEVICE Pack reduceAny(int count, bool finishes, const Reduction& how, Load load) {
  constexpr int kAtOnce = std::tuple_size_v<decltype(load(0))>;
  return withElement(how.dataType(), [&]<class Element>(Element) {
    using Packs = PackMath<Element, kPackBytes>;
    const auto headroom = Arithmetic<Element>::headroom(how);
    typename Packs::Values total{};
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce)
      Packs::foldInto(total, first == 0, load(first), count - first, headroom, how);
    return Packs::finish(total, finishes, headroom, how);
  });
}

/// Multiplies a pack by the call's factor. It is out of line, since few calls have one, and every place that reads an
/// input would otherwise hold a copy.
inline __device__ __noinline__ Pack scaled(Pack pack, Reduction how) {
  return withElement(how.dataType(), [&]<class Element>(Element) {
    using Packs = PackMath<Element, sizeof(Pack)>;
    const auto factor = Arithmetic<Element>::factorOf(how);
    return Packs::build([&](int i) { return Arithmetic<Element>::scaled(Packs::at(pack, i), factor); });
  });
}

/// Applies the factor of a PreMulSum, or of a ring's or tree's average, to a run of the rank's own input.
template <size_t kTiles>
BRAID_DEVICE void scaleInput(Run<kTiles>& packs, const Reduction& how) {
  if (isLikely(how.factor == Factor::none)) return;
#pragma unroll
  for (Pack& pack : packs) pack = scaled(pack, how);
}

}  // namespace braid::gpu
