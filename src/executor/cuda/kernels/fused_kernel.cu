// Runs a gathered bundle: a one-shot all-reduce under LL that reads and writes the fused calls' own buffers. Each call
// starts on a tile, so a warp's tile lies within one. All rounds are sent before the first is awaited.
#include "executor/cuda/device/control.cuh"

namespace braid::gpu {
namespace {

using Format = SlotFormat<Protocol::ll>;
static_assert(Format::kTilePayload == kFusedAlignment && kMaxFusedRounds == 2);

using Ends = std::array<End, kMaxFusedRanks>;
using Packs = std::array<Pack, kMaxFusedRanks>;
/// The block's slots, by direction and round.
using Slots = std::array<std::array<Ends, kMaxFusedRounds>, 2>;

BRAID_DEVICE Barrier sentBarrier() { return {1, static_cast<int>(blockDim.x)}; }

/// A port with no slot gives `own`. Returns false if the rank has stopped.
BRAID_DEVICE bool receivePacks(const Ends& ends, int tile, Pack own, AbortCheck& abortCheck, Packs& packs) {
  const bool arrived = Format::await(abortCheck, LineWait::kAnySender, [&] {
    bool full = true;
#pragma unroll
    for (int i = 0; i < kMaxFusedRanks; ++i) {
      if (ends[i].slot != nullptr) packs[i] = Format::load(ends[i].slot, tile);
    }
#pragma unroll
    for (int i = 0; i < kMaxFusedRanks; ++i)
      full &= ends[i].slot == nullptr || Format::isFull(packs[i], ends[i].sequence);
    return full;
  });
#pragma unroll
  for (int i = 0; i < kMaxFusedRanks; ++i) packs[i] = select(ends[i].slot == nullptr, own, Format::packIn(packs[i]));
  return arrived;
}

BRAID_DEVICE Pack reducePacks(const Packs& packs, int count, const Reduction& how) {
  return withElement(how.dataType(), [&]<class Element>(Element) {
    using Math = PackMath<Element, Format::kPackBytes>;
    const auto headroom = Arithmetic<Element>::headroom(how);
    typename Math::Values total{};
    Math::foldInto(total, true, packs, count, headroom, how);
    return Math::finish(total, true, headroom, how);
  });
}

/// A tile's part of one call.
struct Part {
  std::byte* input = nullptr;
  std::byte* output = nullptr;
  int bytes = 0;
};

BRAID_DEVICE Part partOf(const FusedArguments& bundle, int round, int tile) {
  const uint32_t offset = (round * gridDim.x + blockIdx.x) * bundle.chunk + tile * Format::kTilePayload;
  if (offset >= bundle.bytes) return {};
  int found = 0;
  for (int beyond = bundle.count; beyond - found > 1;) {
    const int middle = (found + beyond) / 2;
    (bundle.firstTiles[middle] <= offset / Format::kTilePayload ? found : beyond) = middle;
  }
  const LocalCopy& call = bundle.calls[found];
  const uint32_t within = offset - bundle.firstTiles[found] * Format::kTilePayload;
  return {const_cast<std::byte*>(call.from) + within, call.to + within,
          static_cast<int>(bytesBefore(call.bytes, within, Format::kTilePayload))};
}

BRAID_DEVICE void move(const FusedArguments& bundle, int tile, const Slots& slots, AbortCheck& abortCheck) {
  const std::array parts{partOf(bundle, 0, tile), partOf(bundle, 1, tile)};
  pdlWaitForPrevious();
  const auto read = [](const Part& part) { return readRun<Protocol::ll, 1>(part.input, part.bytes, 0)[0]; };
  const std::array own{read(parts[0]), read(parts[1])};
  if (blockBarrier().waitForAny(false)) return;
#pragma unroll
  for (int round = 0; round < kMaxFusedRounds; ++round) {
    for (int peer = 0; peer < bundle.ranks && parts[round].bytes > 0; ++peer) {
      const End end = slots[indexOf(Direction::out)][round][peer];
      if (end.slot != nullptr) Format::store(end, tile, own[round]);
    }
  }
  __syncwarp();
  sentBarrier().arrive();
#pragma unroll 1
  for (int round = 0; round < kMaxFusedRounds; ++round) {
    std::byte* output = round == 0 ? parts[0].output : parts[1].output;
    const int bytes = round == 0 ? parts[0].bytes : parts[1].bytes;
    const Ends ends = slots[indexOf(Direction::in)][round];
    Packs packs{};
    if (bytes == 0 || !receivePacks(ends, tile, select(round == 0, own[0], own[1]), abortCheck, packs)) break;
    writeRun<Protocol::ll>(output, bytes, 0, std::array{reducePacks(packs, bundle.ranks, bundle.reduction)});
  }
  __syncwarp();
  blockBarrier().wait();
}

BRAID_DEVICE void control(const FusedArguments& bundle, Slots& slots, AbortCheck& abortCheck) {
  DeviceState& device = *bundle.rank.device;
  const bool sends = Duties::sends();
  const int peer = threadInWarp() % kMaxDirectGpuRanks;
  const size_t direction = indexOf(sends ? Direction::out : Direction::in);
  Link& home = device.channels[blockIdx.x].links[firstPortOf(Route::fan) + peer][direction];
  pdlWaitForPrevious();
  LinkEnd port{home, sends};
  const uint64_t first = port.link.sequence;
  const Caller caller = device.digests[blockIdx.x].then(bundle.hash);
  const uint32_t failed = device.failed;
  if (threadInWarp() == 0) abortCheck = {bundle.rank, failed};
  if (threadInWarp() == 0 && blockIdx.x == 0) logCall(bundle.rank, caller.calls, bundle.signature, failed != 0);
  __syncwarp();
  const auto forEachRound = [&](auto visit) {
    for (int round = 0; round < bundle.rounds; ++round) {
      port.link.sequence = first + round;
      port.bytes = bytesBefore(bundle.bytes, (round * gridDim.x + blockIdx.x) * bundle.chunk, bundle.chunk);
      visit(round);
    }
    __syncwarp();
  };

  forEachRound([&](int round) {
    if (sends) port.await<Protocol::ll>(abortCheck, caller);
    if (peer >= kMaxFusedRanks) return;
    slots[direction][round][peer] = {port.exists() ? port.link.area(Protocol::ll) : nullptr, port.link.sequence};
  });
  if (blockBarrier().waitForAny(abortCheck.hasStopped())) return;
  storeDigest(device, caller);
  __syncwarp();
  sentBarrier().wait();
  forEachRound([&](int) {
    if (sends) port.signal(caller, Protocol::ll).postHeader(Protocol::ll);
    port.countBytes(device);
  });
  forEachRound([&](int) {
    if (!sends) port.await<Protocol::ll>(abortCheck, caller);
  });
  port.advance(&home);
  __syncwarp();
  blockBarrier().wait();
  if (!sends && !abortCheck.hasStopped()) port.signal(caller, Protocol::ll).post();
}

__global__ void __launch_bounds__(kFusedThreads, 1) runBundle(const __grid_constant__ FusedArguments arguments) {
  __shared__ Slots slots;
  __shared__ alignas(AbortCheck) std::byte raw[sizeof(AbortCheck)];  // Shared memory can have no constructor.
  auto& abortCheck = *reinterpret_cast<AbortCheck*>(raw);
  const int warp = warpIndex();
  if (warp > 0) return move(arguments, warp - 1, slots, abortCheck);
  control(arguments, slots, abortCheck);
  __syncwarp();
  if (threadIdx.x == 0) countCompletion(arguments.rank, arguments.completion);
}

}  // namespace

const void* fusedKernel() { return reinterpret_cast<const void*>(runBundle); }

}  // namespace braid::gpu
