#include "executor/cuda/timeslice/stream_barrier.hpp"

#include <utility>

namespace braid::gpu {
namespace {

/// Well within the five seconds in which a mismatch is reported.
constexpr Seconds kLongestGroupWait{1};

size_t pageBytes() { return roundUp(sizeof(DoorbellPage), static_cast<size_t>(getpagesize())); }

Descriptor fetchPage(const ServiceAddress& first) {
  // Without MPS, loading kernels in many processes at once is slow.
  const Deadline deadline(Seconds(120));
  return PeerService::ask(first, {.kind = PeerService::Request::Kind::streamBarrier}, deadline)
      .receiveDescriptor(deadline, "the first rank on this GPU");
}

void awaitDoorbell(const uint8_t& doorbell, cudaStream_t stream) {
  check(driver().cuStreamWaitValue32(stream, reinterpret_cast<CUdeviceptr>(&doorbell), 1, CU_STREAM_WAIT_VALUE_GEQ),
        "wait for the ranks that share the GPU");
}

}  // namespace

StreamBarrier::StreamBarrier(int rank, std::vector<int> sharers, const ServiceAddress& first)
    : own_(rank),
      sharers_(std::move(sharers)),
      file_(rank == sharers_.front() ? createMemoryFile(pageBytes()) : fetchPage(first)),
      page_(file_, pageBytes()),
      onGpu_(reinterpret_cast<DoorbellPage*>(page_.onGpu())) {}

void StreamBarrier::share(const Socket& peer) const {
  peer.sendDescriptor(file_, Deadline(PeerService::kTimeout), "a peer");
}

void StreamBarrier::pass(const Runtime& runtime, const RankState& rank, cudaStream_t stream) const {
  ArrivalArguments arguments{rank, onGpu_, own_};
  for (const int sharer : sharers_) arguments.sharers |= 1U << sharer;
  runtime.launch(runtime.arrivalKernel(), {.threads = 1}, &arguments, stream);
  awaitDoorbell(onGpu_->doorbells[own_][own_].rung, stream);
}

void StreamBarrier::awaitSends(const Runtime& runtime, InquiryArguments inquiry, std::vector<Sender> senders,
                               cudaStream_t stream) const {
  uint32_t* edges = senders.size() > 1 ? &onGpu_->groupEdges[own_] : nullptr;
  std::erase_if(senders, [&](const Sender& sender) { return !isSharer(sender.rank); });
  for (const Sender& sender : senders) {
    inquiry.doorbell = &onGpu_->doorbells[own_][sender.rank].rung;
    inquiry.link = sender.link;
    inquiry.groupEdges = &sender == &senders.front() ? edges : nullptr;
    runtime.launch(runtime.inquiryKernel(), {.threads = 1}, &inquiry, stream);
    awaitDoorbell(*inquiry.doorbell, stream);
    inquiry.link = nullptr;
    inquiry.groupEdges = &sender == &senders.back() ? edges : nullptr;
    runtime.launch(runtime.inquiryKernel(), {.threads = 1, .usesPdl = false}, &inquiry, stream);
  }
}

uint8_t* StreamBarrier::doorbellOf(int peer) const {
  return isSharer(peer) ? &onGpu_->doorbells[peer][own_].rung : nullptr;
}

void StreamBarrier::holdOpen() const {
  for (auto& doorbell : onHost().doorbells[own_]) storeRelease(doorbell.heldOpen, uint8_t{1});
}

void StreamBarrier::limitGroupWaits() {
  const uint32_t edges = loadRelaxed(onHost().groupEdges[own_]);
  if (std::exchange(edgesSeen_, edges) != edges) edgesSeenAt_ = Clock::now();
  const bool hasLasted = edges % 2 == 1 && Clock::now() - edgesSeenAt_ >= kLongestGroupWait;
  for (const int sender : sharers_) {
    if (sender != own_) storeRelaxed(onHost().doorbells[own_][sender].timedOut, static_cast<uint8_t>(hasLasted));
  }
}

}  // namespace braid::gpu
