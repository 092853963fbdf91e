// How a block's worker warps add the residual to some finished rows and normalise them; base/rms_norm.hpp has the
// arithmetic. The rows' packs may be dealt to the threads in any way, and stay in their registers throughout.
//
// The pairwise tree of a row's squares has its lowest levels in the thread that holds a pack. The packs' sums meet in
// shared memory, where one warp for each row adds them up:
//
//   a row's sums   | 16 for thread 0 | 16 for thread 1 | ... | 16 for thread 31 | a further pass of the warp ...
#pragma once

#include "executor/cuda/device/mover.cuh"
#include "executor/cuda/device/pack_places.cuh"

namespace braid::gpu {

/// The pairwise tree over the threads' terms, which all of them get. The whole warp must call it.
BRAID_DEVICE float sumPairwiseInWarp(float term) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) term += __shfl_xor_sync(kFullMask, term, distance);
  return term;
}

/// Each row's sums start at a multiple of 4, and a warp may read up to a pass beyond the last.
struct RowSums {
  static constexpr int kEach = 16;
  static constexpr int kPass = kEach * kWarp;

  std::array<float, kSumWarps * kWarp * kMaxSumRanks + 3 * kMostNormRows + kPass> ofPacks;
  std::array<float, kMostNormRows> inverseRms;
};

/// The sum of `count` squares. The whole warp must call it.
BRAID_DEVICE float sumOfRow(const float* squares, int count) {
  // Thread p keeps the sum of pass p, so that the passes too are added pairwise.
  float ofPass = 0;
#pragma unroll 1
  for (int pass = 0; pass * RowSums::kPass < count; ++pass) {
    const int first = pass * RowSums::kPass + threadInWarp() * RowSums::kEach;
    std::array<uint4, RowSums::kEach / 4> vectors;
#pragma unroll
    for (size_t i = 0; i < vectors.size(); ++i) vectors[i] = reinterpret_cast<const uint4*>(squares + first)[i];
    auto terms = std::bit_cast<std::array<float, RowSums::kEach>>(vectors);
#pragma unroll
    for (int i = 0; i < RowSums::kEach; ++i) terms[i] = first + i < count ? terms[i] : 0;
    const float sum = sumPairwiseInWarp(sumPairwise(terms.data(), RowSums::kEach));
    if (count <= RowSums::kPass) return sum;
    if (threadInWarp() == pass) ofPass = sum;
  }
  return sumPairwiseInWarp(ofPass);
}

/// It is out of line, since eight divisions are long.
inline __device__ __noinline__ uint2 quantised(Pack result, const NormedRows& rows) {
  return withRowElement(rows.type, [&]<class Element>(Element) {
    return std::bit_cast<uint2>(
        RowMath<Element>::quantised(std::bit_cast<RowVector>(result), rows.norm.loadScale(), rows.norm.fp8Type));
  });
}

/// Takes the `bytes` of whole rows that start `at` bytes into the user's buffers. Call its functions in their order,
/// with a barrier of all the workers before finish(). A pack of 8 bytes counts as a vector that ends in zeros.
template <int kPackBytes, size_t kPacks, bool kIsSparse = false>
class RowNormaliser {
 public:
  BRAID_DEVICE RowNormaliser(const NormedRows& rows, const PackPlaces<kPackBytes, kPacks>& places, uint64_t at,
                             int bytes)
      : rows_(rows), norm_(rows.norm), places_(places), at_(at), bytes_(bytes) {}

  BRAID_DEVICE void loadOperands() {
    if constexpr (kLoadsResidualsEarly) residuals_ = places_.template load<true>(norm_.residual + at_);
    if constexpr (kLoadsWeightsEarly) weight_ = loadWeight(places_.offsets[0]);
  }

