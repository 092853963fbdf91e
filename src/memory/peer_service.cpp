#include "memory/peer_service.hpp"

#include "base/log.hpp"
#include "base/system.hpp"

namespace braid::gpu {

PeerService::PeerService()
    : secret_(randomValue<Secret>()),
      listener_(std::make_unique<Listener>(Address::freshLocal(), sizeof(Request), secret_)) {}

Socket PeerService::ask(const ServiceAddress& peer, const Request& request, const Deadline& deadline) {
  return connectToListener(peer.address, peer.secret, bytesOf(request), deadline, "a peer's service");
}

void PeerService::start(Handler handler, Cleanup cleanup) {
  thread_ =
      startThread("braid-peers", std::bind_front(&PeerService::serve, this, std::move(handler), std::move(cleanup)));
}

void PeerService::stop() {
  stopping_.store(true, std::memory_order_release);
  wake();
  if (thread_.joinable()) thread_.join();
}

void PeerService::serve(const Handler& handler, const Cleanup& cleanup) {
  for (bool isUnfinished = false; !stopping_.load(std::memory_order_acquire);) {
    std::vector<pollfd> watched{waker_.readable()};
    listener_->watch(watched);
    poll(watched.data(), watched.size(), isUnfinished ? 2 : -1);
    waker_.clear();
    try {
      while (const auto peer = listener_->accept()) handler(peer->helloAs<Request>(), peer->socket);
      isUnfinished = cleanup();
    } catch (const std::exception& error) {
      // The peer sees its connection close, and carries on without this rank's mapping.
      log::info(log::kReg, "cannot serve a peer: {}", error.what());
      isUnfinished = true;
      std::this_thread::sleep_for(Deadline::kCheckInterval);
    }
  }
}

}  // namespace braid::gpu
