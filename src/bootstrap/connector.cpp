#include "bootstrap/connector.hpp"

#include <algorithm>

#include "bootstrap/interfaces.hpp"

namespace braid {
namespace {

std::vector<std::byte> openingOf(const Secret& secret, std::span<const std::byte> greeting) {
  std::vector<std::byte> opening(sizeof secret + greeting.size());
  std::ranges::copy(greeting, std::ranges::copy(bytesOf(secret), opening.begin()).out);
  return opening;
}

std::vector<Address> waysTo(const AddressList& listener) {
  const std::vector<Interface> own = listInterfaces();
  if (listener.loopbackFamily != 0 && listener.network == networkIdentity(own)) {
    return {IpAddress::loopback(listener.loopbackFamily).at(listener.portOf(listener.loopbackFamily))};
  }
  std::vector<Address> ways;
  for (const IpAddress& host : listener.hosts()) {
    const size_t before = ways.size();
    for (const Interface& through : own) {
      if (host.isLinkLocal() && through.scope != 0)
        ways.push_back(host.at(listener.portOf(host.family), through.scope));
    }
    if (ways.size() == before) ways.push_back(host.at(listener.portOf(host.family)));
  }
  return ways;
}

}  // namespace

Connector::Connector(const AddressList& listener, const Secret& secret, std::span<const std::byte> greeting,
                     std::string peer)
    : token_(listener.token), opening_(openingOf(secret, greeting)), peer_(std::move(peer)) {
  if (!listener.isValid()) fail(ncclInternalError, "the addresses of {} are malformed", peer_);
  for (const Address& way : waysTo(listener)) attempts_.push_back({way});
}

void Connector::watch(std::vector<pollfd>& watched) const {
  for (const Attempt& attempt : attempts_) {
    if (attempt.socket) watched.push_back(attempt.socket.readable());
  }
}

bool Connector::hear(Attempt& attempt) const {
  const auto got = attempt.socket.receiveSome(writableBytesOf(attempt.token).subspan(attempt.received));
  if (got) attempt.received += *got;
  if (got && attempt.received < sizeof attempt.token) return false;
  const bool isStranger = got && attempt.token != token_;
  // A new connection always has room for so few bytes.
  if (got && !isStranger && attempt.socket.sendSome(opening_) == opening_.size()) return true;
  attempt.failure = isStranger ? "Something else answered" : whyEnded();
  attempt.socket = {};
  return false;
}

std::optional<Socket> Connector::advance() {
  for (;;) {
    bool isPending = false;
    for (Attempt& attempt : attempts_) {
      if (attempt.socket && hear(attempt)) return std::move(attempt.socket);
      isPending |= static_cast<bool>(attempt.socket);
    }
    if (isPending && (started_ == attempts_.size() || Clock::now() < lastStart_ + kStagger)) return std::nullopt;
    if (started_ == attempts_.size()) fail(ncclRemoteError, "cannot connect to {}; tried {}", peer_, describe());
    Attempt& next = attempts_[started_++];
    lastStart_ = Clock::now();
    next.socket = Socket::dial(next.address);
    if (!next.socket) next.failure = whyEnded();
  }
}

std::string Connector::describe() const {
  std::vector<std::string> lines;
  lines.reserve(attempts_.size());
  for (const Attempt& attempt : attempts_) {
    lines.push_back(
        text("{} ({})", attempt.address.toString(), attempt.failure.empty() ? "No answer" : attempt.failure));
  }
  return join(lines, ", ");
}

Socket connectToListener(const AddressList& listener, const Secret& secret, std::span<const std::byte> greeting,
                         const Deadline& deadline, std::string_view peer) {
  Connector knocking(listener, secret, greeting, std::string(peer));
  for (;;) {
    if (auto socket = knocking.advance()) return std::move(*socket);
    deadline.check(deadline.expired() ? text("{}; tried {}", peer, knocking.describe()) : std::string(peer));
    std::vector<pollfd> watched;
    knocking.watch(watched);
    poll(watched.data(), watched.size(), Connector::kStagger.count());
  }
}

Socket connectToListener(const Address& listener, const Secret& secret, std::span<const std::byte> greeting,
                         const Deadline& deadline, std::string_view peer) {
  Socket socket = Socket::connectTo(listener, deadline, peer);
  socket.send(openingOf(secret, greeting), deadline, peer);
  return socket;
}

}  // namespace braid
