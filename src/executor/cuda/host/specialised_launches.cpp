// The arguments and grids of the Direct, Sum, Norm, Fused and Ring kernels.
#include <bit>

#include "algorithm/ring.hpp"
#include "executor/cuda/host/launches.hpp"

namespace braid::gpu {
namespace {

uint32_t tilesOf(const Task& task) { return ceilDiv(task.shape.chunk, gpuFormat(task.protocol).payload); }

/// How a slot's tiles are split into equal runs, for at most so many warps.
struct Runs {
  int tilesEach;
  unsigned count;

  Runs(uint32_t tiles, unsigned warps)
      : tilesEach(static_cast<int>(ceilDiv(tiles, warps))), count(ceilDiv<uint32_t>(tiles, tilesEach)) {}
};

/// Fills what follows from the call's shape, and from the distance between its buffers.
void resolveRound(const Task& task, ResolvedCall& call) {
  call.round = resolveToSlots(task.shape, distanceOf(task.input, task.output));
  call.rounds = static_cast<uint32_t>(task.shape.rounds);
  call.ranks = static_cast<uint32_t>(task.shape.ranks);
  for (const size_t shot : {0, 1})
    call.firstPorts[shot] = static_cast<uint16_t>(firstPortOf(call.round.shots[shot].route));
}

/// Fills what can differ between calls of one shape: the signature, the operator, and the state of the rank.
void identifyCall(const Participant& rank, const Task& task, ResolvedCall& call) {
  call.rank = rank.resources->state();
  call.completion = rank.completion;
  call.hash = task.hash;
  call.reduction = task.reduction;
  call.signature = task.signature;
  call.admission = rank.resources->admission(task.shape.channels);
}

ResolvedCall resolveCall(const Participant& rank, const Task& task) {
  ResolvedCall call;
  resolveRound(task, call);
  identifyCall(rank, task, call);
  return call;
}

/// Shares the call's tiles out among a block's warps, and returns the call's grid.
Grid layOutDirect(const Task& task, DirectArguments& call) {
  const auto rows = static_cast<uint32_t>(directWarpRows(task.shape));
  const Runs runs(tilesOf(task), kDirectWarps / rows);
  resolveRound(task, call);
  const SlotRound& round = call.round;
  // A rank that hears from all peers in the first shot knows by then that they have all started.
  call.pdlShot = round.hasSecondShot && round.sources < call.ranks ? 1 : 0;
  const uint32_t firstPeer = std::countr_zero(round.shots[0].links) % kMaxDirectGpuRanks;
  call.peerStep = rows < call.ranks ? (firstPeer + call.ranks - round.own) % call.ranks : 1;
  call.runs = runs.count;
  call.inverseRuns = ceilDiv(1U << DirectArguments::kInverseBits, runs.count);
  call.runTiles = runs.tilesEach;
  call.operandStride = roundUp<uint32_t>(round.chunk, sizeof(uint4));
  return {.blocks = task.shape.channels,
          .threads = kWarp * (1 + runs.count * rows),
          .sharedBytes = round.sources > 0 ? call.ranks * call.operandStride : 0};
}

/// Fills the arguments, and returns the call's grid.
Grid describeDirect(const Participant& rank, const Task& task, ZeroCopyMode zeroCopy, DirectArguments& call) {
  DirectLayout& last = rank.resources->lastDirectLayout();
  if (const DirectLayout::Key key{task.shape, distanceOf(task.input, task.output), task.protocol}; key != last.key) {
    last.grid = layOutDirect(task, last.arguments);
    last.key = key;
  }
  call = last.arguments;
  identifyCall(rank, task, call);
  call.input = task.input;
  call.output = task.output;
  call.zeroCopy = zeroCopy;
  call.hasNetworkLinks = rank.completion.onHost;
  return last.grid;
}

Grid gridOfSum(const Task& task) { return {.blocks = task.shape.channels, .threads = kWarp * (1 + tilesOf(task))}; }

NormedRows rowsOf(const Participant& rank, const Task& task) {
  const RmsNorm& norm = *rank.schedule->normOf(task);
  return {norm, ceilDiv<uint64_t>(uint64_t{1} << 32, norm.rowBytes()), task.signature.type};
}

}  // namespace

void launchDirect(const Participant& rank, const Task& task, ZeroCopyMode zeroCopy, cudaStream_t stream) {
  DirectArguments call;
  const Grid grid = describeDirect(rank, task, zeroCopy, call);
  if (call.admission.isExempt && !call.hasNetworkLinks && zeroCopy != ZeroCopyMode::hasOffered &&
      suitsSumKernel(task)) {
    const SumArguments sum{call, task.input, task.output, zeroCopy};  // NOLINT(*-slicing)
    return launchFor({&rank, 1}, under(task.protocol, KernelId::Sum_LL), gridOfSum(task), &sum, stream);
  }
  KernelId kernel = under(task.protocol, KernelId::DirectAdmitted_LL);
  const bool isPlain = !call.round.hasSecondShot && zeroCopy == ZeroCopyMode::none;
  const KernelId tiny = isPlain ? KernelId::DirectTiny_LL : KernelId::DirectTinyGeneral_LL;
  if (call.admission.isExempt)
    kernel = task.kernel == Kernel::directTiny ? tiny : under(task.protocol, KernelId::Direct_LL);
  launchFor({&rank, 1}, kernel, grid, &call, stream);
}

void launchDirectGroup(const Participant& rank, std::span<const Task> tasks, cudaStream_t stream) {
  DirectGroupArguments group{};
  Grid all{.threads = 0};
  for (const Task& task : tasks) {
    const auto call = static_cast<uint8_t>(group.count++);
    const Grid grid = describeDirect(rank, task, ZeroCopyMode::none, group.calls[call]);
    group.hashes[call] = task.hash;
    for (uint8_t block = 0; block < task.shape.channels; ++block)
      group.parts[task.firstChannel + block] = {call, block, task.shape.channels,
                                                static_cast<uint8_t>(grid.threads / kWarp)};
    all.blocks = task.firstChannel + grid.blocks;
    all.threads = std::max(all.threads, grid.threads);
    all.sharedBytes = std::max(all.sharedBytes, grid.sharedBytes);
  }
  Admission& admission = group.calls.front().admission;
  admission = rank.resources->admission(all.blocks);
  const KernelId kernel = admission.isExempt ? KernelId::DirectGroup_LL : KernelId::DirectGroupAdmitted_LL;
  launchFor({&rank, 1}, under(tasks.front().protocol, kernel), all, &group, stream);
}

void launchFused(const Participant& rank, const Task& task, cudaStream_t stream) {
  const FusedAllReduce& fused = rank.schedule->fused.front();
  FusedArguments arguments{resolveCall(rank, task), static_cast<int>(fused.calls.size())};

  // A call that uses an earlier call's memory must wait for it, so each such call begins a new launch. Every launch has
  // the whole layout, with no bytes for the calls that are not its own.
  for (size_t run = 0, first = 0; run <= fused.waitingCalls.size(); ++run) {
    arguments.endsCall = run == fused.waitingCalls.size();
    const size_t end = arguments.endsCall ? fused.calls.size() : fused.waitingCalls[run];
    for (size_t i = 0; i < fused.calls.size(); ++i) {
      arguments.calls[i] = fused.calls[i];
      arguments.firstTiles[i] = static_cast<uint16_t>(fused.calls[i].offset / kLlTilePayload);
      if (i < first || i >= end) arguments.calls[i].bytes = 0;
    }
    // A peer may run its channels in order, so an early launch must not wait for it on the channels of later calls.
    const uint64_t channelBytes = task.shape.chunk * task.shape.rounds;
    const int blocks = arguments.endsCall ? task.shape.channels
                                          : static_cast<int>(ceilDiv<uint64_t>(fused.calls[end].offset, channelBytes));
    launchFor({&rank, 1}, arguments.admission.isExempt ? KernelId::Fused_LL : KernelId::FusedAdmitted_LL,
              {.blocks = blocks, .threads = kWarp * (1 + tilesOf(task))}, &arguments, stream);
    arguments.begunChannels = static_cast<uint8_t>(blocks);
    first = end;
  }
}

void launchNorm(const Participant& rank, const Task& task, cudaStream_t stream) {
  if (!rank.resources->admission(task.shape.channels).isExempt) {
    launchDirect(rank, task, ZeroCopyMode::none, stream);
    return launchNormRows(rank, task, stream);
  }
  const NormArguments call{{resolveCall(rank, task), task.input, task.output, ZeroCopyMode::none}, rowsOf(rank, task)};
  launchFor({&rank, 1}, under(task.protocol, KernelId::Norm_LL), gridOfSum(task), &call, stream);
}

void launchNormRows(const Participant& rank, const Task& task, cudaStream_t stream) {
  // Its blocks wait for no peer, so they need no admission and may fill the GPU.
  const Connections& connections = rank.resources->connections();
  const auto mostBlocks = static_cast<uint64_t>(connections.devices[connections.rank].multiprocessors);
  const NormedRows rows = rowsOf(rank, task);
  const uint64_t tokens = task.signature.count / rows.norm.hidden;
  const uint64_t each =
      std::min<uint64_t>(ceilDiv(tokens, mostBlocks), std::min(kNormRowsBytes / rows.norm.rowBytes(), kMostNormRows));
  const NormRowsArguments call{rank.resources->state(),
                               task.output,
                               rows,
                               task.signature.bytes(),
                               static_cast<uint32_t>(each * rows.norm.rowBytes()),
                               rank.completion};
  const auto blocks = static_cast<int>(std::min(ceilDiv(tokens, each), mostBlocks));
  launchFor({&rank, 1}, KernelId::NormRows, {.blocks = blocks, .threads = kNormRowsThreads, .usesPdl = false}, &call,
            stream);
}

void launchRing(const Participant& rank, const Task& task, ZeroCopyMode zeroCopy, cudaStream_t stream) {
  // A multiprocessor has four warp schedulers. A fourth worker would share the control warp's, and every hop would then
  // take up to twice as long.
  constexpr unsigned kFewWarps = 3;
  const uint32_t tiles = tilesOf(task);
  const Runs runs(tiles, tiles <= kFewWarps * kRunTiles ? kFewWarps : kRingWarps);
  const RingArguments call{rank.resources->state(),
                           task,
                           Ring::steps(task.shape),
                           runs.tilesEach,
                           rank.completion,
                           zeroCopy,
                           rank.completion.onHost || rank.resources->connections().machine.fabric == Fabric::pcie,
                           rank.resources->admission(task.shape.channels)};
  launchFor({&rank, 1}, under(task.protocol, call.admission.isExempt ? KernelId::Ring_LL : KernelId::RingAdmitted_LL),
            {.blocks = task.shape.channels, .threads = kWarp * (1 + runs.count)}, &call, stream);
}

}  // namespace braid::gpu
