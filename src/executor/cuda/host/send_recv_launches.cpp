// The launches of a group's sends, receives and local copies.
#include <algorithm>
#include <cstring>

#include "executor/cuda/host/launches.hpp"

namespace braid::gpu {
namespace {

/// Local copies get a block for each so many bytes.
constexpr uint64_t kCopyBytesPerBlock = 32 * kKiB;

/// A copy of at most this size is left to a few warps, which move it in a few microseconds.
constexpr uint64_t kSmallCopyBytes = 32 * kKiB;

class WorkListBuilder {
 public:
  void add(const Participant& rank, std::span<const Task> transfers, std::span<const LocalCopy> copies) {
    forEachQueue(transfers, [&](std::span<const Task> queue) { addQueue(*rank.resources, queue); });
    for (const LocalCopy& copy : copies) {
      copies_.push_back(copy);
      if (copy.bytes <= kSmallCopyBytes) std::swap(copies_[smallCopies_++], copies_.back());
      copyBytes_ += std::max(copy.bytes, kCopyBytesPerBlock / kWorkerWarps);  // However small, it takes a warp.
    }
    if (rank.completion) completions_.push_back({rank.resources->state(), rank.completion});
  }

  [[nodiscard]] int blocks(int limit) const {
    const uint32_t most = static_cast<uint32_t>(limit) * TransferArguments::kLinksPerBlock;
    if (links_ > most) {
      fail(ncclInvalidUsage,
           "the group's sends and receives use {} links at once, and {} blocks serve at most {}; split it", links_,
           limit, most);
    }
    return static_cast<int>(std::clamp<uint64_t>(links_ + ceilDiv(copyBytes_, kCopyBytesPerBlock), 1, limit));
  }

  /// Fills the arguments, and uploads the list to the rank's GPU memory if it does not fit them.
  void place(TransferArguments& arguments, const Resources& rank, cudaStream_t stream) const {
    arguments.queues = queues_.size();
    arguments.copies = copies_.size();
    arguments.transfers = transfers_.size();
    arguments.completions = completions_.size();
    arguments.links = links_;
    arguments.smallCopies = smallCopies_;
    std::vector<std::byte> list;
    for (const auto part : {std::as_bytes(std::span(queues_)), std::as_bytes(std::span(copies_)),
                            std::as_bytes(std::span(transfers_)), std::as_bytes(std::span(completions_))}) {
      list.insert(list.end(), part.begin(), part.end());
    }
    if (list.size() <= arguments.list.size()) {
      std::ranges::copy(list, arguments.list.begin());
      return;
    }
    if (list.size() > sizeof(DeviceTables::workList)) {
      fail(ncclInvalidUsage, "a group holds at most about {} sends and receives on one GPU, and this one has {}",
           sizeof(DeviceTables::workList) / sizeof(Transfer) / 1000 * 1000, transfers_.size() + 2 * copies_.size());
    }
    std::byte* uploaded = rank.tables()->workList.data();
    arguments.uploadedList = uploaded;
    const auto piece = std::make_unique<UploadArguments>();
    for (size_t offset = 0; offset < list.size(); offset += piece->bytes.size()) {
      piece->to = uploaded + offset;
      std::memcpy(piece->bytes.data(), &list[offset], std::min(piece->bytes.size(), list.size() - offset));
      rank.runtime().launch(KernelId::SendRecvUpload, {}, piece.get(), stream);
    }
  }

 private:
  void addQueue(const Resources& rank, std::span<const Task> tasks) {
    const Shape& first = tasks.front().shape;
    const bool sends = first.collective == Collective::send;
    queues_.push_back(
        {rank.state(), rank.pairLinks(first.root, sends ? Direction::out : Direction::in),
         rank.pairLinks(first.root, Direction::out),
         sends && rank.streamBarrier() != nullptr ? rank.streamBarrier()->doorbellOf(first.root) : nullptr,
         static_cast<uint32_t>(transfers_.size()), static_cast<uint32_t>(tasks.size()), links_, sends});
    uint8_t channels = 0;
    for (const Task& task : tasks) {
      const Shape& shape = task.shape;
      std::byte* buffer = sends ? const_cast<std::byte*>(task.input) : task.output;
      transfers_.push_back(
          {buffer, shape.bytes, shape.rounds, shape.chunk, shape.channels, task.protocol, task.isSwap});
      channels = std::max(channels, shape.channels);
    }
    links_ += channels;
  }

