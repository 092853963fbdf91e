#include "bootstrap/gate.hpp"

namespace braid {
namespace {

/// Bounds the descriptors that silent clients can hold; past it, the oldest is dropped.
constexpr size_t kMaxStrangers = 256;

}  // namespace

Socket knock(const Address& gate, const Secret& secret, std::span<const std::byte> greeting, const Patience& patience,
             std::string_view peer) {
  std::vector<std::byte> opening(sizeof secret + greeting.size());
  std::ranges::copy(greeting, std::ranges::copy(bytesOf(secret), opening.begin()).out);
  Socket socket = Socket::connectTo(gate, patience, peer);
  socket.send(opening, patience, peer);
  return socket;
}

Gate::Gate(const Address& address, size_t greetingBytes, std::function<bool(const Secret&)> knows)
    : listener_(Socket::listenOn(address)),
      address_(listener_.address()),
      greetingBytes_(greetingBytes),
      knows_(std::move(knows)) {}

Gate::Gate(const Address& address, size_t greetingBytes, const Secret& secret)
    : Gate(address, greetingBytes, [secret](const Secret& given) { return given == secret; }) {}

void Gate::watch(std::vector<pollfd>& watched) const {
  watched.push_back(listener_.readable());
  for (const Stranger& stranger : strangers_) watched.push_back(stranger.guest.socket.readable());
}

Gate::Progress Gate::hear(Stranger& stranger) const {
  Guest& guest = stranger.guest;
  while (stranger.received < sizeof(Secret) + greetingBytes_) {
    const auto got = guest.socket.receiveSome(
        stranger.received < sizeof(Secret) ? writableBytesOf(guest.secret).subspan(stranger.received)
                                           : std::span(guest.greeting).subspan(stranger.received - sizeof(Secret)));
    if (!got) return Progress::refused;
    if (*got == 0) return Progress::waiting;
    stranger.received += *got;
    if (stranger.received == sizeof(Secret) && !knows_(guest.secret)) return Progress::refused;
  }
  return Progress::admitted;
}

std::optional<Gate::Guest> Gate::admit() {
  for (size_t next = 0;;) {
    if (next == strangers_.size()) {
      Socket socket = listener_.accept();
      if (!socket) return std::nullopt;
      if (strangers_.size() == kMaxStrangers) strangers_.pop_front();
      next = strangers_.size();
      strangers_.push_back(
          {.guest = {.socket = std::move(socket), .greeting = std::vector<std::byte>(greetingBytes_)}});
    }
    const Progress progress = hear(strangers_[next]);
    if (progress == Progress::waiting) {
      ++next;
      continue;
    }
    Guest guest = std::move(strangers_[next].guest);
    strangers_.erase(strangers_.begin() + static_cast<ptrdiff_t>(next));
    if (progress == Progress::admitted) return guest;
  }
}

Gate::Guest Gate::await(const Patience& patience, std::string_view awaited) {
  for (;;) {
    if (auto guest = admit()) return std::move(*guest);
    patience.check(awaited);
    std::vector<pollfd> watched;
    watch(watched);
    poll(watched.data(), watched.size(), Patience::kNap.count());
  }
}

}  // namespace braid
