// The arguments and the grid of the Nvls and NvlsHosts kernels.
#include "algorithm/buffers.hpp"
#include "executor/cuda/host/nvls_memory.hpp"
#include "executor/cuda/host/zero_copy_launch.hpp"

namespace braid::gpu {
namespace {

/// A user's buffer as the switch reaches it.
struct InWindow {
  std::shared_ptr<Registration> window;  ///< Null unless it lies in a window that is bound to a multicast object.
  std::byte* address = nullptr;
  uint64_t key = 0;
};

InWindow findInWindows(const Resources& resources, const std::byte* start, int blocks, uint64_t blockBytes) {
  const GpuRegistry* registry = resources.registryForCalls();
  // The switch moves whole, aligned vectors.
  if (registry == nullptr || (reinterpret_cast<uintptr_t>(start) | blockBytes) % 16 != 0) return {};
  auto window = registry->find(start, blocks * blockBytes, /*isCaptured=*/true);
  if (!window || !window->multicast) return {};
  const auto offset = static_cast<uint64_t>(start - window->block.get());
  return {window, window->multicast->all() + offset, window->multicastKey + offset};
}

void launchBetweenHosts(const Participant& rank, const Task& task, cudaStream_t stream) {
  const Resources& resources = *rank.resources;
  const auto& memory = static_cast<const ArenaNvlsMemory&>(*resources.connections().nvls);
  const NvlsHostsArguments arguments{resources.state(),
                                     task,
                                     memory.own(),
                                     memory.all(),
                                     memory.inward(),
                                     memory.outward(),
                                     resources.ports(),
                                     rank.completion,
                                     resources.admission(task.shape.channels)};
  launchFor({&rank, 1}, KernelId::NvlsHosts, {.blocks = task.shape.channels}, &arguments, stream);
}

}  // namespace

void launchNvls(const Participant& rank, const Task& task, cudaStream_t stream) {
  if (task.shape.domains > 1) return launchBetweenHosts(rank, task, stream);
  const Resources& resources = *rank.resources;
  const Shape& shape = task.shape;
  const MulticastRound round = resolveToMulticast(shape);
  const Blocks blocks = blocksOf(shape.collective, shape.ranks, false);
  const InWindow input = round.sums ? findInWindows(resources, task.input, blocks.input, shape.bytes) : InWindow{};
  const InWindow output =
      round.broadcasts ? findInWindows(resources, task.output, blocks.output, shape.bytes) : InWindow{};
  const bool offers = (input.window || !round.sums) && (output.window || !round.broadcasts);

  const auto& memory = static_cast<const GpuNvlsMemory&>(*resources.connections().nvls);
  const NvlsArguments arguments{.rank = resources.state(),
                                .own = memory.own(),
                                .all = memory.all(),
                                .input = task.input,
                                .output = task.output,
                                .round = round,
                                .rounds = shape.rounds,
                                .hash = task.hash,
                                .signature = task.signature,
                                .completion = rank.completion,
                                .admission = resources.admission(shape.channels),
                                .offer = {input.address, output.address, {input.key, output.key}, offers}};
  launchFor({&rank, 1}, KernelId::Nvls, {.blocks = shape.channels, .threads = kNvlsThreads}, &arguments, stream);
  if (offers && input.window) keepWhileInUse(input.window, rank.graph, stream);
  if (offers && output.window && output.window != input.window) keepWhileInUse(output.window, rank.graph, stream);
}

}  // namespace braid::gpu
