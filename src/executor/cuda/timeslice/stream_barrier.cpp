#include "executor/cuda/timeslice/stream_barrier.hpp"

#include <utility>

namespace braid::gpu {
namespace {

/// This is well within the five seconds in which Braid promises to report a mismatch.
constexpr Seconds kLongestGroupWait{1};

size_t pageBytes() { return roundUp(sizeof(DoorbellPage), static_cast<size_t>(getpagesize())); }

Descriptor fetchPage(const ServiceAddress& first) {
  // The first member may still be loading its kernels, which is slow when many time-sliced processes do it at once.
  const Deadline deadline(Seconds(120));
  return PeerService::ask(first, {.kind = PeerService::Request::Kind::doorbellPage}, deadline)
      .receiveDescriptor(deadline, "the first rank on this GPU");
}

void awaitDoorbell(const uint8_t& doorbell, const StreamBarrier::Waiter& waiter) {
  if (waiter.spins) {
    const DoorbellArguments arguments{reinterpret_cast<const uint32_t*>(&doorbell)};
    return waiter.runtime.launch(KernelId::BarrierSpin, {.threads = 1, .usesPdl = false}, &arguments, waiter.stream);
  }
  check(driver().cuStreamWaitValue32(waiter.stream, reinterpret_cast<CUdeviceptr>(&doorbell), 1,
                                     CU_STREAM_WAIT_VALUE_GEQ),
        "wait for the ranks that share the GPU");
}

}  // namespace

StreamBarrier::StreamBarrier(int rank, std::vector<int> members, const ServiceAddress& first)
    : rank_(rank),
      members_(std::move(members)),
      file_(rank == members_.front() ? createMemoryFile(pageBytes()) : fetchPage(first)),
      page_(file_, pageBytes()),
      onGpu_(reinterpret_cast<DoorbellPage*>(page_.onGpu())) {}

void StreamBarrier::share(const Socket& peer) const {
  peer.sendDescriptor(file_, Deadline(PeerService::kTimeout), "a peer");
}

void StreamBarrier::pass(const Waiter& waiter, const RankState& rank) const {
  ArrivalArguments arguments{rank, onGpu_, rank_};
  for (const int member : members_) arguments.sharers |= 1U << member;
  waiter.runtime.launch(KernelId::BarrierArrive, {.threads = 1}, &arguments, waiter.stream);
  awaitDoorbell(onGpu_->doorbells[rank_][rank_].rung, waiter);
}

void StreamBarrier::awaitSends(const Waiter& waiter, SenderCheckArguments arguments,
                               std::vector<Sender> senders) const {
  uint32_t* edges = senders.size() > 1 ? &onGpu_->groupEdges[rank_] : nullptr;
  std::erase_if(senders, [&](const Sender& sender) { return !isMember(sender.rank); });
  // Each wait lies between two launches. The first arms the doorbell and records, for stall reports, which link the
  // stream waits for. The second, with no link, clears that record.
  for (const Sender& sender : senders) {
    arguments.doorbell = &onGpu_->doorbells[rank_][sender.rank].rung;
    arguments.link = sender.link;
    arguments.groupEdges = &sender == &senders.front() ? edges : nullptr;
    waiter.runtime.launch(KernelId::BarrierCheckSender, {.threads = 1}, &arguments, waiter.stream);
    awaitDoorbell(*arguments.doorbell, waiter);
    arguments.link = nullptr;
    arguments.groupEdges = &sender == &senders.back() ? edges : nullptr;
    waiter.runtime.launch(KernelId::BarrierCheckSender, {.threads = 1, .usesPdl = false}, &arguments, waiter.stream);
  }
}

uint8_t* StreamBarrier::doorbellOf(int peer) const {
  return isMember(peer) ? &onGpu_->doorbells[peer][rank_].rung : nullptr;
}

void StreamBarrier::holdOpen() const {
  for (auto& doorbell : onHost().doorbells[rank_]) storeRelease(doorbell.heldOpen, uint8_t{1});
}

void StreamBarrier::limitGroupWaits() {
  const uint32_t edges = loadRelaxed(onHost().groupEdges[rank_]);
  if (std::exchange(edgesSeen_, edges) != edges) edgesSeenAt_ = Clock::now();
  const bool hasLasted = edges % 2 == 1 && Clock::now() - edgesSeenAt_ >= kLongestGroupWait;
  for (const int sender : members_) {
    if (sender != rank_) storeRelaxed(onHost().doorbells[rank_][sender].timedOut, static_cast<uint8_t>(hasLasted));
  }
}

}  // namespace braid::gpu
