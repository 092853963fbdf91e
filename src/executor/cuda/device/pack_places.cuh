// A thread's packs at any places in a user's buffer, for kernels that take only aligned buffers.
#pragma once

#include "executor/cuda/device/slot_format.cuh"

namespace braid::gpu {

template <int kPackBytes, size_t kPacks>
struct PackPlaces {
  using Unit = std::conditional_t<kPackBytes == sizeof(Pack), uint4, uint2>;

  std::array<int, kPacks> offsets;  ///< Negative where there is no pack, which then reads as zeros.

  /// With `kStreams` the load is evict-first, which keeps the slots in L2.
  template <bool kStreams>
  [[nodiscard]] BRAID_DEVICE Run<kPacks> load(const std::byte* from) const {
    Run<kPacks> packs{};
#pragma unroll
    for (size_t i = 0; i < kPacks; ++i) {
      if (offsets[i] < 0) continue;
      const auto* unit = reinterpret_cast<const Unit*>(from + static_cast<unsigned>(offsets[i]));
      packs[i] = packOf(kStreams ? __ldcs(unit) : *unit);
    }
    return packs;
  }

  BRAID_DEVICE void store(std::byte* to, const Run<kPacks>& packs) const {
#pragma unroll
    for (size_t i = 0; i < kPacks; ++i) {
      if (offsets[i] >= 0) __stcs(reinterpret_cast<Unit*>(to + static_cast<unsigned>(offsets[i])), unitOf(packs[i]));
    }
  }

 private:
  static BRAID_DEVICE Pack packOf(uint4 unit) { return unit; }
  static BRAID_DEVICE Pack packOf(uint2 unit) { return {unit.x, unit.y, 0, 0}; }
  static BRAID_DEVICE Unit unitOf(Pack pack) {
    if constexpr (kPackBytes == sizeof(Pack)) {
      return pack;
    } else {
      return {pack.x, pack.y};
    }
  }
};

}  // namespace braid::gpu
