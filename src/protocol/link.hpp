// A link is a one-way FIFO of slots. Slots are numbered by a 64-bit sequence that is never reset, and the receiver
// returns credits by storing how many it has freed.
//
// A slot has a header and an area for each protocol, so a byte never changes its role and old payload cannot pass for a
// flag. The header holds a flag and the digest of the sender's call, which the receiver compares with its own.
//
//   LL      each 8-byte word is 4 bytes of payload and a 4-byte flag; no fence
//   LL128   each line (128 bytes on a GPU, a cache line on a CPU) ends in a flag; no fence on a GPU
//   Simple  plain payload, then a fence, then the header
#pragma once

#include "plan/task.hpp"
#include "protocol/atomics.hpp"

namespace braid {

/// The unit in which a protocol fills a slot: its bytes of payload, and its bytes in the slot, flags included.
struct LineFormat {
  uint32_t payload;
  uint32_t wire;
};

/// On a GPU the unit is a tile, which is what a warp moves with one 16-byte access a thread.
BRAID_PORTABLE constexpr LineFormat gpuFormat(Protocol protocol) {
  if (protocol == Protocol::simple) return {512, 512};
  return {protocol == Protocol::ll ? 256U : 448U, 512};
}

constexpr LineFormat cpuFormat(Protocol protocol) {
  if (protocol == Protocol::simple) return {64, 64};
  return protocol == Protocol::ll ? LineFormat{4, 8} : LineFormat{56, 64};
}

BRAID_PORTABLE uint32_t llFlag(uint64_t sequence) { return static_cast<uint32_t>(sequence + 1); }
BRAID_PORTABLE uint64_t ll128Flag(uint64_t sequence) { return sequence | (uint64_t{1} << 63); }
BRAID_PORTABLE uint64_t llWord(uint32_t payload, uint64_t sequence) {
  return (uint64_t{llFlag(sequence)} << 32) | payload;
}

constexpr int kHeaderFlagBits = 8;

/// Every use of a slot rewrites its header, so a few bits of the sequence tell one use from the one before. A send's
/// digest is its size.
BRAID_PORTABLE uint64_t headerWord(uint64_t sequence, uint64_t digest) {
  return (digest << kHeaderFlagBits) | 0x80 | (sequence & 0x7f);
}
BRAID_PORTABLE bool hasArrived(uint64_t header, uint64_t sequence) {
  return static_cast<uint8_t>(header) == static_cast<uint8_t>(headerWord(sequence, 0));
}

BRAID_PORTABLE uint64_t fillingWord(Protocol protocol, uint32_t payloadBytes) {
  return (uint64_t{indexOf(protocol)} << 32) | payloadBytes;
}

/// One rank's end of a link.
struct alignas(16) Link {
  std::byte* lines = nullptr;  ///< Headers, each followed by its slot's LL and LL128 areas.
  std::byte* bulk = nullptr;   ///< The Simple areas.
  uint64_t* credit = nullptr;
  uint64_t sequence = 0;    ///< Of the next slot.
  uint64_t creditSeen = 0;  ///< The sender's last reading of `credit`.
  uint32_t lineStride = 0;
  uint32_t bulkStride = 0;
  uint32_t ll128Offset = 0;
  uint16_t llOffset = 0;
  int16_t peer = -1;
  uint8_t slots = 0;
  /// A fan that is stored once has one copy for all its links. These are false for all but the link that writes it.
  bool writesLines = true;
  bool writesBulk = true;
  /// Whether a proxy carries the slots to another host. The sender then stores filling(), and fences, before each
  /// header.
  bool isNetwork = false;
  /// How many slots of swaps (see BlockTransfer) have gone over the link; it wraps. A swap's receive takes a slot only
  /// while this count is behind that of the link to the same peer.
  uint32_t swappedSlots = 0;

  [[nodiscard]] BRAID_PORTABLE uint32_t slot() const { return static_cast<uint32_t>(sequence) & (slots - 1); }
  [[nodiscard]] BRAID_PORTABLE std::byte* slotLines() const { return lines + static_cast<size_t>(slot() * lineStride); }
  [[nodiscard]] BRAID_PORTABLE uint64_t* header() const { return reinterpret_cast<uint64_t*>(slotLines()); }

  /// Tells the proxy how much of a network link's slot is used; see fillingWord().
  [[nodiscard]] BRAID_PORTABLE uint64_t* filling() const { return header() + 1; }

  [[nodiscard]] BRAID_PORTABLE std::byte* area(Protocol protocol) const {
    if (protocol == Protocol::simple) return bulk + static_cast<size_t>(slot() * bulkStride);
    return slotLines() + (protocol == Protocol::ll ? llOffset : ll128Offset);
  }

  [[nodiscard]] BRAID_PORTABLE bool writes(Protocol protocol) const {
    return protocol == Protocol::simple ? writesBulk : writesLines;
  }

  [[nodiscard]] BRAID_PORTABLE bool hasRoom() const { return sequence - creditSeen < slots; }

  /// Takes a reading of `credit` that may be stale. Until the first credit the word is zero, whatever number the
  /// sequence started at, so a value that is not within a link's length of the last one is ignored.
  BRAID_PORTABLE void noteCredit(uint64_t seen) {
    if (seen - creditSeen <= slots) creditSeen = seen;
  }

  /// LL's flags have 32 bits, so a word left alone for 2^32 slots would pass for new. In a short window before each
  /// multiple of 2^31, the sender gives every word of each slot a recent flag, whatever protocol the slot then carries.
  [[nodiscard]] BRAID_PORTABLE bool isDueForCleaning() const {
    return ((static_cast<uint32_t>(sequence) + 2 * slots) & 0x7fffffff) < slots;
  }

  BRAID_PORTABLE void cleanIfDue() const {
    if (!isDueForCleaning() || !writesLines) return;
    auto* words = reinterpret_cast<uint64_t*>(area(Protocol::ll));
    for (uint32_t i = 0; i < (ll128Offset - llOffset) / sizeof(uint64_t); ++i) {
      storeRelaxed(words[i], llWord(0, sequence - 1));
    }
  }
};

}  // namespace braid
