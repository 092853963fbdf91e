// The launches of sends, receives and local copies: a group's own, and those of a lowered collective.
#include <algorithm>
#include <cstring>
#include <map>

#include "algorithm/algorithms.hpp"
#include "executor/cuda/host/launches.hpp"

namespace braid::gpu {
namespace {

/// What one rank has for the SendRecv kernel.
struct Work {
  std::span<const Task> transfers;  ///< In queues.
  std::span<const LocalCopy> copies;
};

uint32_t linksOf(std::span<const Task> queue) {
  return std::ranges::max(queue, {}, [](const Task& task) { return task.shape.channels; }).shape.channels;
}

class WorkListBuilder {
 public:
  /// Call it once for each rank.
  void add(const Participant& rank, std::span<const Task> transfers, std::span<const LocalCopy> copies) {
    const uint32_t firstLink = links_;
    forEachQueue(transfers, [&](std::span<const Task> queue) { addQueue(*rank.resources, queue, links_ - firstLink); });
    mostLinksOfRank_ = std::max(mostLinksOfRank_, links_ - firstLink);
    for (const LocalCopy& copy : copies) {
      copies_.push_back(copy);
      if (copy.bytes <= kSmallCopyBytes) std::swap(copies_[smallCopies_++], copies_.back());
      copyBytes_ += copyWeightOf(copy.bytes);
    }
    if (rank.completion) completions_.push_back({rank.resources->state(), rank.completion});
  }

  /// Whether one launch of at most so many blocks can serve all the links.
  [[nodiscard]] bool fits(int limit) const {
    return links_ <= uint32_t(limit) * TransferArguments::kLinksPerBlock && mostLinksOfRank_ <= kMostLinksOfRank;
  }

  [[nodiscard]] int blocks(int limit) const {
    if (!fits(limit)) {
      fail(ncclInvalidUsage, "the group's sends and receives use {} links at once, too many for {} blocks; split it",
           links_, limit);
    }
    return static_cast<int>(std::clamp<uint64_t>(links_ + ceilDiv(copyBytes_, kCopyBytesPerBlock), 1, limit));
  }

  [[nodiscard]] bool usesPool() const { return std::ranges::any_of(transfers_, &Transfer::usesPool); }

  /// The size of the list. Throws if a rank has no room for it.
  [[nodiscard]] size_t checkedBytes() const {
    size_t bytes = 0;
    for (const auto part : parts()) bytes += part.size();
    if (bytes > sizeof(DeviceTables::workList)) {
      fail(ncclInvalidUsage, "a group holds at most about {} sends and receives on one GPU, and this one has {}",
           sizeof(DeviceTables::workList) / sizeof(Transfer) / 1000 * 1000, transfers_.size() + 2 * copies_.size());
    }
    return bytes;
  }

  /// Fills the arguments, and uploads the list to the rank's GPU memory if it does not fit them. Returns how
  /// much of `to.list` it has filled, which after an upload is none.
  size_t place(LongTransferList& to, const Resources& rank, cudaStream_t stream) const {
    TransferArguments& arguments = to.head;
    arguments.queues = queues_.size();
    arguments.copies = copies_.size();
    arguments.transfers = transfers_.size();
    arguments.completions = completions_.size();
    arguments.links = links_;
    arguments.smallCopies = smallCopies_;
    arguments.continuesCall = continuesCall_;
    const size_t bytes = checkedBytes();
    const auto joinAt = [&](std::byte* next) {
      for (const auto part : parts()) next = std::ranges::copy(part, next).out;
    };
    if (bytes <= to.list.size()) {
      joinAt(to.list.data());
      return bytes;
    }
    std::vector<std::byte> list(bytes);
    joinAt(list.data());
    arguments.uploadedList = uploadWorkList(rank, list, stream);
    return 0;
  }

 private:
  [[nodiscard]] std::array<std::span<const std::byte>, 4> parts() const {
    return {std::as_bytes(std::span(queues_)), std::as_bytes(std::span(copies_)), std::as_bytes(std::span(transfers_)),
            std::as_bytes(std::span(completions_))};
  }

