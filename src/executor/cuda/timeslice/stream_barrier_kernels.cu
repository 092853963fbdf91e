// The small kernels that run before a stream waits for a doorbell; stream_barrier.hpp explains the scheme.
#include "executor/cuda/device/abort_check.cuh"

namespace braid::gpu {

/// One thread counts this rank's arrival at the barrier. The last rank to arrive rings all doorbells.
BRAID_KERNEL(BarrierArrive, 1) {
  DoorbellPage& page = *arguments.page;
  DeviceState& device = *arguments.rank.device;
  pdlWaitForPrevious();
  storeRelaxed(arguments.rank.status->parkedCall, device.digests[0].calls + 1);
  // No doorbell rings again before this rank has arrived, so clearing it loses nothing.
  storeByte(page.doorbells[arguments.own][arguments.own].rung, 0);
  const int first = __ffs(static_cast<int>(arguments.sharers)) - 1;
  cuda::atomic_ref<uint64_t, cuda::thread_scope_system> count(device.exchangeSlots[first][first].arrivals);
  const uint64_t arrivals = count.fetch_add(1, cuda::memory_order_acq_rel) + 1;
  if (arrivals % __popc(arguments.sharers) != 0) return;
  for (int rank = 0; rank < kMaxDirectGpuRanks; ++rank) {
    if ((arguments.sharers >> rank & 1) != 0) storeByte(page.doorbells[rank][rank].rung, 1);
  }
}

/// One thread waits for a doorbell where the stream cannot. An abort ends this wait as it would the stream's.
BRAID_KERNEL(BarrierSpin, 1) {
  while (loadAcquire(*arguments.doorbell) == 0) {
  }
}

/// One thread clears a sender's doorbell, and rings it again itself if the sender's slot has come already.
///
/// No ring can be lost. The sender stores its header, fences and rings; this clears, fences and reads the header. So
/// either this finds the header, or the sender's ring comes after the clearing.
BRAID_KERNEL(BarrierCheckSender, 1) {
  pdlWaitForPrevious();
  Status& status = *arguments.rank.status;
  if (uint32_t* edges = arguments.groupEdges) storeRelaxed(*edges, loadRelaxed(*edges) + 1);
  if (arguments.link == nullptr) return storeRelaxed(status.parkedReceive, uint64_t{0});
  if (arguments.needsSendsAhead && !arguments.rank.device->sendsAhead) return storeByte(*arguments.doorbell, 1);
  const Link link = *arguments.link;
  storeByte(*arguments.doorbell, 0);
  cuda::atomic_thread_fence(cuda::memory_order_seq_cst, cuda::thread_scope_system);
  if (hasArrived(loadRelaxed(*link.header()), link.sequence)) return storeByte(*arguments.doorbell, 1);
  status.parkReceive(link);
}

/// Finds out whether all of a group's sends fit their links without waiting for credits. A warp checks one peer's
/// links. The room that it finds stays, since only this stream fills those links.
BRAID_KERNEL(BarrierCheckRoom, kMaxDirectGpuRanks* kWarp) {
  const RoomCheckArguments::Need need = arguments.needs[warpIndex()];
  pdlWaitForPrevious();
  bool hasRoom = true;
  for (uint32_t channel = threadInWarp(); channel < need.channels; channel += kWarp) {
    Link link = need.links[channel];
    link.noteCredit(loadRelaxed(*link.credit));
    link.sequence += need.slots - 1;
    hasRoom &= link.hasRoom();
  }
  const bool allHaveRoom = __syncthreads_and(hasRoom ? 1 : 0) != 0;
  if (threadIdx.x == 0) arguments.rank.device->sendsAhead = allHaveRoom;
}

}  // namespace braid::gpu
