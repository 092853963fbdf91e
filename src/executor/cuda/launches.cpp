#include "executor/cuda/launches.hpp"

#include <algorithm>
#include <cstring>

#include "algorithm/one_shot.hpp"

namespace braid::gpu {
namespace {

/// A local copy earns a block for each of these.
constexpr uint64_t kCopyBytesPerBlock = 64 * kKiB;

/// Enough warps for a tile each; more would only slow the launch and the barriers.
int shortThreads(const Task& task) {
  const uint64_t tiles =
      ceilDiv(task.shape.chunk, gpuFormat(task.protocol).payload) * std::max(task.shape.ranks - 1, 1);
  return kWarp * (1 + static_cast<int>(std::min<uint64_t>(tiles, kDataWarps)));
}

TinyArguments resolveTinyCall(const Participant& rank, const Task& task) {
  static_assert(kMaxTinyChunk <= kDataWarps * gpuFormat(Protocol::ll).payload);
  const auto [spread, combine, collect] = OneShot::round(task.shape, 0, 0);
  auto* input = const_cast<std::byte*>(task.input);
  std::byte* own = combine.input != kNowhere ? input + combine.input : nullptr;
  const auto side = [](const Ports& ports, std::byte* start, uint64_t stride) {
    return TinyArguments::Side{start, stride, firstPortOf(ports.route) + ports.first, ports.count};
  };
  // In one-shot, at most one move sends and one receives.
  return {.rank = rank.resources->state(),
          .sent = spread.ports.count > 0 ? side(spread.ports, input + spread.offset, spread.stride)
                                         : side(combine.to, own, 0),
          .received = collect.ports.count > 0 ? side(collect.ports, task.output + collect.offset, collect.stride)
                                              : side(combine.from, nullptr, 0),
          .own = own,
          .result = combine.output != kNowhere ? task.output + combine.output : nullptr,
          .bytes = static_cast<uint32_t>(task.shape.bytes),
          .chunk = task.shape.chunk,
          .reduction = task.reduction,
          .hash = task.hash,
          .signature = task.signature,
          .reduces = combine.from.count > 1,
          .retires = rank.retires};
}

void requireSameCalls(std::span<const Participant> ranks) {
  const auto describe = [](const Participant& rank, size_t i) {
    const auto& tasks = rank.schedule->collectives;
    return text("rank {} {}", rank.resources->connections().rank,
                i < tasks.size() ? tasks[i].signature.toString() : "none");
  };
  const auto& first = ranks.front().schedule->collectives;
  for (const Participant& rank : ranks.subspan(1)) {
    const auto& other = rank.schedule->collectives;
    const auto [left, right] = std::ranges::mismatch(first, other, {}, &Task::hash, &Task::hash);
    if (left == first.end() && right == other.end()) continue;
    const size_t i = left - first.begin();
    fail(ncclInvalidUsage, "a call in the group differs: {}; {}", describe(ranks.front(), i), describe(rank, i));
  }
}

class TransferList {
 public:
  void add(const Participant& rank) {
    for (std::span<const Task> rest = rank.schedule->transfers; !rest.empty();) {
      const auto queue = rest.first(queueLength(rest));
      addQueue(*rank.resources, queue);
      rest = rest.subspan(queue.size());
    }
    for (const LocalCopy& copy : rank.schedule->copies) {
      copies_.push_back(copy);
      copyBytes_ += copy.bytes;
    }
    if (rank.retires) counters_.push_back(&rank.resources->state().device->retiredBlocks);
  }

  [[nodiscard]] int blocks(int limit) const {
    const uint32_t most = static_cast<uint32_t>(limit) * TransferArguments::kStrandsPerBlock;
    if (strands_ > most) {
      fail(ncclInvalidUsage,
           "the group's sends and receives use {} links at once, and {} blocks serve at most {}; split it", strands_,
           limit, most);
    }
    return static_cast<int>(std::clamp<uint64_t>(strands_ + ceilDiv(copyBytes_, kCopyBytesPerBlock), 1, limit));
  }

  /// Fills the arguments, stashing the list in the rank's GPU memory if it does not fit them.
  void place(TransferArguments& arguments, const Resources& rank, cudaStream_t stream) const {
    arguments.queues = queues_.size();
    arguments.copies = copies_.size();
    arguments.transfers = transfers_.size();
    arguments.counters = counters_.size();
    arguments.strands = strands_;
    std::vector<std::byte> list;
    for (const auto part : {std::as_bytes(std::span(queues_)), std::as_bytes(std::span(copies_)),
                            std::as_bytes(std::span(transfers_)), std::as_bytes(std::span(counters_))}) {
      list.insert(list.end(), part.begin(), part.end());
    }
    if (list.size() <= arguments.list.size()) {
      std::ranges::copy(list, arguments.list.begin());
      return;
    }
    if (list.size() > sizeof(DeviceState::stash)) {
      fail(ncclInvalidUsage, "a group holds at most about {} sends and receives on one GPU, and this one has {}",
           sizeof(DeviceState::stash) / sizeof(Transfer) / 1000 * 1000, transfers_.size() + 2 * copies_.size());
    }
    std::byte* stash = rank.state().device->stash.data();
    arguments.stashedList = stash;
    const auto piece = std::make_unique<StashArguments>();
    for (size_t offset = 0; offset < list.size(); offset += piece->bytes.size()) {
      piece->to = stash + offset;
      std::memcpy(piece->bytes.data(), &list[offset], std::min(piece->bytes.size(), list.size() - offset));
      rank.runtime().launch(rank.runtime().stashKernel(), {}, piece.get(), stream);
    }
  }

