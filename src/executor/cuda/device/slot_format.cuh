// How a warp fills and reads a slot under each protocol. A slot is a row of tiles of 512 bytes; each thread of a warp
// has 16 bytes of a tile, its line, and the payload in that line is its pack.
#pragma once

#include "executor/cuda/device/abort_check.cuh"

namespace braid::gpu {

/// Under LL only x and y hold payload.
using Pack = uint4;

/// Word by word, or the compiler turns a loop of these into an indexed store, and so moves the packs out of registers.
BRAID_DEVICE Pack select(bool first, Pack left, Pack right) {
  return {first ? left.x : right.x, first ? left.y : right.y, first ? left.z : right.z, first ? left.w : right.w};
}

/// A link's slot in the current step, and the piece of a user's buffer that goes with it, if any.
struct alignas(16) End {
  std::byte* slot;
  uint64_t sequence;
  std::byte* user;
  uint32_t bytes;
};

template <Protocol kProtocol>
struct SlotFormat {
  static constexpr bool kFlagged = kProtocol != Protocol::simple;
  static constexpr int kPackBytes = kProtocol == Protocol::ll ? 8 : 16;
  static constexpr int kTilePayload = gpuFormat(kProtocol).payload;
  static constexpr int kTileBytes = gpuFormat(kProtocol).wire;

  /// Under LL128 eight threads store 128 bytes as one, and the last of them stores the flag.
  static BRAID_DEVICE bool holdsFlag() { return kProtocol == Protocol::ll128 && threadInWarp() % 8 == 7; }

  /// The place of the thread's pack in a tile, and the other way round.
  static BRAID_DEVICE int packIndex() {
    return kProtocol == Protocol::ll128 ? threadInWarp() - threadInWarp() / 8 : threadInWarp();
  }
  static BRAID_DEVICE int threadOfPack(int index) { return kProtocol == Protocol::ll128 ? index + index / 7 : index; }

  /// The thread's pack in a payload. These take the tile last, so that it becomes a constant in the instruction.
  template <class Byte>
  static BRAID_DEVICE Byte* packAt(Byte* payload, int tile) {
    return payload + static_cast<unsigned>(packIndex() * kPackBytes) + tile * kTilePayload;
  }

  /// How much of the payload lies from the thread's first pack on.
  static BRAID_DEVICE int bytesFromPack(int bytes) { return holdsFlag() ? 0 : bytes - packIndex() * kPackBytes; }
  static BRAID_DEVICE bool hasPack(int tile, int bytes) { return bytesFromPack(bytes) > tile * kTilePayload; }

  static BRAID_DEVICE bool hasLine(int tile, int bytes) {
    if constexpr (kProtocol == Protocol::ll128)
      return bytes - threadInWarp() / 8 * (7 * kPackBytes) > tile * kTilePayload;
    return hasPack(tile, bytes);
  }

  static BRAID_DEVICE uint4* lineAt(std::byte* slot, int tile) {
    return reinterpret_cast<uint4*>(slot) + static_cast<unsigned>(threadInWarp()) + tile * kWarp;
  }

  /// The warp must be converged, so that the eight threads of an LL128 line make one access.
  static BRAID_DEVICE void store(const End& end, int tile, Pack pack) {
    if constexpr (!kFlagged) {
      __stcg(lineAt(end.slot, tile), pack);
      return;
    }
    uint64_t low = llWord(pack.x, end.sequence);
    uint64_t high = llWord(pack.y, end.sequence);
    if constexpr (kProtocol == Protocol::ll128) {
      low = (uint64_t{pack.y} << 32) | pack.x;
      high = holdsFlag() ? ll128Flag(end.sequence) : (uint64_t{pack.w} << 32) | pack.z;
    }
    storePair(lineAt(end.slot, tile), low, high);
  }

  static BRAID_DEVICE uint4 load(std::byte* slot, int tile) {
    if constexpr (!kFlagged) return __ldcg(lineAt(slot, tile));
    return loadPair(lineAt(slot, tile));
  }

  static BRAID_DEVICE bool checksFlag() { return kProtocol == Protocol::ll || holdsFlag(); }

  /// A line with no payload and this slot's flags.
  static BRAID_DEVICE uint4 fullLine(uint64_t sequence) {
    if constexpr (kProtocol == Protocol::ll) return {0, llFlag(sequence), 0, llFlag(sequence)};
    return {0, 0, static_cast<uint32_t>(ll128Flag(sequence)), static_cast<uint32_t>(ll128Flag(sequence) >> 32)};
  }

  static BRAID_DEVICE uint32_t wrongFlagBits(uint4 line, uint64_t sequence) {
    const uint4 full = fullLine(sequence);
    return (kProtocol == Protocol::ll ? line.y ^ full.y : line.z ^ full.z) | (line.w ^ full.w);
  }

  /// A tile has arrived once this holds in every thread that has a line.
  static BRAID_DEVICE bool isFull(uint4 line, uint64_t sequence) {
    return !checksFlag() || wrongFlagBits(line, sequence) == 0;
  }

  static BRAID_DEVICE Pack packIn(uint4 line) { return kProtocol == Protocol::ll ? Pack{line.x, line.z, 0, 0} : line; }

  /// Repeats `look`, which loads lines and says whether all are full, until they are or the rank stops.
  template <class Look>
  static BRAID_DEVICE bool await(AbortCheck& abortCheck, int sender, Look look) {
    if constexpr (!kFlagged) {
      look();
    } else {
      for (LineWait wait(abortCheck, sender); !__all_sync(kFullMask, look());) {
        if (__any_sync(kFullMask, wait.givesUp())) return false;
      }
    }
    return true;
  }
};

}  // namespace braid::gpu
