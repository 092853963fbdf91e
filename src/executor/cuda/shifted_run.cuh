// Tiles of Simple in a piece of a user's buffer that is not whole, aligned packs. The warp still uses aligned 16-byte
// accesses, called lines here, and shifts the bytes between its threads.
#pragma once

#include "executor/cuda/user_buffer.cuh"

namespace braid::gpu {

/// The 16 bytes that start `shift` bytes into `low`, for a shift below 16.
BRAID_DEVICE Pack funnel(Pack low, Pack high, int shift) {
  std::array words{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * (shift & 3)); };
  return {word(0), word(1), word(2), word(3)};
}

BRAID_DEVICE Pack fromLane(Pack pack, int lane) {
  return {__shfl_sync(kAllLanes, pack.x, lane), __shfl_sync(kAllLanes, pack.y, lane),
          __shfl_sync(kAllLanes, pack.z, lane), __shfl_sync(kAllLanes, pack.w, lane)};
}

/// The line whose bytes the first 16 threads hold, in every thread.
BRAID_DEVICE Pack lineOfBytes(uint32_t byte) {
  uint32_t word = byte << (laneIndex() % 4 * 8);
  word |= __shfl_xor_sync(kAllLanes, word, 1);
  word |= __shfl_xor_sync(kAllLanes, word, 2);
  return {__shfl_sync(kAllLanes, word, 0), __shfl_sync(kAllLanes, word, 4), __shfl_sync(kAllLanes, word, 8),
          __shfl_sync(kAllLanes, word, 12)};
}

/// It may read the rest of the piece's first line, which lies in the same allocation, but nothing past the piece.
template <int kTiles>
BRAID_DEVICE std::array<Pack, kTiles> readShifted(const std::byte* start, int bytes, int tile) {
  constexpr int kLine = sizeof(Pack);
  const int lane = laneIndex();
  const auto shift = static_cast<int>(reinterpret_cast<uintptr_t>(start) % kLine);
  const Pack* from = reinterpret_cast<const Pack*>(start - shift) + tile * kWarp;
  const int wholeLines = (bytes + shift) / kLine - tile * kWarp;
  const int rest = wholeLines >= 0 && wholeLines <= kTiles * kWarp ? (bytes + shift) % kLine : 0;

  std::array<Pack, kTiles + 1> lines{};
#pragma unroll
  for (int i = 0; i <= kTiles; ++i) {
    if (i * kWarp + lane < wholeLines && (i < kTiles || lane == 0)) lines[i] = __ldcs(from + i * kWarp + lane);
  }
  if (rest > 0) {
    const Pack last = lineOfBytes(lane < rest ? __ldcs(reinterpret_cast<const uint8_t*>(from + wholeLines) + lane) : 0);
#pragma unroll
    for (int i = 0; i <= kTiles; ++i) lines[i] = select(i * kWarp + lane == wholeLines, last, lines[i]);
  }
  std::array<Pack, kTiles> packs;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    packs[i] = funnel(lines[i], fromLane(select(lane == 0, lines[i + 1], lines[i]), (lane + 1) % kWarp), shift);
  }
  return packs;
}

/// It writes the bytes of these tiles alone, since other warps have those beside them.
template <size_t kTiles>
BRAID_DEVICE void writeShifted(std::byte* piece, int pieceBytes, int tile, const std::array<Pack, kTiles>& packs) {
  constexpr int kLine = sizeof(Pack);
  constexpr int kCount = kTiles;
  const int lane = laneIndex();
  std::byte* start = piece + tile * kWarp * kLine;
  const int bytes = min(pieceBytes - tile * kWarp * kLine, kCount * kWarp * kLine);
  // Lines are counted from the first that starts within the tiles.
  const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(start) % kLine), bytes);
  Pack* to = reinterpret_cast<Pack*>(start + head);
  const int wholeLines = (bytes - head) / kLine;

  Pack last{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Pack next = fromLane(select(lane == 0, packs[min(i + 1, kCount - 1)], packs[i]), (lane + 1) % kWarp);
    const Pack line = funnel(packs[i], next, head);
    if (i * kWarp + lane < wholeLines) __stcs(to + i * kWarp + lane, line);
    last = select(i * kWarp + lane == wholeLines, line, last);
  }
  const int rest = (bytes - head) % kLine;
  if (head > 0 && lane == 0) storeRagged(start, head, packs[0]);
  if (rest > 0 && lane == wholeLines % kWarp) storeRagged(reinterpret_cast<std::byte*>(to + wholeLines), rest, last);
  __syncwarp();
}

}  // namespace braid::gpu