 private:
  void addQueue(const Resources& rank, std::span<const Task> tasks) {
    const Shape& first = tasks.front().shape;
    const bool sends = first.collective == Collective::send;
    queues_.push_back({rank.state(), rank.pairLinks(first.root, sends ? Direction::out : Direction::in),
                       static_cast<uint32_t>(transfers_.size()), static_cast<uint32_t>(tasks.size()), strands_, sends});
    uint8_t channels = 0;
    for (const Task& task : tasks) {
      const Shape& shape = task.shape;
      std::byte* buffer = sends ? const_cast<std::byte*>(task.input) : task.output;
      transfers_.push_back({buffer, shape.bytes, shape.rounds, shape.chunk, shape.channels, task.protocol});
      channels = std::max(channels, shape.channels);
    }
    strands_ += channels;
  }

  std::vector<TransferQueue> queues_;
  std::vector<LocalCopy> copies_;
  std::vector<Transfer> transfers_;
  std::vector<uint32_t*> counters_;
  uint32_t strands_ = 0;
  uint64_t copyBytes_ = 0;
};

}  // namespace

void launchCollective(const Participant& rank, const Task& task, cudaStream_t stream) {
  const Runtime& runtime = rank.resources->runtime();
  const int blocks = task.shape.channels;
  if (isTiny(task.shape, task.protocol) && task.reduction.factor == Factor::none) {
    const TinyArguments arguments = resolveTinyCall(rank, task);
    const auto tiles = static_cast<int>(ceilDiv(task.shape.chunk, gpuFormat(Protocol::ll).payload));
    runtime.launch(runtime.tinyKernel(), {.blocks = blocks, .threads = kWarp * (1 + tiles)}, &arguments, stream);
  } else if (isShort(task.shape, task.protocol)) {
    const ShortArguments arguments{rank.resources->state(), task, rank.retires};
    runtime.launch(runtime.shortKernel(task.protocol), {.blocks = blocks, .threads = shortThreads(task)}, &arguments,
                   stream);
  } else {
    const CollectiveArguments arguments{{rank.resources->state()}, {rank.retires}, 1, {task}};
    runtime.launch(runtime.collectiveKernel(task.protocol), {.blocks = blocks}, &arguments, stream);
  }
  rank.launched(blocks);
}

void launchCollectives(std::span<const Participant> ranks, cudaStream_t stream) {
  const auto& tasks = ranks.front().schedule->collectives;
  if (ranks.size() == 1 && tasks.size() == 1) return launchCollective(ranks.front(), tasks.front(), stream);
  if (ranks.size() > CollectiveArguments::kMaxMembers) {
    fail(ncclInvalidUsage, "one thread can drive at most {} ranks on a GPU", CollectiveArguments::kMaxMembers);
  }
  requireSameCalls(ranks);

  const Runtime& runtime = ranks.front().resources->runtime();
  const size_t most = CollectiveArguments::kMaxTasks / ranks.size();
  for (size_t first = 0, last = 0; first < tasks.size(); first = last) {
    const Protocol protocol = tasks[first].protocol;
    int blocks = 0;
    for (; last < tasks.size() && last - first < most && tasks[last].protocol == protocol; ++last) {
      blocks = std::max(blocks, tasks[last].firstChannel + tasks[last].shape.channels);
    }
    CollectiveArguments arguments{.tasksEach = static_cast<int>(last - first)};
    for (size_t member = 0; member < ranks.size(); ++member) {
      arguments.members[member] = ranks[member].resources->state();
      arguments.retires[member] = ranks[member].retires;
      std::copy_n(&ranks[member].schedule->collectives[first], last - first, &arguments.tasks[member * (last - first)]);
    }
    runtime.launch(runtime.collectiveKernel(protocol), {.blocks = blocks, .members = static_cast<int>(ranks.size())},
                   &arguments, stream);
    for (const Participant& rank : ranks) rank.launched(blocks);
  }
}

void launchTransfers(std::span<const Participant> ranks, cudaStream_t stream) {
  TransferList list;
  int limit = 0;
  for (const Participant& rank : ranks) {
    list.add(rank);
    // The ranks of one communicator were promised room side by side; those of different ones were not.
    const Connections& own = rank.resources->connections();
    const auto siblings =
        std::ranges::count(ranks, own.job, [](const Participant& other) { return other.resources->connections().job; });
    limit = std::max(limit, own.machine.maxChannels * static_cast<int>(siblings));
  }
  const int blocks = list.blocks(limit);
  const Resources& host = *ranks.front().resources;
  TransferArguments arguments;
  list.place(arguments, host, stream);
  host.runtime().launch(host.runtime().transferKernel(), {.blocks = blocks}, &arguments, stream);
  for (const Participant& rank : ranks) rank.launched(blocks);
}

}  // namespace braid::gpu
