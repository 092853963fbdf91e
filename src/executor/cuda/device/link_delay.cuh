// For tests of the links' windows: under BRAID_LOCAL_DELAY, each header and credit within a host counts as not yet
// there for a set time, as if it had crossed a longer wire. Its writer does not wait. It leaves the time of the store
// in the word's own cache line, and the reader ignores the word until the delay has passed since then.
//
// Only a build with BRAID_DELAYS_LINKS has this code. The stamps are relaxed and publish nothing: one that is missed or
// stale only changes how long a word is held back. Both ends must read one clock, and so be on one GPU.
#pragma once

#include "executor/cuda/device/instructions.cuh"

namespace braid::gpu {

#ifdef BRAID_DELAYS_LINKS
constexpr bool kDelaysLinks = true;
#else
constexpr bool kDelaysLinks = false;
#endif

/// The stamp for one value of a header or a credit. Both values count slots in their low bits, and a link has at most
/// 16 slots. The stamps follow the line's first two words.
BRAID_DEVICE uint32_t& stampOf(uint64_t* word, uint64_t value) {
  return reinterpret_cast<uint32_t*>(word + 2)[value % 16];
}

BRAID_DEVICE uint32_t stampNow() { return static_cast<uint32_t>(nanoseconds() / kDelayTickNanoseconds); }

/// Call it just before storing `value` in the header or the credit of a link within the host.
BRAID_DEVICE void stamp(uint64_t* word, uint64_t value) { storeRelaxed(stampOf(word, value), stampNow()); }

BRAID_DEVICE bool isHeldBack(const DeviceState& device, uint64_t* word, uint64_t value) {
  const uint32_t stamped = loadRelaxed(stampOf(word, value));
  return stampNow() - stamped < device.linkDelayTicks;
}

/// What counts of the reading `seen` of a link's header: that, or 0 while it is held back.
BRAID_DEVICE uint64_t delayedHeader(const DeviceState& device, const Link& link, uint64_t seen) {
  const bool isDelayed = device.linkDelayTicks != 0 && !link.isNetwork && hasArrived(seen, link.sequence);
  return isDelayed && isHeldBack(device, link.header(), seen) ? 0 : seen;
}

/// What counts of the reading `seen` of a link's credit: the freed slots up to the first that is held back.
BRAID_DEVICE uint64_t delayedCredit(const DeviceState& device, const Link& link, uint64_t seen) {
  if (device.linkDelayTicks == 0 || link.isNetwork || seen - link.creditSeen > link.slots) return seen;
  uint64_t freed = link.creditSeen;
  while (freed != seen && !isHeldBack(device, link.credit, freed + 1)) ++freed;
  return freed;
}

}  // namespace braid::gpu
