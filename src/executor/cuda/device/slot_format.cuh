// Where payload and flags lie in a slot under each protocol. A slot's area is a row of tiles of 512 bytes, and a warp
// moves a tile with one 16-byte access a thread. A thread's 16 bytes are its vector, and the payload in them its pack.
//
//            thread 0                   thread 1         ...   thread 7       payload in a tile
//   LL       | 4 B, flag, 4 B, flag |   | the same |           | the same |   256 B
//   LL128    | 16 B                 |   | 16 B     |           | flag     |   448 B; eight threads store a 128-byte
//   line Simple   | 16 B                 |   | 16 B     |           | 16 B     |   512 B
#pragma once

#include "executor/cuda/device/instructions.cuh"

namespace braid::gpu {

/// Under LL only x and y hold payload.
using Pack = uint4;
/// A thread's packs in a run, which is some consecutive tiles.
template <size_t kTiles>
using Run = std::array<Pack, kTiles>;
/// A run from each of several sources, indexed by tile and then by source.
template <size_t kSources, size_t kTiles>
using Operands = std::array<std::array<Pack, kSources>, kTiles>;

/// It goes word by word. Otherwise the compiler turns a loop of these into an indexed store, which moves the packs out
/// of registers.
BRAID_DEVICE Pack select(bool first, Pack left, Pack right) {
  return {first ? left.x : right.x, first ? left.y : right.y, first ? left.z : right.z, first ? left.w : right.w};
}

/// What a worker warp needs to know of a slot.
struct alignas(16) Slot {
  std::byte* area;  ///< The protocol's part of the slot; null if the link is not used.
  uint64_t sequence;
};

template <Protocol kProtocol>
struct SlotFormat {
  static constexpr bool kFlagged = kProtocol != Protocol::simple;
  static constexpr int kPackBytes = kProtocol == Protocol::ll ? 8 : 16;
  static constexpr int kTilePayload = gpuFormat(kProtocol).payload;
  static constexpr int kTileBytes = gpuFormat(kProtocol).wire;

  /// Whether the thread has LL128's flag in place of a pack.
  static BRAID_DEVICE bool holdsFlag() { return kProtocol == Protocol::ll128 && threadInWarp() % 8 == 7; }

  /// The index of the thread's pack in a tile's payload.
  static BRAID_DEVICE int packIndex() {
    return kProtocol == Protocol::ll128 ? threadInWarp() - threadInWarp() / 8 : threadInWarp();
  }
  static BRAID_DEVICE int threadOfPack(int index) { return kProtocol == Protocol::ll128 ? index + index / 7 : index; }

  /// The address of the thread's pack in plain payload. The tile is added last, so that it becomes a constant offset in
  /// the load or store.
  template <class Byte>
  static BRAID_DEVICE Byte* packAt(Byte* payload, int tile) {
    return payload + static_cast<unsigned>(packIndex() * kPackBytes) + tile * kTilePayload;
  }

  /// How much of a payload of `bytes` lies from the thread's first pack on.
  static BRAID_DEVICE int bytesFromPack(int bytes) { return holdsFlag() ? 0 : bytes - packIndex() * kPackBytes; }
  static BRAID_DEVICE bool hasPack(int tile, int bytes) { return bytesFromPack(bytes) > tile * kTilePayload; }

  /// Whether the thread's vector is stored. Under LL128 a 128-byte line is stored whole if it has any payload.
  static BRAID_DEVICE bool hasVector(int tile, int bytes) {
    if constexpr (kProtocol == Protocol::ll128)
      return bytes - threadInWarp() / 8 * (7 * kPackBytes) > tile * kTilePayload;
    return hasPack(tile, bytes);
  }

  /// The warp must be converged, so that the eight threads of an LL128 line make one access.
  static BRAID_DEVICE void store(Slot slot, int tile, Pack pack) {
    if constexpr (!kFlagged) return __stcg(vectorAt(slot, tile), pack);
    uint64_t low = llWord(pack.x, slot.sequence);
    uint64_t high = llWord(pack.y, slot.sequence);
    if constexpr (kProtocol == Protocol::ll128) {
      low = (uint64_t{pack.y} << 32) | pack.x;
      high = holdsFlag() ? ll128Flag(slot.sequence) : (uint64_t{pack.w} << 32) | pack.z;
    }
    storePair(vectorAt(slot, tile), low, high);
  }

  static BRAID_DEVICE uint4 load(Slot slot, int tile) {
    return kFlagged ? loadPair(vectorAt(slot, tile)) : __ldcg(vectorAt(slot, tile));
  }

  static BRAID_DEVICE bool checksFlag() { return kProtocol == Protocol::ll || holdsFlag(); }

  /// A vector with no payload and this slot's flags.
  static BRAID_DEVICE uint4 flagsOnly(uint64_t sequence) {
    if constexpr (!kFlagged) return {};
    if constexpr (kProtocol == Protocol::ll) return {0, llFlag(sequence), 0, llFlag(sequence)};
    return {0, 0, static_cast<uint32_t>(ll128Flag(sequence)), static_cast<uint32_t>(ll128Flag(sequence) >> 32)};
  }

  /// Zero if the vector has this slot's flags. It means something only in a thread that checksFlag().
  static BRAID_DEVICE uint32_t wrongFlagBits(uint4 vector, uint64_t sequence) {
    const uint4 flags = flagsOnly(sequence);
    return (kProtocol == Protocol::ll ? vector.y ^ flags.y : vector.z ^ flags.z) | (vector.w ^ flags.w);
  }

  static BRAID_DEVICE Pack packIn(uint4 vector) {
    return kProtocol == Protocol::ll ? Pack{vector.x, vector.z, 0, 0} : vector;
  }

  /// The part of the slot from this tile on.
  static BRAID_DEVICE Slot from(Slot slot, int tile) {
    return {slot.area + static_cast<unsigned>(tile * kTileBytes), slot.sequence};
  }

 private:
  static BRAID_DEVICE uint4* vectorAt(Slot slot, int tile) {
    return reinterpret_cast<uint4*>(slot.area) + static_cast<unsigned>(threadInWarp()) + tile * kWarp;
  }
};

static_assert(SlotFormat<Protocol::ll>::kTilePayload == kLlTilePayload);

}  // namespace braid::gpu
