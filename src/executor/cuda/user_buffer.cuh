// Packs in a user's buffer. These accesses stream through L2, so that they do not push the slots out of it.
#pragma once

#include "executor/cuda/wire.cuh"

namespace braid::gpu {

/// Whether a piece is whole, aligned packs.
template <int kPackBytes>
BRAID_DEVICE bool isTidy(const void* start, uint32_t bytes) {
  return ((reinterpret_cast<uintptr_t>(start) | bytes) & (kPackBytes - 1)) == 0;
}

/// Reads `bytes`, from 1 to 16, at any alignment, and nothing beside them.
inline __device__ __noinline__ Pack loadRagged(const std::byte* from, int bytes) {
  std::array<uint32_t, 4> words{};
  if (isTidy<4>(from, bytes)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (4 * i < bytes) words[i] = __ldcs(reinterpret_cast<const uint32_t*>(from) + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < bytes) words[i / 4] |= uint32_t{__ldcs(reinterpret_cast<const uint8_t*>(from) + i)} << (i % 4 * 8);
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

inline __device__ __noinline__ void storeRagged(std::byte* to, int bytes, Pack pack) {
  const std::array words{pack.x, pack.y, pack.z, pack.w};
  if (isTidy<4>(to, bytes)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (4 * i < bytes) __stcs(reinterpret_cast<uint32_t*>(to) + i, words[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < bytes) __stcs(reinterpret_cast<uint8_t*>(to) + i, static_cast<uint8_t>(words[i / 4] >> (i % 4 * 8)));
    }
  }
}

/// The calling thread's packs in one piece of a buffer. Only `kMayBeRagged` has code for pieces that are not tidy.
template <Protocol kProtocol, bool kMayBeRagged>
struct UserPiece {
  using Format = Wire<kProtocol>;
  static constexpr int kPackBytes = Format::kPackBytes;

  std::byte* start;
  int bytes;

  [[nodiscard]] BRAID_DEVICE Pack load(int tile) const {
    if (!Format::hasPack(tile, bytes)) return {};
    const int offset = Format::packOffset(tile);
    if (isRagged(offset)) return loadRagged(start + offset, min(bytes - offset, kPackBytes));
    if constexpr (kPackBytes == sizeof(Pack)) return __ldcs(reinterpret_cast<const Pack*>(start + offset));
    const uint2 half = __ldcs(reinterpret_cast<const uint2*>(start + offset));
    return {half.x, half.y, 0, 0};
  }

  BRAID_DEVICE void store(int tile, Pack pack) const {
    if (!Format::hasPack(tile, bytes)) return;
    const int offset = Format::packOffset(tile);
    if (isRagged(offset)) {
      storeRagged(start + offset, min(bytes - offset, kPackBytes), pack);
    } else if constexpr (kPackBytes == sizeof(Pack)) {
      __stcs(reinterpret_cast<Pack*>(start + offset), pack);
    } else {
      __stcs(reinterpret_cast<uint2*>(start + offset), uint2{pack.x, pack.y});
    }
  }

 private:
  [[nodiscard]] BRAID_DEVICE bool isRagged(int offset) const {
    return kMayBeRagged && (!isTidy<kPackBytes>(start, 0) || bytes - offset < kPackBytes);
  }
};

}  // namespace braid::gpu
