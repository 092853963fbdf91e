#include "executor/cuda/host/zero_copy_launch.hpp"

#include "algorithm/buffers.hpp"

namespace braid::gpu {
namespace {

bool suitsZeroCopy(const Task& task) {
  // Peers read and write whole packs, and know nothing of this rank's factor.
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(task.input) | reinterpret_cast<uintptr_t>(task.output) | task.shape.bytes;
  if (bits % 16 != 0 || task.signature.op == Operator::scaledSum) return false;
  return peerBuffersWorkInPlace(task.shape.collective) || task.input != task.output;
}

/// The call's reduction as a direct algorithm has it. A ring's plan scales an average's inputs, where zero copy divides
/// their sum.
Reduction directReduction(const Task& task) {
  Reduction how = task.reduction;
  if (task.signature.op == Operator::average) {
    how.factor = Factor::none;
    how.divisor = task.shape.ranks;
  }
  return how;
}

/// The registration's entry in GPU memory. For a buffer that the call does not use, any entry will do.
const RegisteredBuffer* entryOf(const Participant& rank, const std::shared_ptr<Registration>& registration) {
  return rank.resources->tables()->registered.data() + (registration ? registration->entry : 0);
}

}  // namespace

void ZeroCopyLaunch::add(std::span<const Participant> ranks, const Participant& rank, const Task& task,
                         cudaStream_t stream) {
  const GpuRegistry* registry = task.seeksZeroCopy ? rank.resources->registryForCalls() : nullptr;
  if (registry == nullptr || mode_ == ZeroCopyMode::refuses) return;
  mode_ = ZeroCopyMode::refuses;
  if (!suitsZeroCopy(task)) return;
  const Shape& shape = task.shape;
  const Blocks blocks = blocksOf(shape.collective, shape.ranks, shape.rank == shape.root);
  const auto input = registry->find(task.input, blocks.input * shape.bytes, rank.graph != nullptr);
  const auto output = registry->find(task.output, blocks.output * shape.bytes, rank.graph != nullptr);
  if ((blocks.input > 0 && !input) || (blocks.output > 0 && !output)) return;

  mode_ = ZeroCopyMode::hasOffered;
  members_.push_back({rank.resources->state(), const_cast<std::byte*>(task.input), task.output, entryOf(rank, input),
                      entryOf(rank, output), shape.rank, rank.completion, resolveToPeerBuffers(shape)});
  if (input) uses_.emplace_back(input, rank.graph);
  if (output && output != input) uses_.emplace_back(output, rank.graph);
  if (members_.size() < ranks.size()) return;
  ZeroCopyArguments arguments{shape.ranks, directReduction(task), task.signature, task.hash,
                              rank.resources->admission(shape.channels)};
  std::ranges::copy(members_, arguments.members.begin());
  launchFor(ranks, KernelId::ZeroCopy,
            {.blocks = shape.channels, .members = static_cast<int>(ranks.size()), .threads = kZeroCopyThreads},
            &arguments, stream);
}

void ZeroCopyLaunch::markUse(cudaStream_t stream) const {
  if (mode_ != ZeroCopyMode::hasOffered) return;
  for (const auto& [registration, graph] : uses_) keepWhileInUse(registration, graph, stream);
}

void keepWhileInUse(const std::shared_ptr<Registration>& registration, GraphShare* graph, cudaStream_t stream) {
  if (graph != nullptr) {
    graph->keep(registration);
  } else {
    check(driver().cudaEventRecord(registration->lastCall.get(), stream), "record an event");
  }
}

}  // namespace braid::gpu
