// What a rank's host and its executor tell each other while calls run. For a GPU it lies in mapped host memory, so
// neither side needs a CUDA call, which could block behind a spinning kernel.
#pragma once

#include <array>
#include <cstring>
#include <span>

#include "algorithm/resolve.hpp"
#include "protocol/link.hpp"

namespace braid {

enum class FaultKind : uint8_t { none, mismatch, peerLeft, oneSidedPeerLeft, putOutlivedWindow };

/// Why a wait gave up.
struct Fault {
  uint64_t call = 0;  ///< The collective's number, or 0 for a send or receive.
  uint64_t expectedHeader = 0;
  uint64_t header = 0;
  int32_t peer = 0;
  FaultKind kind = FaultKind::none;
};

struct alignas(16) LoggedCall {
  uint64_t number = 0;  ///< Collectives count from 1 on each communicator, graph replays included.
  Signature signature;
};

/// The count of the collectives that a rank has run, and a digest of all their signatures. Slots' headers carry the
/// digest. Since it covers every call so far, two ranks that differed in a call in which they exchanged no data still
/// find out, with the next slot between them.
struct alignas(16) CallDigest {
  uint64_t calls = 0;
  uint64_t digest = 0;

  /// With one more call, whose signature has this hash.
  [[nodiscard]] BRAID_PORTABLE CallDigest then(uint64_t hash) const {
    return {calls + 1, (digest + hash) * 0x9e3779b97f4a7c15};
  }
};

struct Status {
  static constexpr size_t kLogSize = 256;
  static constexpr size_t kSignatureWords = sizeof(Signature) / sizeof(uint64_t);
  /// Marks a word of PeerStatus::waits that holds a link's sequence in place of a collective's number.
  static constexpr uint64_t kTransferWait = uint64_t{1} << 63;
  /// The upper half of such a word in a one-sided call. A link would need 2^61 slots to come to that sequence.
  static constexpr uint64_t kOneSidedWait = kTransferWait | (uint64_t{0x2aaaaaaa} << 32);
  static constexpr int kParkedPeerBits = 16;

  // The host writes these.
  uint32_t abort = 0;
  std::array<uint32_t, kFixedTableRanks / 32> departedGpus{};  ///< PeerStatus::departed, in a GPU's fixed tables.

  // The executor writes these.
  alignas(128) uint32_t hasFault = 0;  ///< Stored with release, after `fault`.
  Fault fault;
  alignas(128) std::array<LoggedCall, kLogSize> log{};
  /// The collective for which a stream waits with no kernel running, or 0.
  uint64_t parkedCall = 0;
  /// The receive for which a stream waits with no kernel running, or 0: one more than its peer in the low bits, and
  /// above them its link's sequence.
  uint64_t parkedReceive = 0;

  BRAID_PORTABLE void logCall(uint64_t number, const Signature& signature) {
    LoggedCall& entry = log[number % kLogSize];
#ifdef __CUDA_ARCH__
    entry = {number, signature};
#else
    auto* words = reinterpret_cast<uint64_t*>(&entry.signature);
    const auto* given = reinterpret_cast<const std::byte*>(&signature);
    for (size_t i = 0; i < kSignatureWords; ++i) {
      uint64_t word = 0;
      std::memcpy(&word, given + i * sizeof word, sizeof word);
      // Release, so that a reader of this word also sees the previous call's number; see CallLog::find().
      storeRelease(words[i], word);
    }
    storeRelease(entry.number, number);
#endif
  }

  /// A word of PeerStatus::waits. `call` is 0 for a send or receive.
  static BRAID_PORTABLE uint64_t waitWord(const Link& link, uint64_t call) {
    return call != 0 ? call : kTransferWait | link.sequence;
  }

  /// The same for a wait for a signal, or for a put to land. `number` tells it from the wait before.
  static BRAID_PORTABLE uint64_t oneSidedWaitWord(uint32_t number) { return kOneSidedWait | number; }

  BRAID_PORTABLE void parkReceive(const Link& link) {
    storeRelaxed(parkedReceive, (link.sequence << kParkedPeerBits) | static_cast<uint64_t>(link.peer + 1));
  }

  BRAID_PORTABLE void report(const Fault& found) {
    fault = found;
    storeRelease(hasFault, 1U);
  }
};

/// The part of a rank's status that has an entry for each peer. The executor owns the memory.
struct PeerStatus {
  /// The call in which the rank waits for a peer: first for its data, then for its credits.
  using Waits = std::array<uint64_t, 2>;

  std::span<uint32_t> departed;  ///< A bit for each rank. Only the host writes them.
  std::span<Waits> waits;        ///< The host clears each word that it reads, and a lasting wait sets it again.

  /// All that a departed rank sent is visible once this is true.
  [[nodiscard]] BRAID_PORTABLE bool hasDeparted(int rank) const {
    return ((loadAcquire(departed[rank / 32]) >> (rank % 32)) & 1) != 0;
  }

  /// One thread at a time may call it.
  void noteDeparture(int rank) const {
    uint32_t& word = departed[rank / 32];
    storeRelease(word, loadRelaxed(word) | (1U << (rank % 32)));
  }

  /// A wait calls it each time that it looks for aborts.
  BRAID_PORTABLE void noteWait(const Link& link, bool forCredit, uint64_t call) const {
    storeRelaxed(waits[link.peer][forCredit ? 1 : 0], Status::waitWord(link, call));
  }
};

}  // namespace braid
