// A slot's life cycle, as the control thread at one end of a link goes through it. The kernels differ in when
// they take each of these four steps, and the Ring kernel polls and advances 32 slots at once:
//
//                sender                                 receiver
//   await()      wait for a credit: the slot is free    wait for the header, and compare its digest with the own call's
//   slot()       worker warps store the payload         worker warps load the payload
//   signal()     store the header                       store a credit
//   advance()    go on to the link's next slot          the same
//
// Under LL and LL128 the payload carries its own flags, so the receiver's workers need not wait for the header.
#pragma once

#include "executor/cuda/device/link_delay.cuh"
#include "executor/cuda/device/runner.cuh"
#include "executor/cuda/device/slot_format.cuh"

namespace braid::gpu {

/// A release fence at system scope. After a barrier, one thread's fence orders the stores of all the worker warps.
BRAID_DEVICE void fenceData() { cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system); }

BRAID_DEVICE void fenceBlock() { cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_block); }

/// The store of a header or a credit, which tells a peer of a filled or a freed slot.
struct Signal {
  uint64_t* word;  ///< Null if there is nothing to tell.
  uint64_t value;
  uint64_t filling;  ///< For the proxy; see fillingWord().
  bool isNetwork;

  /// Returns whether post() needs fenceData() first. A credit never does: it follows a barrier, which the worker warps
  /// reach only after storing what they loaded from the slot.
  [[nodiscard]] BRAID_DEVICE bool prepareHeader(Protocol protocol) const {
    if (isNetwork) storeRelaxed(word[1], filling);
    return isNetwork || (word != nullptr && protocol == Protocol::simple);
  }

  BRAID_DEVICE void post() const {
    if constexpr (kDelaysLinks) {
      if (word != nullptr && !isNetwork) stamp(word, value);
    }
    if (word != nullptr) storeRelaxed(*word, value);
  }

  BRAID_DEVICE void postHeader(Protocol protocol) const {
    if (prepareHeader(protocol)) fenceData();
    post();
  }
};

enum class Poll : uint8_t { ready, waiting, faulted };

/// A control thread's spin loop. It repeats `poll(checksHost)` until that is ready, and returns true, or until the rank
/// stops. `checksHost` is true once in each poll interval.
template <class PollOnce>
BRAID_DEVICE bool awaitPeer(AbortCheck& abortCheck, PollOnce poll) {
  ControlPollInterval interval;
  for (bool checksHost = false;; checksHost = interval.isDue()) {
    const Poll found = poll(checksHost);
    if (found == Poll::ready) return true;
    if (found == Poll::faulted || (checksHost && mustStop(abortCheck.rank))) abortCheck.stop();
    if (abortCheck.hasStopped()) return false;
  }
}

/// The rank's tables by peer, as the specialised kernels reach them. Those never run with LargeTables.
struct FixedTables {
  static BRAID_DEVICE HostPage& peers(const RankState& rank) { return *rank.status; }
  static BRAID_DEVICE SentToPeer& sentTo(DeviceState& device, int peer) { return device.sent[peer]; }
};

/// The same, in a communicator of any size.
struct AnyTables {
  bool isLarge = false;

  [[nodiscard]] BRAID_DEVICE PeerStatus peers(const RankState& rank) const {
    return isLarge ? rank.device->large.peers : PeerStatus{rank.status->departedGpus, rank.status->waits};
  }
  [[nodiscard]] BRAID_DEVICE SentToPeer& sentTo(DeviceState& device, int peer) const {
    return isLarge ? device.large.sent[peer] : device.sent[peer];
  }
};

/// One end of a link, at one of its slots. In its functions `call` is the call that the slot belongs to; a send or
/// receive has the number 0, and its size for a digest.
struct LinkEnd {
  Link link;  ///< A copy in registers.
  Link* home = nullptr;
  bool sends = false;
  uint32_t bytes = 0;  ///< Of payload in the slot. A receiver need not set it.
  uint64_t blockedSince = 0;

  /// With a null `home` it does not exist, and its functions do nothing.
  static BRAID_DEVICE LinkEnd of(Link* home, bool sends, uint32_t bytes = 0) {
    return {home != nullptr ? *home : Link{}, home, sends, bytes};
  }

  [[nodiscard]] BRAID_DEVICE bool exists() const { return link.peer >= 0; }

