// How a worker warp reads and writes its run of tiles in a piece of a user's buffer, at any alignment. The accesses are
// marked as streaming (ld.cs, st.cs), so that they do not push the slots out of L2.
#pragma once

#include "executor/cuda/device/shifted_run.cuh"

namespace braid::gpu {

/// Whether a piece is whole, aligned units of this size.
template <int kUnitBytes>
BRAID_DEVICE bool isAligned(const void* start, uint32_t bytes) {
  return ((static_cast<uint32_t>(reinterpret_cast<uintptr_t>(start)) | bytes) & (kUnitBytes - 1)) == 0;
}

/// Calls `visit` with the widest unsigned type of which a piece under LL is whole, aligned units.
template <class Visit>
BRAID_DEVICE void withUnit(const void* start, int bytes, Visit visit) {
  if (isLikely(isAligned<4>(start, bytes))) return visit(uint32_t{});
  isAligned<2>(start, bytes) ? visit(uint16_t{}) : visit(uint8_t{});
}

/// Reads the run that starts at `tile` of the piece. For `mayOverread`, see readShifted().
template <Protocol kProtocol, int kTiles>
BRAID_DEVICE Run<kTiles> readRun(const std::byte* piece, int pieceBytes, int tile, bool mayOverread = false) {
  using Format = SlotFormat<kProtocol>;
  const std::byte* start = Format::packAt(piece, tile);
  const int bytes = Format::bytesFromPack(pieceBytes - tile * Format::kTilePayload);
  Run<kTiles> packs{};
  if constexpr (kProtocol == Protocol::ll) {
    withUnit(piece, pieceBytes, [&]<class Unit>(Unit) {
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
#pragma unroll
        for (int at = 0; at < Format::kPackBytes; at += sizeof(Unit)) {
          const auto* from = reinterpret_cast<const Unit*>(start + i * Format::kTilePayload + at);
          const uint32_t unit = bytes > i * Format::kTilePayload + at ? __ldcs(from) : 0;
          (at < 4 ? packs[i].x : packs[i].y) |= unit << (at % 4 * 8);
        }
      }
    });
  } else {
    if (!isLikely(isAligned<sizeof(Pack)>(piece, pieceBytes)) && pieceBytes > 0) {
      return readShifted<kProtocol, kTiles>(piece, pieceBytes, tile, mayOverread);
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      if (bytes > i * Format::kTilePayload)
        packs[i] = __ldcs(reinterpret_cast<const Pack*>(start + i * Format::kTilePayload));
    }
  }
  return packs;
}

template <Protocol kProtocol, size_t kTiles>
BRAID_DEVICE void writeRun(std::byte* piece, int pieceBytes, int tile, const Run<kTiles>& packs) {
  using Format = SlotFormat<kProtocol>;
  std::byte* start = Format::packAt(piece, tile);
  const int bytes = Format::bytesFromPack(pieceBytes - tile * Format::kTilePayload);
  if constexpr (kProtocol == Protocol::ll) {
    withUnit(piece, pieceBytes, [&]<class Unit>(Unit) {
#pragma unroll
      for (int i = 0; i < int{kTiles}; ++i) {
#pragma unroll
        for (int at = 0; at < Format::kPackBytes; at += sizeof(Unit)) {
          const auto unit = static_cast<Unit>((at < 4 ? packs[i].x : packs[i].y) >> (at % 4 * 8));
          if (bytes > i * Format::kTilePayload + at)
            __stcs(reinterpret_cast<Unit*>(start + i * Format::kTilePayload + at), unit);
        }
      }
    });
  } else {
    if (!isLikely(isAligned<sizeof(Pack)>(piece, pieceBytes)))
      return writeShifted<kProtocol>(piece, pieceBytes, tile, packs);
#pragma unroll
    for (int i = 0; i < int{kTiles}; ++i) {
      if (bytes > i * Format::kTilePayload) __stcs(reinterpret_cast<Pack*>(start + i * Format::kTilePayload), packs[i]);
    }
  }
}

}  // namespace braid::gpu
