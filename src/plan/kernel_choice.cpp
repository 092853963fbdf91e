#include "plan/kernel_choice.hpp"

#include "algorithm/algorithms.hpp"

namespace braid {
namespace {

/// How many tasks at the front are direct calls of one protocol on different channels.
size_t directCallsSideBySide(std::span<const Task> tasks) {
  size_t count = 0;
  for (int freeChannel = 0; count < std::min(tasks.size(), kMaxDirectGroupTasks); ++count) {
    const Task& task = tasks[count];
    if (task.isAlone || !isDirectKernel(task.kernel)) break;
    if (task.protocol != tasks.front().protocol || task.firstChannel < freeChannel) break;
    freeChannel = task.firstChannel + task.shape.channels;
  }
  return count;
}

}  // namespace

Kernel chooseKernel(const Shape& shape, Protocol protocol, const Circumstances& call) {
  if (isTransfer(shape.collective)) return Kernel::transfer;
  if (shape.ranks > kFixedTableRanks) return Kernel::collective;
  if (shape.algorithm == Ring::kId && call.isAlone && shape.ranks > 1 &&
      shape.chunk <= kMostRingTiles * kSimpleTilePayload)
    return Kernel::ring;
  if (!isDirect(shape.algorithm)) return Kernel::collective;
  // Processes that share a GPU without MPS are time-sliced, and a kernel that spins wastes its slice. A step of a
  // direct algorithm needs only the peers' earlier steps, so it gets a launch of its own, and the stream waits for the
  // peers between launches.
  if (call.hasStreamBarrier) return Kernel::collectiveByStep;
  if (protocol == Protocol::simple || call.scalesInput || shape.rounds > UINT32_MAX) return Kernel::collective;
  const bool isTiny = protocol == Protocol::ll && shape.rounds == 1 &&
                      ceilDiv(shape.chunk, kLlTilePayload) * directWarpRows(shape) <= kDirectWarps;
  return isTiny ? Kernel::directTiny : Kernel::direct;
}

bool suitsSumKernel(const Task& task) {
  const Shape& shape = task.shape;
  const ncclDataType_t type = task.signature.dataType();
  const uint64_t packBytes = task.protocol == Protocol::ll ? 8 : 16;
  const uint64_t bits =
      reinterpret_cast<uintptr_t>(task.input) | reinterpret_cast<uintptr_t>(task.output) | shape.bytes;
  return shape.collective == Collective::allReduce && task.signature.op == Operator::sum && shape.ranks > 1 &&
         shape.ranks <= kMaxSumRanks && (type == ncclFloat32 || type == ncclFloat16 || type == ncclBfloat16) &&
         bits % packBytes == 0 && shape.rounds == 1 && shape.chunk <= kSumWarps * tilePayloadOf(task.protocol);
}

int directWarpRows(const Shape& shape) {
  const auto [spread, combine, collect] = firstRound(shape);
  const int widest = std::max({spread.ports.count, combine.from.count, combine.to.count, collect.ports.count});
  return std::min(widest + 1, shape.ranks);
}

Launch nextLaunch(std::span<const Task> tasks, size_t first, size_t members) {
  const std::span<const Task> rest = tasks.subspan(first);
  // Only the Collective kernel runs several ranks.
  const auto kernelOf = [&](const Task& task) { return members > 1 ? Kernel::collective : task.kernel; };
  const auto takesOwnLaunch = [&](const Task& task) {
    return task.isAlone || kernelOf(task) == Kernel::collectiveByStep || kernelOf(task) == Kernel::fused;
  };
  if (takesOwnLaunch(rest.front())) return {kernelOf(rest.front()), 1};

  const size_t sideBySide = members > 1 ? 0 : directCallsSideBySide(rest);
  // Far into a long group, a launch with few calls is not worth its place in the launch queue.
  if (sideBySide >= (first < kMostCallsApart ? 1 : kMaxDirectGroupTasks)) return {Kernel::directGroup, sideBySide};
  const size_t most = std::min(rest.size(), kMaxCollectiveTasks / members);
  size_t count = 1;
  while (count < most && !takesOwnLaunch(rest[count]) && rest[count].protocol == rest.front().protocol) ++count;
  return {Kernel::collective, count};
}

}  // namespace braid
