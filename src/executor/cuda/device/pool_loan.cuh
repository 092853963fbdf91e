// A control thread's side of the pools that lend long sends their slots (protocol/slot_pool.hpp).
#pragma once

#include "executor/cuda/device/abort_check.cuh"
#include "protocol/slot_pool.hpp"

namespace braid::gpu {

/// Takes one end of one send through its loan. `link` is at the send's next slot.
class Borrower {
 public:
  BRAID_DEVICE Borrower(DeviceState& device, const Link& link, bool sends, PoolLoan& loan)
      : pool_(device.pools[PoolState::indexFor(link.isNetwork, sends)]), link_(link), sends_(sends), loan_(loan) {}

  /// Call it for each slot, once that is ready, until the loan has chunks. `round` counts the send's earlier slots.
  BRAID_DEVICE void negotiate(uint64_t round, const Transfer& transfer) const {
    bool hasBegun = false;
    if (!sends_ && loan_.memory != nullptr) {
      hasBegun = (loadRelaxed(*link_.header()) & kPooledHeaderBit) != 0;
    } else if (round < kEagerRounds || round % kRoundsBetweenTries == 0) {
      hasBegun = sends_ && round > 0 && accept(link_.sequence - round);
      if (!sends_ && transfer.rounds - round > 2U * link_.slots) grant(link_.sequence - round);
    }
    if (hasBegun) loan_.chunks = pool_.size.slotBytes(link_.slots) / transfer.chunk;
  }

  [[nodiscard]] BRAID_DEVICE std::byte* area() const { return pooledArea(loan_.memory, pool_.size, link_); }

  /// Call it after the send's last slot. A proxy may still be reading a sender's buffer.
  BRAID_DEVICE void giveBack() const {
    if (loan_.buffer >= 0 && sends_) pool_.lastUses[loan_.buffer] = {link_.credit, link_.sequence};
    if (loan_.buffer >= 0) release(loan_.buffer);
    loan_ = {};
  }

 private:
  /// Each try costs a load, so a send that has got no buffer at first tries only now and then.
  static constexpr uint64_t kEagerRounds = 32;
  static constexpr uint64_t kRoundsBetweenTries = 8;

  /// Like a credit, a grant needs no fence: the workers have stored all that they loaded from the buffer.
  BRAID_DEVICE void grant(uint64_t firstSequence) const {
    if (!take()) return;
    const auto place = link_.isNetwork ? loan_.buffer + 1 : (loan_.memory - link_.bulk) / Grant::kPlaceBytes;
    storeRelaxed(Grant::wordOf(link_), Grant::of(firstSequence, static_cast<uint32_t>(place)).word);
  }

  BRAID_DEVICE bool accept(uint64_t firstSequence) const {
    const Grant seen{loadRelaxed(Grant::wordOf(link_))};
    if (!seen.isFor(firstSequence)) return false;
    if (link_.isNetwork) return take();
    loan_.memory = link_.bulk + size_t{seen.place()} * Grant::kPlaceBytes;
    return true;
  }

  /// Tries one free buffer. The search starts at a different one each time, so that links seldom try the same.
  BRAID_DEVICE bool take() const {
    const OnDevice<uint64_t> taken(pool_.taken);
    const uint64_t free = ~taken.load(cuda::memory_order_relaxed) & (~uint64_t{0} >> (64 - pool_.size.buffers));
    if (free == 0) return false;
    const uint32_t start = (blockIdx.x + threadInWarp() + static_cast<uint32_t>(link_.sequence)) % pool_.size.buffers;
    const uint64_t later = free >> start << start;
    const int buffer = __ffsll(static_cast<long long>(later != 0 ? later : free)) - 1;
    // The acquire pairs with release(), and makes the buffer's last use visible.
    if ((taken.fetch_or(uint64_t{1} << buffer, cuda::memory_order_acquire) >> buffer & 1) != 0) return false;
    const PoolState::LastUse last = pool_.lastUses[buffer];
    if (last.credit != nullptr && static_cast<int64_t>(loadAcquire(*last.credit) - last.sequence) < 0) {
      release(buffer);
      return false;
    }
    loan_ = {.memory = pool_.memory + size_t{pool_.size.bufferBytes} * buffer, .buffer = buffer};
    return true;
  }

  BRAID_DEVICE void release(int buffer) const {
    OnDevice<uint64_t>(pool_.taken).fetch_and(~(uint64_t{1} << buffer), cuda::memory_order_release);
  }

  PoolState& pool_;
  const Link& link_;
  bool sends_;
  PoolLoan& loan_;
};

}  // namespace braid::gpu
