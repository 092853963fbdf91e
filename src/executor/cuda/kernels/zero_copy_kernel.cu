// ZeroCopyLaunch a call's registered buffers, and runs the call on the peers' own if all of them offer too. The call's
// planned kernel follows, and returns at once if so.
#include "executor/cuda/device/zero_copy_move.cuh"

namespace braid::gpu {
namespace {

struct BlockMemory {
  SharedBuffers buffers;
  AbortCheck abortCheck;
};

__global__ void __launch_bounds__(kZeroCopyThreads, 1) runZeroCopy(const __grid_constant__ ZeroCopyArguments call) {
  __shared__ alignas(16) std::byte raw[sizeof(BlockMemory)];  // Shared memory can have no constructor.
  auto& memory = *reinterpret_cast<BlockMemory*>(raw);
  const ZeroCopyRank& offer = call.offers[blockIdx.y];
  DeviceState& device = *offer.rank.device;
  const bool shakesHands = warpIndex() == 0;
  PointerExchange exchange(offer, call.shape.ranks, memory.abortCheck);
  pdlWaitForPrevious();

  bool agreed = false;
  if (shakesHands) {
    const uint32_t failed = device.failed;
    const Caller caller = device.digests[blockIdx.x].then(call.hash);
    memory.abortCheck = {offer.rank, failed};
    if (failed == 0) {
      exchange.offer(caller);
      if (threadIdx.x == 0 && blockIdx.x == 0) logCall(offer.rank, caller.calls, call.signature, false);
      agreed = exchange.awaitOffers(memory.buffers);
    }
    if (agreed) storeDigest(device, caller);
    if (threadIdx.x == 0 && blockIdx.x == 0) device.ranZeroCopy = agreed;
  }
  const ZeroCopyMove part(call.shape, offer.own, memory.buffers);
  if (__syncthreads_or(agreed) != 0) {
    pdlLaunchNext();
    part.run(call.reduction);
    __syncthreads();
    if (shakesHands) exchange.finish(part.writesToPeers(offer.own));
    if (threadIdx.x == kWarp && blockIdx.x == 0) storeRelaxed(offer.rank.status->zeroCopyCalls, ++device.zeroCopyCalls);
  }
  countCompletionAfter(blockBarrier(), offer.rank, offer.completion);
}

}  // namespace

const void* zeroCopyKernel() { return reinterpret_cast<const void*>(runZeroCopy); }

}  // namespace braid::gpu
