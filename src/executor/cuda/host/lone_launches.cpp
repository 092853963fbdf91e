// The arguments and grids of the Direct and Ring kernels.
#include <bit>

#include "algorithm/algorithms.hpp"
#include "executor/cuda/host/launches.hpp"

namespace braid::gpu {
namespace {

using Buffer = DirectArguments::Buffer;

uint32_t tilesOf(const Task& task) { return ceilDiv(task.shape.chunk, gpuFormat(task.protocol).payload); }

/// How a slot's tiles are dealt to at most so many warps.
struct Runs {
  int tilesEach;
  unsigned count;

  Runs(uint32_t tiles, unsigned warps)
      : tilesEach(static_cast<int>(ceilDiv(tiles, warps))), count(ceilDiv<uint32_t>(tiles, tilesEach)) {}
};

uint32_t bitsOf(const Ports& ports) { return ((1U << ports.count) - 1) << ports.first; }

/// Resolves the first channel's first round. A direct algorithm's ports are ranks.
void resolveRound(const Task& task, DirectArguments& call) {
  const bool isTwoShot = task.shape.algorithm == Algorithm::twoShot;
  const auto [spread, combine, collect] =
      isTwoShot ? TwoShot::round(task.shape, 0, 0) : OneShot::round(task.shape, 0, 0);
  const bool reducesFirst = isTwoShot || combine.from.count > 1;
  const bool readsOwn =
      combine.input != kNowhere && (reducesFirst || task.input + combine.input != task.output + combine.output);
  const auto setShot = [&](size_t shot, const Ports& to, const Ports& from, bool copiesOwn) {
    const uint32_t own = 1U << call.own;
    call.shots[shot] = {(bitsOf(to) & ~own) | (bitsOf(from) & ~own) << kMaxDirectGpuRanks,
                        static_cast<uint32_t>(firstPortOf(to.count > 0 ? to.route : from.route))};
    call.pieces[2 * shot] = (bitsOf(to) & ~own) | (copiesOwn ? own : 0);
    call.pieces[2 * shot + 1] = (bitsOf(from) & ~own) | (copiesOwn ? own : 0);
  };
  const auto bufferOf = [](std::byte* start, const Pieces& pieces, uint64_t ownOffset) {
    if (pieces.ports.count > 0) return Buffer{start + pieces.offset, pieces.stride};
    return Buffer{ownOffset != kNowhere ? start + ownOffset : nullptr};
  };

  call.input = bufferOf(const_cast<std::byte*>(task.input), spread, combine.input);
  call.output = bufferOf(task.output, collect, combine.output);
  setShot(0, isTwoShot || spread.ports.count > 0 ? spread.ports : combine.to,
          reducesFirst ? combine.from : collect.ports, readsOwn);
  if (isTwoShot) setShot(1, combine.to, collect.ports, combine.output != kNowhere);
  if (isTwoShot && collect.bytes == 0) call.pieces[3] = 0;
  call.sources = reducesFirst ? std::popcount(call.pieces[1]) : 0;
  call.firstSource = reducesFirst ? std::countr_zero(call.pieces[1]) : 0;
  call.hasSecondShot = isTwoShot;
  call.admittingShot = isTwoShot && call.sources < call.ranks ? 1 : 0;
  call.cutStride = isTwoShot ? call.chunk : 0;
  call.channelBytes = call.chunk * (isTwoShot ? call.ranks : 1);
}

/// Returns the call's grid.
Grid describeDirect(const Participant& rank, const Task& task, ZeroCopyMode zeroCopy, DirectArguments& call) {
  const Shape& shape = task.shape;
  call = {.rank = rank.resources->state(),
          .hash = task.hash,
          .bytes = shape.bytes,
          .chunk = shape.chunk,
          .rounds = static_cast<uint32_t>(shape.rounds),
          .own = static_cast<uint32_t>(shape.rank),
          .ranks = static_cast<uint32_t>(shape.ranks),
          .peerStep = 1,
          .stageStride = roundUp<uint32_t>(shape.chunk, sizeof(uint4)),
          .isNetwork = rank.completion.onHost,
          .reduction = task.reduction,
          .signature = task.signature,
          .completion = rank.completion,
          .zeroCopy = zeroCopy};
  resolveRound(task, call);
  uint32_t peers = 0;
  for (const uint32_t pieces : call.pieces) peers |= pieces & ~(1U << call.own);
  unsigned layers = call.ranks;
  if (std::has_single_bit(peers)) {
    layers = 2;
    call.peerStep = (std::countr_zero(peers) + call.ranks - call.own) % call.ranks;
  }
  const Runs runs(tilesOf(task), kDirectWarps / layers);
  call.runs = runs.count;
  call.inverseRuns = ceilDiv(1U << DirectArguments::kInverseBits, runs.count);
  call.runTiles = runs.tilesEach;
  return {.blocks = shape.channels,
          .threads = kWarp * (1 + runs.count * layers),
          .sharedBytes = call.sources > 0 ? call.ranks * call.stageStride : 0};
}

void launchDirect(const Participant& rank, const Task& task, ZeroCopyMode zeroCopy, cudaStream_t stream) {
  DirectArguments call;
  const Grid grid = describeDirect(rank, task, zeroCopy, call);
  const Runtime& runtime = rank.resources->runtime();
  const bool isTiny = task.protocol == Protocol::ll && call.runTiles == 1 && call.rounds == 1;
  launchFor({&rank, 1}, isTiny ? runtime.tinyKernel() : runtime.directKernel(task.protocol), grid, &call, stream);
}

void launchRing(const Participant& rank, const Task& task, ZeroCopyMode zeroCopy, cudaStream_t stream) {
  // A fourth data warp shares the control warp's scheduler, and then every hop takes up to twice as long.
  constexpr unsigned kFewWarps = 3;
  const uint32_t tiles = tilesOf(task);
  const Runs runs(tiles, tiles <= kFewWarps * kRunTiles ? kFewWarps : kRingWarps);
  const RingArguments call{rank.resources->state(), task,    Ring::steps(task.shape), runs.tilesEach,
                           rank.completion,         zeroCopy};
  launchFor({&rank, 1}, rank.resources->runtime().ringKernel(task.protocol),
            {.blocks = task.shape.channels, .threads = kWarp * (1 + runs.count)}, &call, stream);
}

}  // namespace

bool hasLoneKernel(const Task& task) {
  const Shape& shape = task.shape;
  if (!hasOwnKernel(shape.algorithm, task.protocol)) return false;
  if (shape.algorithm == Algorithm::ring) return shape.ranks > 1;
  return task.reduction.factor == Factor::none && shape.rounds <= UINT32_MAX;
}

void launchLoneCall(const Participant& rank, const Task& task, ZeroCopyMode zeroCopy, cudaStream_t stream) {
  (task.shape.algorithm == Algorithm::ring ? launchRing : launchDirect)(rank, task, zeroCopy, stream);
}

size_t directCallsSideBySide(std::span<const Task> tasks) {
  size_t count = 0;
  for (int freeChannel = 0; count < std::min<size_t>(tasks.size(), DirectGroupArguments::kMaxCalls); ++count) {
    const Task& task = tasks[count];
    if (task.isAlone || !isDirect(task.shape.algorithm) || !hasLoneKernel(task)) break;
    if (task.protocol != tasks.front().protocol || task.firstChannel < freeChannel) break;
    freeChannel = task.firstChannel + task.shape.channels;
  }
  return count;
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
  launchFor({&rank, 1}, rank.resources->runtime().directGroupKernel(tasks.front().protocol), all, &group, stream);
}

}  // namespace braid::gpu
