// One rank's arrival at a Turnstile.
#include "executor/cuda/sentinel.cuh"

namespace braid::gpu {
namespace {

__global__ void arrive(const __grid_constant__ ArrivalArguments arguments) {
  TurnstilePage& page = *arguments.page;
  awaitPreviousKernel();
  storeRelaxed(arguments.rank.status->parkedCall, arguments.rank.device->histories[0].calls + 1);
  // No bell rings again before this rank has arrived, so clearing it loses nothing.
  storeByte(page.bells[arguments.own].rung, 0);
  const uint64_t arrivals = InSystem<uint64_t>(page.arrivals).fetch_add(1, cuda::memory_order_acq_rel) + 1;
  if (arrivals % arguments.sharers != 0) return;
  for (int sharer = 0; sharer < arguments.sharers; ++sharer) storeByte(page.bells[sharer].rung, 1);
}

}  // namespace

const void* arrivalKernel() { return reinterpret_cast<const void*>(arrive); }

}  // namespace braid::gpu