  std::vector<TransferQueue> queues_;
  std::vector<LocalCopy> copies_;
  std::vector<Transfer> transfers_;
  std::vector<Completion> completions_;
  uint32_t links_ = 0;
  uint32_t smallCopies_ = 0;
  uint64_t copyBytes_ = 0;
};

void launchList(const WorkListBuilder& list, std::span<const Participant> ranks, cudaStream_t stream,
                Sending sending = Sending::always) {
  int limit = 0;
  for (const Participant& rank : ranks) {
    // At init, each communicator's channels were limited so that all its ranks on this GPU fit side by side. Nothing
    // promises that different communicators do, so their limits are not added up.
    const Connections& own = rank.resources->connections();
    const auto siblings =
        std::ranges::count(ranks, own.job, [](const Participant& other) { return other.resources->connections().job; });
    limit = std::max(limit, own.machine.maxChannels * static_cast<int>(siblings));
  }
  const int blocks = list.blocks(limit);
  const Resources& host = *ranks.front().resources;
  TransferArguments arguments;
  arguments.sending = sending;
  list.place(arguments, host, stream);
  launchFor(ranks, KernelId::SendRecv, {.blocks = blocks}, &arguments, stream);
}

uint64_t slotsFilledBy(std::span<const Task> queue) {
  uint64_t slots = 0;
  for (const Task& task : queue) slots += task.shape.rounds;
  return slots;
}

/// See Sending. Only the group's last launch adds to the completion counters.
void sendAhead(const Participant& rank, std::span<const std::span<const Task>> queues, cudaStream_t stream) {
  const Resources& own = *rank.resources;
  RoomCheckArguments roomCheck{own.state()};
  WorkListBuilder list;
  for (size_t i = 0; i < queues.size(); ++i) {
    RoomCheckArguments::Need& need = roomCheck.needs.at(i);
    need = {own.pairLinks(queues[i].front().shape.root, Direction::out), 0, uint32_t(slotsFilledBy(queues[i]))};
    for (const Task& task : queues[i]) need.channels = std::max<uint32_t>(need.channels, task.shape.channels);
    list.add({rank.resources}, queues[i], {});
  }
  own.runtime().launch(KernelId::BarrierCheckRoom, {.threads = static_cast<unsigned>(kWarp * queues.size())},
                       &roomCheck, stream);
  const Participant uncounted{rank.resources};
  launchList(list, {&uncounted, 1}, stream, Sending::ifAhead);
}

/// Between time-sliced ranks, enqueues stream waits so that the group's kernel finds its messages there and need not
/// spin. While the stream waits for one sender, no peer may be blocked on this rank. So there are no waits unless the
/// sends, and the receives from several senders, fit their links' slots.
Sending awaitSenders(const Participant& rank, cudaStream_t stream) {
  const Resources& own = *rank.resources;
  if (own.streamBarrier() == nullptr) return Sending::always;
  std::vector<std::span<const Task>> sends;
  std::vector<std::span<const Task>> receives;
  forEachQueue(rank.schedule->transfers, [&](std::span<const Task> queue) {
    (queue.front().shape.collective == Collective::send ? sends : receives).push_back(queue);
  });
  const uint64_t slots = own.connections().machine.routes[indexOf(Route::pair)].slots;
  const auto fits = [&](std::span<const Task> queue) { return slotsFilledBy(queue) <= slots; };
  if (receives.empty() || !std::ranges::all_of(sends, fits)) return Sending::always;
  if (receives.size() > 1 && !std::ranges::all_of(receives, fits)) return Sending::always;

  if (!sends.empty()) sendAhead(rank, sends, stream);
  std::vector<StreamBarrier::Sender> senders;
  for (const auto& queue : receives) {
    const int peer = queue.front().shape.root;
    senders.push_back({peer, own.pairLinks(peer, Direction::in)});
  }
  own.streamBarrier()->awaitSends(own.runtime(), {.rank = own.state(), .needsSendsAhead = !sends.empty()},
                                  std::move(senders), stream);
  return sends.empty() ? Sending::always : Sending::unlessAhead;
}

}  // namespace

void launchTransfers(std::span<const Participant> ranks, cudaStream_t stream) {
  const Sending sending = ranks.size() == 1 ? awaitSenders(ranks.front(), stream) : Sending::always;
  WorkListBuilder list;
  for (const Participant& rank : ranks) list.add(rank, rank.schedule->transfers, rank.schedule->copies);
  launchList(list, ranks, stream, sending);
}

void launchCopiesBefore(std::span<const Participant> ranks, cudaStream_t stream) {
  if (ranks.front().schedule->copiesBefore.empty()) return;
  WorkListBuilder list;
  for (const Participant& rank : ranks) list.add(rank, {}, rank.schedule->copiesBefore);
  launchList(list, ranks, stream);
}

}  // namespace braid::gpu
