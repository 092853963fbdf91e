#include "executor/cuda/turnstile.hpp"

#include <utility>

namespace braid::gpu {
namespace {

/// Well within the five seconds in which a mismatch is reported.
constexpr Seconds kLongestGroupWait{1};

size_t pageBytes() { return roundUp(sizeof(TurnstilePage), static_cast<size_t>(getpagesize())); }

Descriptor fetchPage(const ServiceAddress& first) {
  // Without MPS, loading kernels in many processes at once is slow.
  const Patience patience(Seconds(120));
  return PeerService::ask(first, {.kind = PeerService::Request::Kind::turnstile}, patience)
      .receiveDescriptor(patience, "the first rank on this GPU");
}

void awaitBell(const uint8_t& bell, cudaStream_t stream) {
  check(driver().cuStreamWaitValue32_(stream, reinterpret_cast<CUdeviceptr>(&bell), 1, CU_STREAM_WAIT_VALUE_GEQ),
        "wait for the ranks that share the GPU");
}

}  // namespace

Turnstile::Turnstile(int rank, std::vector<int> sharers, const ServiceAddress& first)
    : own_(rank),
      sharers_(std::move(sharers)),
      file_(rank == sharers_.front() ? createMemoryFile(pageBytes()) : fetchPage(first)),
      page_(file_, pageBytes()),
      onGpu_(reinterpret_cast<TurnstilePage*>(page_.onGpu())) {}

void Turnstile::share(const Socket& peer) const {
  peer.sendDescriptor(file_, Patience(PeerService::kPatience), "a peer");
}

void Turnstile::pass(const Runtime& runtime, const RankState& rank, cudaStream_t stream) const {
  ArrivalArguments arguments{rank, onGpu_, own_};
  for (const int sharer : sharers_) arguments.sharers |= 1U << sharer;
  runtime.launch(runtime.arrivalKernel(), {.threads = 1}, &arguments, stream);
  awaitBell(onGpu_->bells[own_][own_].rung, stream);
}

void Turnstile::awaitSends(const Runtime& runtime, InquiryArguments inquiry, std::vector<Sender> senders,
                           cudaStream_t stream) const {
  uint32_t* edges = senders.size() > 1 ? &onGpu_->groupEdges[own_] : nullptr;
  std::erase_if(senders, [&](const Sender& sender) { return !isSharer(sender.rank); });
  for (const Sender& sender : senders) {
    inquiry.bell = &onGpu_->bells[own_][sender.rank].rung;
    inquiry.link = sender.link;
    inquiry.groupEdges = &sender == &senders.front() ? edges : nullptr;
    runtime.launch(runtime.inquiryKernel(), {.threads = 1}, &inquiry, stream);
    awaitBell(*inquiry.bell, stream);
    inquiry.link = nullptr;
    inquiry.groupEdges = &sender == &senders.back() ? edges : nullptr;
    runtime.launch(runtime.inquiryKernel(), {.threads = 1, .startsEarly = false}, &inquiry, stream);
  }
}

uint8_t* Turnstile::bellOf(int peer) const { return isSharer(peer) ? &onGpu_->bells[peer][own_].rung : nullptr; }

void Turnstile::holdOpen() const {
  for (auto& bell : onHost().bells[own_]) storeRelease(bell.heldOpen, uint8_t{1});
}

void Turnstile::limitGroupWaits() {
  const uint32_t edges = loadRelaxed(onHost().groupEdges[own_]);
  if (std::exchange(edgesSeen_, edges) != edges) edgesSeenAt_ = Clock::now();
  const bool hasLasted = edges % 2 == 1 && Clock::now() - edgesSeenAt_ >= kLongestGroupWait;
  for (const int sender : sharers_) {
    if (sender != own_) storeRelaxed(onHost().bells[own_][sender].isAjar, static_cast<uint8_t>(hasLasted));
  }
}

}  // namespace braid::gpu