  /// Looks once for a credit or for the header. With `checksHost` it also tells the host of the wait, and raises a
  /// fault if the peer has left. A header may have any of `kOptionalBits`.
  template <bool kAcquire, uint64_t kOptionalBits = 0, class Tables = FixedTables>
  BRAID_DEVICE Poll poll(const RankState& rank, const CallDigest& call, bool checksHost, Tables tables = {}) {
    if (sends && link.hasRoom()) return Poll::ready;
    // This is read first, since all that a peer sent is visible once its departure is.
    const bool left = checksHost && tables.peers(rank).hasDeparted(link.peer);
    const uint64_t& word = sends ? *link.credit : *link.header();
    uint64_t seen = kAcquire ? loadAcquire(word) : loadRelaxed(word);
    if constexpr (kDelaysLinks) {
      // What a departed peer has sent must not pass for lost.
      if (!left) seen = sends ? delayedCredit(*rank.device, link, seen) : delayedHeader(*rank.device, link, seen);
    }
    const uint64_t expected = headerWord(link.sequence, call.digest);
    if (sends) {
      link.creditSeen = seen;
      timeCreditWait(*rank.device, checksHost, tables);
    }
    if (sends ? link.hasRoom() : (seen | kOptionalBits) == (expected | kOptionalBits)) return Poll::ready;
    const bool differs = !sends && hasArrived(seen, link.sequence);
    if (!differs && !left) {
      if (checksHost) tables.peers(rank).noteWait(link, sends, call.calls);
      return Poll::waiting;
    }
    raiseFault(rank, {call.calls, expected, seen, link.peer, differs ? FaultKind::mismatch : FaultKind::peerLeft});
    return Poll::faulted;
  }

  /// Waits until poll() is ready. A sender then also refreshes the slot's LL flags if they are about to wrap; see
  /// Link::isDueForCleaning(). Only Simple needs to acquire: under the other protocols each flag arrives in one store
  /// with its payload.
  template <Protocol kProtocol, class Tables = FixedTables>
  BRAID_DEVICE void await(AbortCheck& abortCheck, const CallDigest& call, Tables tables = {}) {
    if (!exists()) return;
    blockedSince = 0;  // It is 0 already, but saying so frees its registers between waits.
    const auto once = [&](bool checksHost) {
      return poll<kProtocol == Protocol::simple>(abortCheck.rank, call, checksHost, tables);
    };
    if (awaitPeer(abortCheck, once) && sends) link.cleanIfDue();
  }

  /// Whether await() has anything to do for a sender, going by the last credit that it saw. It is written without
  /// branches, which would split the warp on every call's critical path.
  [[nodiscard]] BRAID_DEVICE bool needsRoom() const {
    return (int{sends} & int{exists()} & (int{!link.hasRoom()} | int{link.isDueForCleaning()})) != 0;
  }

  [[nodiscard]] BRAID_DEVICE Slot slot(Protocol protocol) const {
    return {exists() ? link.area(protocol) : nullptr, link.sequence};
  }

  [[nodiscard]] BRAID_DEVICE Signal signal(const CallDigest& call, Protocol protocol) const {
    if (!exists()) return {};
    if (!sends) return {link.credit, link.sequence + 1};
    return {link.header(), headerWord(link.sequence, call.digest), fillingWord(protocol, bytes), link.isNetwork};
  }

  /// Moves the link in memory on to the slot after this one. The copy stays where it is.
  BRAID_DEVICE void advance() const {
    if (!exists()) return;
    home->sequence = link.sequence + 1;
    home->creditSeen = link.creditSeen;
  }

  // These two keep the figures that `braid status` shows.
  template <class Tables = FixedTables>
  BRAID_DEVICE void countBytes(DeviceState& device, Tables tables = {}) const {
    if (sends && exists()) addWithoutWaiting(tables.sentTo(device, link.peer).bytes, bytes);
  }

  /// Call it after each read of the credit. A lasting wait is added in parts, so that it shows while it lasts.
  template <class Tables = FixedTables>
  BRAID_DEVICE void timeCreditWait(DeviceState& device, bool checksHost, Tables tables = {}) {
    const bool hasRoom = link.hasRoom();
    if (blockedSince == 0 ? hasRoom : !hasRoom && !checksHost) return;
    const uint64_t now = nanoseconds();
    if (blockedSince != 0)
      addWithoutWaiting(tables.sentTo(device, link.peer).creditWaitNanoseconds, now - blockedSince);
    blockedSince = hasRoom ? 0 : now;
  }
};

/// The usual layout of a control warp: threads 0 to 15 each send on one port, and threads 16 to 31 each receive on one.
struct ControlThread {
  static BRAID_DEVICE bool sends() { return threadInWarp() < kMaxDirectGpuRanks; }
  static BRAID_DEVICE int port() { return threadInWarp() % kMaxDirectGpuRanks; }

  /// `firstPort` counts among all the ports of the channel.
  static BRAID_DEVICE Link* linkIn(ChannelState& channel, int firstPort) {
    return &channel.links[firstPort + port()][indexOf(sends() ? Direction::out : Direction::in)];
  }

  /// The thread's link in a shot of a direct round, on the block's channel; null if the shot does not use it.
  static BRAID_DEVICE Link* linkIn(const ResolvedCall& call, uint32_t channel, int shot) {
    if ((call.round.shots[shot].links >> threadInWarp() & 1) == 0) return nullptr;
    return linkIn(call.rank.device->channels[channel], call.firstPorts[shot]);
  }
};

}  // namespace braid::gpu
