#include "bootstrap/gate.hpp"

#include "base/settings.hpp"
#include "base/system.hpp"
#include "bootstrap/interfaces.hpp"

namespace braid {
namespace {

/// Bounds the descriptors that silent clients can hold; past it, the oldest is dropped.
constexpr size_t kMaxStrangers = 256;

std::function<bool(const Secret&)> only(const Secret& secret) {
  return [secret](const Secret& given) { return given == secret; };
}

}  // namespace

Gate::Gate(const OnNetwork& place, size_t greetingBytes, std::function<bool(const Secret&)> knows)
    : greetingBytes_(greetingBytes), knows_(std::move(knows)) {
  const std::vector<Interface> all = listInterfaces();
  if (place.fixed) {
    // A name may stand for loopback on its own host, and an address may be translated on the way.
    contact_ = *place.fixed;
    for (const IpAddress& host : {IpAddress::any(AF_INET), IpAddress::any(AF_INET6)}) {
      const std::vector<IpAddress> named = contact_.hosts(host.family);
      const bool hasFamily =
          std::ranges::any_of(all, [&](const auto& own) { return own.address.family == host.family; });
      if (named.empty() || (!hasFamily && !listeners_.empty())) continue;
      const bool staysHere = contact_.isLiteral != 0 && named.front().isLoopback();
      listeners_.push_back(Socket::listenOn((staysHere ? named.front() : host).at(contact_.portOf(host.family))));
    }
    return;
  }
  const NetworkSettings settings = loadSettings().network;
  contact_ = Contact::advertising(chooseInterfaces(all, settings, place.preferred));
  contact_.token = randomValue<uint64_t>() | 1;
  contact_.network = networkIdentity(all);
  for (const int family : {AF_INET, AF_INET6}) {
    const std::vector<IpAddress> hosts = contact_.hosts(family);
    if (hosts.empty()) continue;
    const IpAddress& first = hosts.front();
    const bool isNamed = !settings.interfaces.empty() && !first.isLinkLocal();
    const bool staysOnIt = hosts.size() == 1 && (isNamed || first.isLoopback());
    listeners_.push_back(Socket::listenOn((staysOnIt ? first : IpAddress::any(family)).at(0)));
    contact_.portOf(family) = listeners_.back().address().port();
    if (!staysOnIt && contact_.loopbackFamily == 0 && hasLoopback(all, family)) contact_.loopbackFamily = family;
  }
}

Gate::Gate(const OnNetwork& place, size_t greetingBytes, const Secret& secret)
    : Gate(place, greetingBytes, only(secret)) {}

Gate::Gate(const Address& local, size_t greetingBytes, const Secret& secret)
    : greetingBytes_(greetingBytes), knows_(only(secret)) {
  listeners_.push_back(Socket::listenOn(local));
}

void Gate::watch(std::vector<pollfd>& watched) const {
  for (const Socket& listener : listeners_) watched.push_back(listener.readable());
  for (const Stranger& stranger : strangers_) watched.push_back(stranger.guest.socket.readable());
}

Socket Gate::acceptOne() {
  for (const Socket& listener : listeners_) {
    while (Socket socket = listener.accept()) {
      if (contact_.token == 0 || socket.sendSome(bytesOf(contact_.token)) == sizeof contact_.token) return socket;
    }
  }
  return {};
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
      Socket socket = acceptOne();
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
