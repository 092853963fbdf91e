// What every kernel must know of zero copy, whether or not it can run a call that way; see handshake.cuh.
#pragma once

#include "executor/cuda/sentinel.cuh"

namespace braid::gpu {

/// What `sender` has to say to `owner` on the block's channel.
BRAID_DEVICE Mailbox* mailboxOf(const DeviceState& device, int owner, int sender) {
  return device.mailboxes[owner] + blockIdx.x * kMaxDirectGpuRanks + sender;
}

/// For a whole warp.
BRAID_DEVICE void refuseZeroCopy(const DeviceState& device, const History& caller, int own, int ranks) {
  if (laneIndex() < ranks && laneIndex() != own)
    storeRelaxed(mailboxOf(device, laneIndex(), own)->letter.answer, 2 * caller.calls);
}

/// Whether the launch before this one has run the call already.
BRAID_DEVICE bool wasServed(const RankState& rank, Stance stance) {
  if (isLikely(stance != Stance::hasOffered)) return false;
  awaitPreviousKernel();
  return rank.device->wasServed;
}

}  // namespace braid::gpu
