// What every kernel must know of zero copy, whether or not it can run a call that way; see handshake.cuh.
#pragma once

#include "executor/cuda/device/abort_check.cuh"

namespace braid::gpu {

/// What `sender` has to say to `owner` on the block's channel.
BRAID_DEVICE ExchangeSlot* exchangeSlotOf(const DeviceState& device, int owner, int sender) {
  return device.exchangeSlots[owner] + blockIdx.x * kMaxDirectGpuRanks + sender;
}

/// For a whole warp.
BRAID_DEVICE void refuseZeroCopy(const DeviceState& device, const CallDigest& caller, int own, int ranks) {
  if (threadInWarp() < ranks && threadInWarp() != own)
    storeRelaxed(exchangeSlotOf(device, threadInWarp(), own)->pointers.answer, 2 * caller.calls);
}

/// Whether the launch before this one has run the call already.
BRAID_DEVICE bool ranZeroCopy(const RankState& rank, ZeroCopyMode mode) {
  if (isLikely(mode != ZeroCopyMode::hasOffered)) return false;
  pdlWaitForPrevious();
  return rank.device->ranZeroCopy;
}

}  // namespace braid::gpu
