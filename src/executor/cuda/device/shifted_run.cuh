// Runs of 16-byte packs in a piece of a user's buffer that is not 16-byte aligned, or not a multiple of 16 bytes long.
// The warp still makes aligned 16-byte accesses, called vectors, and shifts the bytes between its threads:
//
//   memory    | vector 0 | vector 1 | vector 2 |
//   piece          | pack 0   | pack 1   | ...        a pack is the end of one thread's vector and the start of the
//   next's
#pragma once

#include "executor/cuda/device/slot_format.cuh"

namespace braid::gpu {

constexpr int kVectorBytes = sizeof(Pack);

/// The 16 bytes that start `kWords` words and `bits` bits into `low`, which `high` in another thread continues.
template <int kWords>
BRAID_DEVICE Pack funnel(Pack low, Pack high, int thread, int bits) {
  std::array words{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 4; i <= 4 + kWords; ++i) words[i] = __shfl_sync(kFullMask, words[i], thread);
  const auto word = [&](int i) { return __funnelshift_r(words[kWords + i], words[kWords + i + 1], bits); };
  return {word(0), word(1), word(2), word(3)};
}

/// Moves the bytes of the first `kTiles` tiles down by `shift`, which is below 16. The first bytes come round to the
/// end.
template <Protocol kProtocol, int kTiles, size_t kGiven>
BRAID_DEVICE void shiftDown(Run<kGiven>& vectors, int shift) {
  const int next = SlotFormat<kProtocol>::threadOfPack((SlotFormat<kProtocol>::packIndex() + 1) %
                                                       (SlotFormat<kProtocol>::kTilePayload / kVectorBytes));
  const Pack first = vectors[0];
  const auto by = [&](auto words) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const Pack high =
          select(threadInWarp() == 0, i + 1 < int{kGiven} ? vectors[(i + 1) % kGiven] : first, vectors[i]);
      vectors[i] = funnel<words()>(vectors[i], high, next, 8 * (shift % 4));
    }
  };
  if (shift == 0) return;
  if (shift < 4) return by(std::integral_constant<int, 0>{});
  if (shift < 8) return by(std::integral_constant<int, 1>{});
  shift < 12 ? by(std::integral_constant<int, 2>{}) : by(std::integral_constant<int, 3>{});
}

/// The vector whose bytes the first 16 threads hold, in every thread.
BRAID_DEVICE Pack vectorOfBytes(uint32_t byte) {
  uint32_t word = byte << (threadInWarp() % 4 * 8);
  word |= __shfl_xor_sync(kFullMask, word, 1);
  word |= __shfl_xor_sync(kFullMask, word, 2);
  return {__shfl_sync(kFullMask, word, 0), __shfl_sync(kFullMask, word, 4), __shfl_sync(kFullMask, word, 8),
          __shfl_sync(kFullMask, word, 12)};
}

/// Byte `at` of the vector that `thread` holds.
BRAID_DEVICE uint8_t byteOfVector(Pack vector, int thread, int at) {
  const std::array words{__shfl_sync(kFullMask, vector.x, thread), __shfl_sync(kFullMask, vector.y, thread),
                         __shfl_sync(kFullMask, vector.z, thread), __shfl_sync(kFullMask, vector.w, thread)};
  return __byte_perm(at < 8 ? words[0] : words[2], at < 8 ? words[1] : words[3], at % 8);
}

/// It may read the bytes before the piece in its first vector, which lie in the same allocation. It reads those after
/// the piece in its last vector only with `mayOverread`, which says that the buffer has another 16 bytes there.
template <Protocol kProtocol, int kTiles>
BRAID_DEVICE Run<kTiles> readShifted(const std::byte* start, int bytes, int tile, bool mayOverread) {
  using Format = SlotFormat<kProtocol>;
  constexpr int kPerTile = Format::kTilePayload / kVectorBytes;
  const int thread = threadInWarp();
  const int index = Format::packIndex();
  const auto shift = static_cast<int>(reinterpret_cast<uintptr_t>(start) % kVectorBytes);
  const Pack* from = reinterpret_cast<const Pack*>(start - shift) + tile * kPerTile;
  const int end = mayOverread ? (bytes + shift + kVectorBytes - 1) & -kVectorBytes : bytes + shift;
  const int wholeVectors = end / kVectorBytes - tile * kPerTile;
  const int rest = wholeVectors >= 0 && wholeVectors <= kTiles * kPerTile ? end % kVectorBytes : 0;

  Run<kTiles + 1> vectors{};
#pragma unroll
  for (int i = 0; i <= kTiles; ++i) {
    const bool isWanted = i < kTiles ? !Format::holdsFlag() : thread == 0;
    if (isWanted && i * kPerTile + index < wholeVectors) vectors[i] = __ldcs(from + i * kPerTile + index);
  }
  if (rest > 0) {
    const Pack last =
        vectorOfBytes(thread < rest ? __ldcs(reinterpret_cast<const uint8_t*>(from + wholeVectors) + thread) : 0);
#pragma unroll
    for (int i = 0; i <= kTiles; ++i) vectors[i] = select(i * kPerTile + index == wholeVectors, last, vectors[i]);
  }
  shiftDown<kProtocol, kTiles>(vectors, shift);
  Run<kTiles> packs;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) packs[i] = vectors[i];
  return packs;
}

/// It writes only the bytes of these tiles, since other warps write the bytes beside them.
template <Protocol kProtocol, size_t kTiles>
BRAID_DEVICE void writeShifted(std::byte* piece, int pieceBytes, int tile, Run<kTiles> packs) {
  using Format = SlotFormat<kProtocol>;
  constexpr int kPerTile = Format::kTilePayload / kVectorBytes;
  constexpr int kCount = kTiles;
  const int thread = threadInWarp();
  const int index = Format::packIndex();
  std::byte* start = piece + tile * Format::kTilePayload;
  const int bytes = min(pieceBytes - tile * Format::kTilePayload, kCount * Format::kTilePayload);
  // Vectors are counted from the first that starts within the tiles. The bytes before and after the whole vectors are
  // stored singly, one by each thread.
  const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(start) % kVectorBytes), bytes);
  Pack* to = reinterpret_cast<Pack*>(start + head);
  const int wholeVectors = (bytes - head) / kVectorBytes;
  const uint8_t headByte = byteOfVector(packs[0], 0, thread % kVectorBytes);
  if (thread < head) __stcs(reinterpret_cast<uint8_t*>(start) + thread, headByte);

  shiftDown<kProtocol, kCount>(packs, head);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!Format::holdsFlag() && i * kPerTile + index < wholeVectors) __stcs(to + i * kPerTile + index, packs[i]);
  }

  Pack last{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) last = select(i == wholeVectors / kPerTile, packs[i], last);
  const uint8_t tailByte = byteOfVector(last, Format::threadOfPack(wholeVectors % kPerTile), thread % kVectorBytes);
  if (thread < (bytes - head) % kVectorBytes) __stcs(reinterpret_cast<uint8_t*>(to + wholeVectors) + thread, tailByte);
}

}  // namespace braid::gpu
