// Tiles of 16-byte packs in a piece of a user's buffer that is not whole, aligned packs. The warp still uses aligned
// 16-byte accesses, called lines here, and shifts the bytes between its threads.
#pragma once

#include "executor/cuda/device/slot_format.cuh"

namespace braid::gpu {

constexpr int kLine = sizeof(Pack);

/// The 16 bytes that start `kWords` words and `bits` bits into `low`, which `high` in another lane continues.
template <int kWords>
BRAID_DEVICE Pack funnel(Pack low, Pack high, int lane, int bits) {
  std::array words{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 4; i <= 4 + kWords; ++i) words[i] = __shfl_sync(kFullMask, words[i], lane);
  const auto word = [&](int i) { return __funnelshift_r(words[kWords + i], words[kWords + i + 1], bits); };
  return {word(0), word(1), word(2), word(3)};
}

/// Moves the bytes of the first `kTiles` tiles down by `shift`, which is below 16. The first bytes come round to the
/// end.
template <Protocol kProtocol, int kTiles, size_t kGiven>
BRAID_DEVICE void shiftDown(std::array<Pack, kGiven>& lines, int shift) {
  const int next = SlotFormat<kProtocol>::threadOfPack((SlotFormat<kProtocol>::packIndex() + 1) %
                                                       (SlotFormat<kProtocol>::kTilePayload / kLine));
  const Pack first = lines[0];
  const auto by = [&](auto words) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const Pack high = select(threadInWarp() == 0, i + 1 < int{kGiven} ? lines[(i + 1) % kGiven] : first, lines[i]);
      lines[i] = funnel<words()>(lines[i], high, next, 8 * (shift % 4));
    }
  };
  if (shift == 0) return;
  if (shift < 4) return by(std::integral_constant<int, 0>{});
  if (shift < 8) return by(std::integral_constant<int, 1>{});
  shift < 12 ? by(std::integral_constant<int, 2>{}) : by(std::integral_constant<int, 3>{});
}

/// The line whose bytes the first 16 threads hold, in every thread.
BRAID_DEVICE Pack lineOfBytes(uint32_t byte) {
  uint32_t word = byte << (threadInWarp() % 4 * 8);
  word |= __shfl_xor_sync(kFullMask, word, 1);
  word |= __shfl_xor_sync(kFullMask, word, 2);
  return {__shfl_sync(kFullMask, word, 0), __shfl_sync(kFullMask, word, 4), __shfl_sync(kFullMask, word, 8),
          __shfl_sync(kFullMask, word, 12)};
}

/// Byte `at` of the line that `lane` holds.
BRAID_DEVICE uint8_t byteOfLine(Pack line, int lane, int at) {
  const std::array words{__shfl_sync(kFullMask, line.x, lane), __shfl_sync(kFullMask, line.y, lane),
                         __shfl_sync(kFullMask, line.z, lane), __shfl_sync(kFullMask, line.w, lane)};
  return __byte_perm(at < 8 ? words[0] : words[2], at < 8 ? words[1] : words[3], at % 8);
}

/// It may read the rest of the piece's first line, which lies in the same allocation. It reads the rest of the last
/// only if the buffer goes on for another line after the piece.
template <Protocol kProtocol, int kTiles>
BRAID_DEVICE std::array<Pack, kTiles> readShifted(const std::byte* start, int bytes, int tile, bool goesOn) {
  using Format = SlotFormat<kProtocol>;
  constexpr int kLines = Format::kTilePayload / kLine;
  const int lane = threadInWarp();
  const int index = Format::packIndex();
  const auto shift = static_cast<int>(reinterpret_cast<uintptr_t>(start) % kLine);
  const Pack* from = reinterpret_cast<const Pack*>(start - shift) + tile * kLines;
  const int end = goesOn ? (bytes + shift + kLine - 1) & -kLine : bytes + shift;
  const int wholeLines = end / kLine - tile * kLines;
  const int rest = wholeLines >= 0 && wholeLines <= kTiles * kLines ? end % kLine : 0;

  std::array<Pack, kTiles + 1> lines{};
#pragma unroll
  for (int i = 0; i <= kTiles; ++i) {
    const bool isWanted = i < kTiles ? !Format::holdsFlag() : lane == 0;
    if (isWanted && i * kLines + index < wholeLines) lines[i] = __ldcs(from + i * kLines + index);
  }
  if (rest > 0) {
    const Pack last = lineOfBytes(lane < rest ? __ldcs(reinterpret_cast<const uint8_t*>(from + wholeLines) + lane) : 0);
#pragma unroll
    for (int i = 0; i <= kTiles; ++i) lines[i] = select(i * kLines + index == wholeLines, last, lines[i]);
  }
  shiftDown<kProtocol, kTiles>(lines, shift);
  std::array<Pack, kTiles> packs;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) packs[i] = lines[i];
  return packs;
}

/// It writes the bytes of these tiles alone, since other warps have those beside them.
template <Protocol kProtocol, size_t kTiles>
BRAID_DEVICE void writeShifted(std::byte* piece, int pieceBytes, int tile, std::array<Pack, kTiles> packs) {
  using Format = SlotFormat<kProtocol>;
  constexpr int kLines = Format::kTilePayload / kLine;
  constexpr int kCount = kTiles;
  const int lane = threadInWarp();
  const int index = Format::packIndex();
  std::byte* start = piece + tile * Format::kTilePayload;
  const int bytes = min(pieceBytes - tile * Format::kTilePayload, kCount * Format::kTilePayload);
  // Lines are counted from the first that starts within the tiles. What lies before and after them goes a byte a
  // thread.
  const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(start) % kLine), bytes);
  Pack* to = reinterpret_cast<Pack*>(start + head);
  const int wholeLines = (bytes - head) / kLine;
  const bool isFull = bytes == kCount * Format::kTilePayload;
  if (!isFull) {
    const uint8_t headByte = byteOfLine(packs[0], 0, lane % kLine);
    if (lane < head) __stcs(reinterpret_cast<uint8_t*>(start) + lane, headByte);
  }

  shiftDown<kProtocol, kCount>(packs, head);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!Format::holdsFlag() && i * kLines + index < wholeLines) __stcs(to + i * kLines + index, packs[i]);
  }
  if (isFull) {
    // The last line now holds the bytes after the whole lines, and then those before them.
    const uint8_t byte = byteOfLine(packs[kCount - 1], Format::threadOfPack(kLines - 1), lane % kLine);
    const int at = lane - (kLine - head);
    if (head > 0 && lane < kLine) __stcs(reinterpret_cast<uint8_t*>(start) + (at < 0 ? bytes + at : at), byte);
    return;
  }
  Pack last{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) last = select(i == wholeLines / kLines, packs[i], last);
  const uint8_t tailByte = byteOfLine(last, Format::threadOfPack(wholeLines % kLines), lane % kLine);
  if (lane < (bytes - head) % kLine) __stcs(reinterpret_cast<uint8_t*>(to + wholeLines) + lane, tailByte);
}

}  // namespace braid::gpu
