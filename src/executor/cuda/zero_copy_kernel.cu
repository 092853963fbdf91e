// Offers a call's registered buffers, and runs the call on the peers' own if all of them offer too. The call's planned
// kernel follows, and returns at once if so.
#include "executor/cuda/passage_run.cuh"

namespace braid::gpu {
namespace {

struct BlockMemory {
  SharedBuffers buffers;
  Sentinel sentinel;
};

__global__ void __launch_bounds__(kZeroCopyThreads, 1) runZeroCopy(const __grid_constant__ ZeroCopyArguments call) {
  __shared__ alignas(16) std::byte raw[sizeof(BlockMemory)];  // Shared memory can have no constructor.
  auto& memory = *reinterpret_cast<BlockMemory*>(raw);
  const Offer& offer = call.offers[blockIdx.y];
  DeviceState& device = *offer.rank.device;
  const bool shakesHands = warpIndex() == 0;
  Handshake handshake(offer, call.shape.ranks, memory.sentinel);
  awaitPreviousKernel();

  bool agreed = false;
  if (shakesHands) {
    const uint32_t failed = device.failed;
    const Caller caller = device.histories[blockIdx.x].then(call.hash);
    memory.sentinel = {offer.rank, failed};
    if (failed == 0) {
      handshake.offer(caller);
      if (threadIdx.x == 0 && blockIdx.x == 0) logCall(offer.rank, caller.calls, call.signature, false);
      agreed = handshake.awaitOffers(memory.buffers);
    }
    if (agreed) storeHistory(device, caller);
    if (threadIdx.x == 0 && blockIdx.x == 0) device.wasServed = agreed;
  }
  const PassageRun part(call.shape, offer.own, memory.buffers);
  if (__syncthreads_or(agreed) != 0) {
    admitNextKernel();
    part.run(call.reduction);
    __syncthreads();
    if (shakesHands) handshake.finish(part.writesToPeers(offer.own));
    if (threadIdx.x == kWarp && blockIdx.x == 0) storeRelaxed(offer.rank.status->zeroCopyCalls, ++device.zeroCopyCalls);
  }
  retireAfter(blockBarrier(), offer.rank, offer.retirement);
}

}  // namespace

const void* zeroCopyKernel() { return reinterpret_cast<const void*>(runZeroCopy); }

}  // namespace braid::gpu
