// One end of a link, as the thread that waits on it and signals on it sees it.
#pragma once

#include "executor/cuda/device/abort_check.cuh"

namespace braid::gpu {

/// After a barrier, one thread's fence orders the stores of all the data warps.
BRAID_DEVICE void fenceData() { cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system); }

BRAID_DEVICE void fenceBlock() { cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_block); }

/// A store that tells a peer of a filled or a freed slot.
struct Signal {
  uint64_t* word;  ///< Null if there is nothing to tell.
  uint64_t value;
  uint64_t filling;
  bool isNetwork;

  /// Returns whether post() needs fenceData() first. A credit never does: it follows a barrier, which the data warps
  /// reach only after storing what they loaded from the slot.
  [[nodiscard]] BRAID_DEVICE bool prepareHeader(Protocol protocol) const {
    if (isNetwork) storeRelaxed(word[1], filling);
    return isNetwork || (word != nullptr && protocol == Protocol::simple);
  }

  BRAID_DEVICE void post() const {
    if (word != nullptr) storeRelaxed(*word, value);
  }

  BRAID_DEVICE void postHeader(Protocol protocol) const {
    if (prepareHeader(protocol)) fenceData();
    post();
  }
};

/// The call that a wait belongs to. A send or receive has the number 0, and its size for a digest.
using Caller = CallDigest;

enum class Look : uint8_t { ready, waiting, faulted };

/// Repeats `look(thorough)` until it is ready, or else stops the sentinel. Returns whether it was ready.
template <class LookOnce>
BRAID_DEVICE bool awaitPeer(AbortCheck& abortCheck, LookOnce look) {
  ControlPollInterval interval;
  for (bool thorough = false;; thorough = interval.isDue()) {
    const Look found = look(thorough);
    if (found == Look::ready) return true;
    if (found == Look::faulted || (thorough && mustStop(abortCheck.rank))) abortCheck.stop();
    if (abortCheck.hasStopped()) return false;
  }
}

/// Call it after each look at the credit. A lasting wait is added in parts, so that it shows while it lasts.
BRAID_DEVICE void timeCreditWait(DeviceState& device, const Link& link, bool thorough, uint64_t& blockedSince) {
  const bool hasRoom = link.hasRoom();
  if (blockedSince == 0 ? hasRoom : !hasRoom && !thorough) return;
  const uint64_t now = nanoseconds();
  if (blockedSince != 0) addInPassing(device.sent[link.peer].creditWaitNanoseconds, now - blockedSince);
  blockedSince = hasRoom ? 0 : now;
}

/// For one slot.
struct LinkEnd {
  Link link;  ///< A copy, at that slot.
  bool sends;
  uint32_t bytes = 0;  ///< Of payload in the slot; a receiver need not know.
  uint64_t blockedSince = 0;

  [[nodiscard]] BRAID_DEVICE bool exists() const { return link.peer >= 0; }

  /// Looks once for room or for the header. With `thorough`, the host learns of the wait, and a departed peer is a
  /// fault.
  template <bool kAcquire>
  BRAID_DEVICE Look look(const RankState& rank, const Caller& caller, bool thorough) {
    if (sends && link.hasRoom()) return Look::ready;
    const bool left = thorough && rank.status->hasDeparted(link.peer);
    const uint64_t& word = sends ? *link.credit : *link.header();
    const uint64_t seen = kAcquire ? loadAcquire(word) : loadRelaxed(word);
    const uint64_t expected = headerWord(link.sequence, caller.digest);
    if (sends) {
      link.creditSeen = seen;
      timeCreditWait(*rank.device, link, thorough, blockedSince);
    }
    if (sends ? link.hasRoom() : seen == expected) return Look::ready;
    const bool differs = !sends && hasArrived(seen, link.sequence);
    if (!differs && !left) {
      if (thorough) rank.status->noteWait(link, sends, caller.calls);
      return Look::waiting;
    }
    raiseFault(rank, {caller.calls, expected, seen, link.peer, differs ? FaultKind::mismatch : FaultKind::peerLeft});
    return Look::faulted;
  }

  /// Flagged lines order themselves, so only Simple needs to acquire.
  template <Protocol kProtocol>
  BRAID_DEVICE void await(AbortCheck& abortCheck, const Caller& caller) {
    if (!exists()) return;
    const auto once = [&](bool thorough) {
      return look<kProtocol == Protocol::simple>(abortCheck.rank, caller, thorough);
    };
    if (awaitPeer(abortCheck, once) && sends) link.cleanIfDue();
  }

  /// Moves the link that this is a copy of on to its next slot.
  BRAID_DEVICE void advance(Link* home) const {
    if (!exists()) return;
    home->sequence = link.sequence + 1;
    home->creditSeen = link.creditSeen;
  }

  BRAID_DEVICE void countBytes(DeviceState& device) const {
    if (sends && exists()) addInPassing(device.sent[link.peer].bytes, bytes);
  }

  [[nodiscard]] BRAID_DEVICE Signal signal(const Caller& caller, Protocol protocol) const {
    if (!exists()) return {};
    if (!sends) return {link.credit, link.sequence + 1};
    return {link.header(), headerWord(link.sequence, caller.digest), fillingWord(protocol, bytes), link.isNetwork};
  }
};

}  // namespace braid::gpu