  void addQueue(const Resources& rank, std::span<const Task> tasks, uint32_t earlierLinksOfRank) {
    const Shape& first = tasks.front().shape;
    const bool sends = first.collective == Collective::send;
    const Route route = routeOf(first.algorithm);
    const Direction direction = sends ? Direction::out : Direction::in;
    continuesCall_ = tasks.front().continuesCall;
    queues_.push_back(
        {rank.state(), rank.transferLinks(route, first.root, direction),
         rank.transferLinks(route, first.root, Direction::out),
         sends && rank.streamBarrier() != nullptr ? rank.streamBarrier()->doorbellOf(first.root) : nullptr,
         static_cast<uint32_t>(transfers_.size()), static_cast<uint32_t>(tasks.size()), links_, earlierLinksOfRank,
         sends, rank.isLarge()});
    for (const Task& task : tasks) {
      const Shape& shape = task.shape;
      std::byte* buffer = sends ? const_cast<std::byte*>(task.input) : task.output;
      transfers_.push_back({buffer, shape.bytes, shape.rounds, shape.chunk, shape.channels, task.protocol, task.isSwap,
                            shape.usesPool != 0 && rank.pooledSlotBytes(shape.root) > shape.chunk});
    }
    links_ += linksOf(tasks);
  }

  std::vector<TransferQueue> queues_;
  std::vector<LocalCopy> copies_;
  std::vector<Transfer> transfers_;
  std::vector<Completion> completions_;
  uint32_t links_ = 0;
  uint32_t mostLinksOfRank_ = 0;
  uint32_t smallCopies_ = 0;
  uint64_t copyBytes_ = 0;
  bool continuesCall_ = false;
};

int mostBlocks(std::span<const Participant> ranks) {
  int limit = 0;
  for (const Participant& rank : ranks) {
    // At init, each communicator's channels were limited so that all its ranks on this GPU fit side by side. Nothing
    // promises that different communicators do, so their limits are not added up.
    const Connections& own = rank.resources->connections();
    const auto siblings =
        std::ranges::count(ranks, own.job, [](const Participant& other) { return other.resources->connections().job; });
    limit = std::max(limit, own.machine.maxChannels * static_cast<int>(siblings));
  }
  return std::min(limit, SuspendedBlocks::kMostBlocks);
}

void launchList(const WorkListBuilder& list, std::span<const Participant> ranks, cudaStream_t stream, Sending sending) {
  const int blocks = list.blocks(mostBlocks(ranks));
  const Resources& host = *ranks.front().resources;
  LongTransferList whole;
  TransferArguments& arguments = whole.head;
  arguments.sending = sending;
  // A communicator of one rank waits for nobody, and so has no blocks reserved for it (admission.hpp).
  const auto hasPeers = [](const Participant& rank) { return rank.resources->connections().machine.ranks > 1; };
  const auto withPeers = static_cast<int>(std::ranges::count_if(ranks, hasPeers));
  if (withPeers > 0)
    arguments.admission = std::ranges::find_if(ranks, hasPeers)->resources->admission(ceilDiv(blocks, withPeers));
  arguments.suspendedBlocks = &host.state().device->suspendedBlocks;
  const bool isShort = list.place(whole, host, stream) <= sizeof(ShortTransferList::list);
  arguments.joinsHalves = list.usesPool() && arguments.links <= static_cast<uint32_t>(blocks) && arguments.copies == 0;
  // Only SendRecvAdmitted has the code for lowered collectives and large communicators, which would slow small sends.
  const auto isLarge = [](const Participant& rank) { return rank.resources->isLarge(); };
  const bool isPlain = arguments.admission.isExempt && !arguments.continuesCall && std::ranges::none_of(ranks, isLarge);
  const KernelId plain = list.usesPool() ? KernelId::SendRecvPooled
                         : isShort       ? KernelId::SendRecv
                                         : KernelId::SendRecvLong;
  launchFor(ranks, isPlain ? plain : KernelId::SendRecvAdmitted, {.blocks = blocks}, &whole, stream);
}

/// Orders a rank's queues for waves. Both ends of a link give the same result.
std::pair<uint64_t, int> placeInWaves(const Participant& rank, const Shape& transfer) {
  const int ahead = std::abs(transfer.root - transfer.rank);
  return {rank.resources->connections().job, std::min(ahead, transfer.ranks - ahead)};
}

/// A launch serves only so many links. Where there are more, the peers are taken in waves, nearest first. Ranks may cut
/// that order into waves differently and still not deadlock, since both ends of the first unfinished pair are serving
/// it. That holds if the peers post their sides in one group each, as in an all-to-all. `workOf(rank)` gives a
/// rank's Work, and `visit` gets each wave's list.
template <class WorkOf, class Visit>
void forEachWave(std::span<const Participant> ranks, WorkOf workOf, Visit visit) {
  WorkListBuilder whole;
  for (const Participant& rank : ranks) whole.add(rank, workOf(rank).transfers, workOf(rank).copies);
  if (whole.fits(mostBlocks(ranks))) return visit(whole);

  std::map<std::pair<uint64_t, int>, uint32_t> linksAt;
  for (const Participant& rank : ranks) {
    forEachQueue(workOf(rank).transfers, [&](std::span<const Task> queue) {
      linksAt[placeInWaves(rank, queue.front().shape)] += linksOf(queue);
    });
  }
  const uint32_t most = std::min<uint32_t>(mostBlocks(ranks) * TransferArguments::kLinksPerBlock, kMostLinksOfRank);
  for (auto first = linksAt.begin(); first != linksAt.end();) {
    auto last = first;
    for (uint32_t links = first->second;
         std::next(last) != linksAt.end() && (links += std::next(last)->second) <= most;)
      ++last;
    WorkListBuilder wave;
    for (const Participant& rank : ranks) {
      std::vector<Task> transfers;
      std::ranges::copy_if(workOf(rank).transfers, std::back_inserter(transfers), [&](const Task& task) {
        const auto place = placeInWaves(rank, task.shape);
        return first->first <= place && place <= last->first;
      });
      wave.add(rank, transfers, first == linksAt.begin() ? workOf(rank).copies : std::span<const LocalCopy>());
    }
    visit(wave);
    first = std::next(last);
  }
}

template <class WorkOf>
void launchInWaves(std::span<const Participant> ranks, WorkOf workOf, cudaStream_t stream, Sending sending) {
  forEachWave(ranks, workOf, [&](const WorkListBuilder& wave) { launchList(wave, ranks, stream, sending); });
}

Work ownWorkOf(const Participant& rank) { return {rank.schedule->transfers, rank.schedule->copies}; }

uint64_t slotsFilledBy(std::span<const Task> queue) {
  uint64_t slots = 0;
  for (const Task& task : queue) slots += task.shape.rounds;
  return slots;
}

/// See Sending. This launch adds nothing to the completion counters.
void sendAhead(const Participant& rank, std::span<const std::span<const Task>> queues, cudaStream_t stream) {
  const Resources& own = *rank.resources;
  RoomCheckArguments roomCheck{own.state()};
  WorkListBuilder list;
  for (size_t i = 0; i < queues.size(); ++i) {
    RoomCheckArguments::Need& need = roomCheck.needs.at(i);
    need = {own.transferLinks(Route::pair, queues[i].front().shape.root, Direction::out), linksOf(queues[i]),
            uint32_t(slotsFilledBy(queues[i]))};
  }
  // A schedule's sends come before its receives.
  list.add({rank.resources}, {queues.front().begin(), queues.back().end()}, {});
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
    senders.push_back({peer, own.transferLinks(Route::pair, peer, Direction::in)});
  }
  own.streamBarrier()->awaitSends(rank.waiterOn(stream), {.rank = own.state(), .needsSendsAhead = !sends.empty()},
                                  std::move(senders));
  return sends.empty() ? Sending::always : Sending::unlessAhead;
}

}  // namespace

