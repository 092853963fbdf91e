// Runs a direct call that fits one round of flagged lines. Such a call uses each link once, so one control warp opens
// all of them together, and the round's three moves follow each other with nothing to compute in between.
#pragma once

#include "algorithm/algorithms.hpp"
#include "executor/cuda/control.cuh"

namespace braid::gpu {

/// Unlike __syncthreads, it may be reached from different places in the code.
BRAID_DEVICE Barrier blockBarrier() { return {0, static_cast<int>(blockDim.x)}; }

template <Protocol kProtocol>
BRAID_DEVICE void controlShortCall(const ShortArguments& arguments, Stage& stage, Sentinel& sentinel) {
  const Task& task = arguments.task;
  DeviceState& device = *arguments.rank.device;
  const auto channel = static_cast<int>(blockIdx.x);
  const Step step = task.shape.algorithm == Algorithm::oneShot ? OneShot::round(task.shape, channel, 0)
                                                               : TwoShot::round(task.shape, channel, 0);
  awaitPreviousKernel();
  const Caller caller = device.histories[channel].then(task.hash);
  const uint32_t failed = device.failed;
  Duties duties(step, device.channels[channel]);

  if (laneIndex() == 0) sentinel = {arguments.rank, failed};
  duties.stage<kProtocol>(step, task, buffersOf(task), stage);
  if (laneIndex() == 0 && channel == 0) logCall(arguments.rank, caller.calls, task.signature, failed != 0);
  __syncwarp();
  if (Duties::sends()) {
    duties.early.await<kProtocol>(sentinel, caller);
    duties.late.await<kProtocol>(sentinel, caller);
  }
  __syncwarp();
  if (blockBarrier().waitForAny(sentinel.hasStopped())) return;  // Opened.
  storeHistory(device, caller);
  duties.countBytes(device);

  blockBarrier().wait();  // Spread.
  if (Duties::sends()) duties.early.signal(caller, kProtocol).postHeader(kProtocol);
  __syncwarp();
  const std::array credits{duties.early.peekCredit(), duties.late.peekCredit()};
  if (!Duties::sends()) duties.early.await<kProtocol>(sentinel, caller);
  __syncwarp();

  blockBarrier().wait();  // Combined.
  if (!sentinel.hasStopped()) {
    (Duties::sends() ? duties.late.signal(caller, kProtocol) : duties.early.signal(caller, kProtocol))
        .postHeader(kProtocol);
  }
  __syncwarp();
  if (!Duties::sends()) duties.late.await<kProtocol>(sentinel, caller);
  duties.early.link.noteCredit(credits[0]);
  duties.late.link.noteCredit(credits[1]);
  duties.advance();
  __syncwarp();

  blockBarrier().wait();  // Collected.
  if (!Duties::sends() && !sentinel.hasStopped()) duties.late.signal(caller, kProtocol).post();
}

template <Protocol kProtocol>
__global__ void __launch_bounds__(kShortBlockThreads, 1)
    runShortCall(const __grid_constant__ ShortArguments arguments) {
  __shared__ Stage stage;
  __shared__ alignas(Sentinel) std::byte raw[sizeof(Sentinel)];  // Shared memory can have no constructor.
  auto& sentinel = *reinterpret_cast<Sentinel*>(raw);
  const int warp = warpIndex();
  if (warp == 0) {
    controlShortCall<kProtocol>(arguments, stage, sentinel);
    __syncwarp();
    if (threadIdx.x == 0) retire(arguments.rank, arguments.retirement);
    return;
  }
  const Crew crew{warp - 1, static_cast<int>(blockDim.x / kWarp) - 1};
  const Mover<kProtocol, kProtocol == Protocol::ll ? 1 : 4> mover(crew, arguments.task.reduction, sentinel);
  awaitPreviousKernel();
  if (blockBarrier().waitForAny(false)) return;
  mover.spread(stage.spread);
  blockBarrier().wait();  // In place, the combine overwrites what the spread has read.
  mover.combine(stage.combine);
  blockBarrier().wait();
  mover.collect(stage.collect);
  blockBarrier().wait();
}

template <Protocol kProtocol>
const void* shortKernel() {
  return reinterpret_cast<const void*>(runShortCall<kProtocol>);
}

}  // namespace braid::gpu
