// What a rank does before its stream waits at a StreamBarrier.
#include "executor/cuda/device/abort_check.cuh"

namespace braid::gpu {
namespace {

__global__ void arrive(const __grid_constant__ ArrivalArguments arguments) {
  DoorbellPage& page = *arguments.page;
  pdlWaitForPrevious();
  storeRelaxed(arguments.rank.status->parkedCall, arguments.rank.device->digests[0].calls + 1);
  // No bell rings again before this rank has arrived, so clearing it loses nothing.
  storeByte(page.doorbells[arguments.own][arguments.own].rung, 0);
  const int first = __ffs(static_cast<int>(arguments.sharers)) - 1;
  cuda::atomic_ref<uint64_t, cuda::thread_scope_system> count(
      arguments.rank.device->exchangeSlots[first][first].arrivals);
  const uint64_t arrivals = count.fetch_add(1, cuda::memory_order_acq_rel) + 1;
  if (arrivals % __popc(arguments.sharers) != 0) return;
  for (int rank = 0; rank < kMaxDirectGpuRanks; ++rank) {
    if ((arguments.sharers >> rank & 1) != 0) storeByte(page.doorbells[rank][rank].rung, 1);
  }
}

/// A sender stores its header and then rings, so either this finds the header or that ring comes after the clearing.
__global__ void inquire(const __grid_constant__ InquiryArguments arguments) {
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

/// The room that it finds stays, since only this stream fills these links.
__global__ void survey(const __grid_constant__ SurveyArguments arguments) {
  const SurveyArguments::Need need = arguments.needs[warpIndex()];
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

}  // namespace

const void* surveyKernel() { return reinterpret_cast<const void*>(survey); }
const void* inquiryKernel() { return reinterpret_cast<const void*>(inquire); }
const void* arrivalKernel() { return reinterpret_cast<const void*>(arrive); }

}  // namespace braid::gpu
