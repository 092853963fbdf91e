#include "executor/cuda/turnstile.hpp"

namespace braid::gpu {
namespace {

size_t pageBytes() { return roundUp(sizeof(TurnstilePage), static_cast<size_t>(getpagesize())); }

Descriptor fetchPage(const ServiceAddress& first) {
  // Without MPS, loading kernels in many processes at once is slow.
  const Patience patience(Seconds(120));
  return PeerService::ask(first, {.kind = PeerService::Request::Kind::turnstile}, patience)
      .receiveDescriptor(patience, "the first rank on this GPU");
}

}  // namespace

Turnstile::Turnstile(int own, int sharers, const ServiceAddress& first)
    : own_(own),
      sharers_(sharers),
      file_(own == 0 ? createMemoryFile(pageBytes()) : fetchPage(first)),
      page_(file_, pageBytes()),
      onGpu_(reinterpret_cast<TurnstilePage*>(page_.onGpu())) {}

void Turnstile::share(const Socket& peer) const {
  peer.sendDescriptor(file_, Patience(PeerService::kPatience), "a peer");
}

void Turnstile::pass(const Runtime& runtime, const RankState& rank, cudaStream_t stream) const {
  const ArrivalArguments arguments{rank, onGpu_, own_, sharers_};
  runtime.launch(runtime.arrivalKernel(), {.threads = 1}, &arguments, stream);
  check(driver().cuStreamWaitValue32_(stream, reinterpret_cast<CUdeviceptr>(&onGpu_->bells[own_]), 1,
                                      CU_STREAM_WAIT_VALUE_GEQ),
        "wait for the ranks that share the GPU");
}

void Turnstile::holdOpen() const {
  storeRelease(reinterpret_cast<TurnstilePage*>(page_.onHost())->bells[own_].heldOpen, uint8_t{1});
}

}  // namespace braid::gpu