  BRAID_DEVICE void addAndSquare(const Run<kPacks>& sums) {
    if constexpr (!kLoadsResidualsEarly) residuals_ = places_.template load<true>(norm_.residual + at_);
    withRowElement(rows_.type, [&]<class Element>(Element) {
#pragma unroll
      for (size_t i = 0; i < kPacks; ++i) {
        if (isEmpty(i)) continue;
        const RowVector added = RowMath<Element>::added(vectorOf(sums[i]), vectorOf(residuals_[i]));
        residuals_[i] = std::bit_cast<Pack>(added);
        const int offset = places_.offsets[i];
        if (offset >= 0)
          memory().ofPacks[offset / kPackBytes + rowAt(offset) * padding()] = RowMath<Element>::squares(added);
      }
    });
    __syncwarp();
  }

  BRAID_DEVICE void finish(std::byte* output, WorkerWarps workers) {
    const int packs = norm_.rowBytes() / kPackBytes;
#pragma unroll 1
    for (int row = workers.warp; row * norm_.rowBytes() < bytes_; row += workers.warps) {
      const float squares = sumOfRow(&memory().ofPacks[row * (packs + padding())], packs);
      if (threadInWarp() == 0) memory().inverseRms[row] = norm_.inverseRms(squares);
    }
    places_.store(norm_.residual + at_, residuals_);
    __syncwarp();
    Barrier{3, workers.warps * kWarp}.wait();
    withRowElement(rows_.type, [&]<class Element>(Element) {
#pragma unroll
      for (size_t i = 0; i < kPacks; ++i) {
        if (isEmpty(i)) continue;
        const int offset = places_.offsets[i];
        const Pack weight = kLoadsWeightsEarly ? weight_ : loadWeight(offset);
        const float inverseRms = memory().inverseRms[rowAt(max(offset, 0))];
        // The result takes the residual's registers.
        residuals_[i] =
            std::bit_cast<Pack>(RowMath<Element>::normalised(vectorOf(residuals_[i]), inverseRms, vectorOf(weight)));
      }
    });
    places_.store(output + at_, residuals_);
    if (isRare(norm_.fp8Output != nullptr)) storeQuantised(residuals_);
  }

 private:
  /// With more packs, the registers do not hold these operands beside the sums' terms.
  static constexpr bool kLoadsResidualsEarly = kPacks <= 4;
  static constexpr bool kLoadsWeightsEarly = kPacks == 1;

  static BRAID_DEVICE RowSums& memory() { return sharedMemory<RowSums>(); }
  static BRAID_DEVICE RowVector vectorOf(Pack pack) {
    return std::bit_cast<RowVector>(kPackBytes == sizeof(Pack) ? pack : Pack{pack.x, pack.y, 0, 0});
  }

  [[nodiscard]] BRAID_DEVICE int rowAt(int offset) const {
    return static_cast<int>(offset * rows_.inverseRowBytes >> 32);
  }
  /// Only the NormRows kernel's packs are often missing for a whole warp. In the Norm kernel a branch would only cost
  /// time.
  [[nodiscard]] BRAID_DEVICE bool isEmpty(size_t pack) const { return kIsSparse && places_.offsets[pack] < 0; }
  [[nodiscard]] BRAID_DEVICE int padding() const { return -(norm_.rowBytes() / kPackBytes) & 3; }

  [[nodiscard]] BRAID_DEVICE Pack loadWeight(int offset) const {
    const PackPlaces<kPackBytes, 1> inRow{offset - rowAt(max(offset, 0)) * norm_.rowBytes()};
    return inRow.template load<false>(norm_.weight)[0];
  }

  BRAID_DEVICE void storeQuantised(const Run<kPacks>& results) const {
#pragma unroll
    for (size_t i = 0; i < kPacks; ++i) {
      if (places_.offsets[i] < 0) continue;
      std::byte* to = norm_.fp8Output + (at_ + places_.offsets[i]) / 2;
      const uint2 bits = quantised(results[i], rows_);
      if constexpr (kPackBytes == sizeof(Pack)) {
        *reinterpret_cast<uint2*>(to) = bits;
      } else {
        *reinterpret_cast<uint32_t*>(to) = bits.x;
      }
    }
  }

  const NormedRows& rows_;
  const RmsNorm& norm_;
  PackPlaces<kPackBytes, kPacks> places_;
  uint64_t at_;
  int bytes_;
  Run<kPacks> residuals_;
  Pack weight_{};
};

}  // namespace braid::gpu
