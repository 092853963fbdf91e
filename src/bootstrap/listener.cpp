#include "bootstrap/listener.hpp"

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

Listener::Listener(const OnNetwork& place, size_t greetingBytes, std::function<bool(const Secret&)> knows)
    : greetingBytes_(greetingBytes), knows_(std::move(knows)) {
  const std::vector<Interface> all = listInterfaces();
  if (place.fixed) {
    // A name may stand for loopback on its own host, and an address may be translated on the way.
    addressList_ = *place.fixed;
    for (const IpAddress& host : {IpAddress::any(AF_INET), IpAddress::any(AF_INET6)}) {
      const std::vector<IpAddress> named = addressList_.hosts(host.family);
      const bool hasFamily =
          std::ranges::any_of(all, [&](const auto& own) { return own.address.family == host.family; });
      if (named.empty() || (!hasFamily && !listeners_.empty())) continue;
      const bool staysHere = addressList_.isLiteral != 0 && named.front().isLoopback();
      listeners_.push_back(Socket::listenOn((staysHere ? named.front() : host).at(addressList_.portOf(host.family))));
    }
    return;
  }
  const NetworkSettings settings = loadSettings().network;
  addressList_ = AddressList::advertising(chooseInterfaces(all, settings, place.preferred));
  addressList_.token = randomValue<uint64_t>() | 1;
  addressList_.network = networkIdentity(all);
  for (const int family : {AF_INET, AF_INET6}) {
    const std::vector<IpAddress> hosts = addressList_.hosts(family);
    if (hosts.empty()) continue;
    const IpAddress& first = hosts.front();
    const bool isNamed = !settings.interfaces.empty() && !first.isLinkLocal();
    const bool staysOnIt = hosts.size() == 1 && (isNamed || first.isLoopback());
    listeners_.push_back(Socket::listenOn((staysOnIt ? first : IpAddress::any(family)).at(0)));
    addressList_.portOf(family) = listeners_.back().address().port();
    if (!staysOnIt && addressList_.loopbackFamily == 0 && hasLoopback(all, family))
      addressList_.loopbackFamily = family;
  }
}

Listener::Listener(const OnNetwork& place, size_t greetingBytes, const Secret& secret)
    : Listener(place, greetingBytes, only(secret)) {}

Listener::Listener(const Address& local, size_t greetingBytes, const Secret& secret)
    : greetingBytes_(greetingBytes), knows_(only(secret)) {
  listeners_.push_back(Socket::listenOn(local));
}

void Listener::watch(std::vector<pollfd>& watched) const {
  for (const Socket& listener : listeners_) watched.push_back(listener.readable());
  for (const PendingConnection& stranger : strangers_) watched.push_back(stranger.guest.socket.readable());
}

Socket Listener::acceptOne() {
  for (const Socket& listener : listeners_) {
    while (Socket socket = listener.accept()) {
      if (addressList_.token == 0 || socket.sendSome(bytesOf(addressList_.token)) == sizeof addressList_.token)
        return socket;
    }
  }
  return {};
}

Listener::Progress Listener::hear(PendingConnection& stranger) const {
  Connection& guest = stranger.guest;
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

std::optional<Listener::Connection> Listener::accept() {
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
    Connection guest = std::move(strangers_[next].guest);
    strangers_.erase(strangers_.begin() + static_cast<ptrdiff_t>(next));
    if (progress == Progress::admitted) return guest;
  }
}

Listener::Connection Listener::await(const Deadline& deadline, std::string_view awaited) {
  for (;;) {
    if (auto guest = accept()) return std::move(*guest);
    deadline.check(awaited);
    std::vector<pollfd> watched;
    watch(watched);
    poll(watched.data(), watched.size(), Deadline::kCheckInterval.count());
  }
}

}  // namespace braid