void checkTransfers(std::span<const Participant> ranks) {
  forEachWave(ranks, ownWorkOf, [](const WorkListBuilder& wave) { std::ignore = wave.checkedBytes(); });
}

void launchTransfers(std::span<const Participant> ranks, cudaStream_t stream) {
  const Sending sending = ranks.size() == 1 ? awaitSenders(ranks.front(), stream) : Sending::always;
  launchInWaves(ranks, ownWorkOf, stream, sending);
}

void launchLowered(std::span<const Participant> ranks, size_t index, cudaStream_t stream) {
  const auto exchangesOf = [&](const Participant& rank) {
    return std::span(rank.schedule->loweredOf(rank.schedule->collectives[index])->exchanges);
  };
  for (size_t exchange = 0; exchange < exchangesOf(ranks.front()).size(); ++exchange) {
    const auto workOf = [&](const Participant& rank) {
      const auto& [transfers, copies] = exchangesOf(rank)[exchange];
      return Work{transfers, copies};
    };
    const auto hasWork = [&](const Participant& rank) {
      return !workOf(rank).transfers.empty() || !workOf(rank).copies.empty();
    };
    if (std::ranges::any_of(ranks, hasWork)) launchInWaves(ranks, workOf, stream, Sending::always);
  }
}

const std::byte* uploadWorkList(const Resources& rank, std::span<const std::byte> list, cudaStream_t stream) {
  std::byte* uploaded = rank.tables()->workList.data();
  const auto piece = std::make_unique<UploadArguments>();
  for (size_t offset = 0; offset < list.size(); offset += piece->bytes.size()) {
    piece->to = uploaded + offset;
    std::memcpy(piece->bytes.data(), &list[offset], std::min(piece->bytes.size(), list.size() - offset));
    rank.runtime().launch(KernelId::SendRecvUpload, {}, piece.get(), stream);
  }
  return uploaded;
}

}  // namespace braid::gpu
