#include "bootstrap/control_links.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cerrno>
#include <climits>

namespace braid {
namespace {

/// Not every address of a dead rank refuses, since some may lead nowhere. A live one answers well within this.
constexpr std::chrono::milliseconds kTimeToAnswerAgain{1000};
/// By then a dial has tried every address.
constexpr std::chrono::milliseconds kTimeToTryAll{1000};

void probeWhileIdle(const Socket& socket, Seconds limit) {
  constexpr double kLongestInterval = 3600;
  const auto set = [&](int level, int option, double value) {
    const int number = static_cast<int>(std::clamp<double>(value, 1, INT_MAX));
    setsockopt(socket.readable().fd, level, option, &number, sizeof number);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, std::min(limit.count() / 6, kLongestInterval));
  set(IPPROTO_TCP, TCP_KEEPINTVL, std::min(limit.count() / 12, kLongestInterval));
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, limit.count() * 1000);
}

bool hasTimedOut(const pollfd& polled) {
  int error = 0;
  socklen_t size = sizeof error;
  if ((polled.revents & POLLERR) != 0) getsockopt(polled.fd, SOL_SOCKET, SO_ERROR, &error, &size);
  return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
}

}  // namespace

ControlLinks::ControlLinks(const Secret& secret, int rank, int ranks, Seconds peerTimeout, Handler& handler)
    : secret_(secret),
      rank_(rank),
      peerTimeout_(peerTimeout),
      handler_(handler),
      listener_(Listener::OnNetwork{}, sizeof rank_, secret),
      addressLists_(ranks) {}

void ControlLinks::reach(int peer) {
  const std::optional<AddressList>& addressList = addressLists_[peer];
  if (peer == rank_ || !addressList || isConnected(peer) || dials_.contains(peer)) return;
  dials_.emplace(peer, Dial{Connector(*addressList, secret_, bytesOf(rank_), text("rank {}", peer)), Clock::now()});
  wake();
}

bool ControlLinks::isConnected(int peer) const {
  return std::ranges::find(connections_, peer, &Connection::peer) != connections_.end();
}

std::vector<int> ControlLinks::connectedPeers() const {
  std::vector<int> peers;
  for (const Connection& connection : connections_) {
    if (std::ranges::count(peers, connection.peer) == 0) peers.push_back(connection.peer);
  }
  return peers;
}

void ControlLinks::send(int peer, std::span<const std::byte> frames) {
  const auto connection = std::ranges::find(connections_, peer, &Connection::peer);
  if (connection == connections_.end() || frames.empty()) return;
  connection->unsent.insert(connection->unsent.end(), frames.begin(), frames.end());
  flush(*connection);
  if (!connection->unsent.empty()) wake();
}

void ControlLinks::flush(Connection& connection) {
  Bytes& unsent = connection.unsent;
  // If the connection has ended, reading tells how.
  const size_t sent = connection.socket.sendSome(unsent).value_or(unsent.size());
  unsent.erase(unsent.begin(), unsent.begin() + static_cast<ptrdiff_t>(sent));
}

bool ControlLinks::isBusy() const {
  if (connections_.empty()) return !dials_.empty();
  return std::ranges::any_of(connections_, [](const Connection& each) { return !each.unsent.empty(); });
}

void ControlLinks::watch(std::vector<pollfd>& watched, std::chrono::milliseconds& limit) const {
  watched.push_back(waker_.readable());
  for (const Connection& connection : connections_) {
    watched.push_back(connection.socket.readable());
    if (!connection.unsent.empty()) watched.back().events |= POLLOUT;
  }
  listener_.watch(watched);
  for (const auto& [peer, dial] : dials_) {
    dial.connector.watch(watched);
    if (Clock::now() - dial.start < kTimeToTryAll) limit = std::min(limit, Connector::kStagger);
  }
}

void ControlLinks::serve(std::span<const pollfd> polled) {
  if (polled.front().revents != 0) waker_.clear();
  auto entry = polled.begin() + 1;
  for (auto next = connections_.begin(); next != connections_.end(); ++entry) {
    const auto connection = next++;
    if (entry->revents == 0) continue;
    const bool timedOut = hasTimedOut(*entry);
    if (!connection->unsent.empty()) flush(*connection);
    if (!read(*connection)) drop(connection, timedOut);
  }
  if (std::any_of(entry, polled.end(), [](const pollfd& each) { return each.revents != 0; })) admitGuests();
  advanceDials();
}

void ControlLinks::admitGuests() {
  while (auto guest = listener_.accept()) {
    const auto peer = guest->helloAs<int32_t>();
    if (peer >= 0 && peer < std::ssize(addressLists_) && peer != rank_) add(std::move(guest->socket), peer);
  }
}

void ControlLinks::advanceDials() {
  for (auto next = dials_.begin(); next != dials_.end();) {
    const auto current = next++;
    const int peer = current->first;
    Dial& dial = current->second;
    const auto age = Clock::now() - dial.start;
    std::optional<Socket> socket;
    const DepartureKind how = dial.followsEnd || age < kTimeToTryAll ? DepartureKind::died : DepartureKind::silent;
    try {
      socket = dial.connector.advance();
      // A stopped rank answers only when it runs again.
      if (!socket && addressLists_[peer] && (!dial.followsEnd || age < kTimeToAnswerAgain)) continue;
    } catch (const Error& error) {
      if (error.code() != ncclRemoteError) {
        dials_.erase(current);
        throw;  // The fault is this rank's own, such as a lack of descriptors.
      }
    }
    const std::string tried = socket ? "" : dial.connector.describe();
    dials_.erase(current);
    if (socket) {
      add(std::move(*socket), peer);
    } else if (!isConnected(peer)) {
      handler_.lost(peer, how, tried);
    }
  }
}

void ControlLinks::add(Socket socket, int peer) {
  probeWhileIdle(socket, peerTimeout_);
  const bool isFirst = !isConnected(peer);
  connections_.push_back({std::move(socket), peer});
  if (isFirst) handler_.opened(peer);
}

bool ControlLinks::read(Connection& connection) {
  std::array<std::byte, size_t{16} * 1024> arrived;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const auto got = connection.socket.receiveSome(arrived);
  if (!got) return false;
  // Taken out, so that nothing is handled twice if a message is refused.
  Bytes unread = std::exchange(connection.unread, {});
  unread.insert(unread.end(), arrived.begin(), arrived.begin() + *got);
  std::span<const std::byte> rest = unread;
  while (auto message = decodeControl(rest, static_cast<int>(addressLists_.size()))) {
    handler_.received(connection.peer, std::move(*message));
  }
  connection.unread.assign(rest.begin(), rest.end());
  return true;
}

void ControlLinks::drop(std::list<Connection>::iterator connection, bool timedOut) {
  const int peer = connection->peer;
  connections_.erase(connection);
  if (timedOut) {
    handler_.lost(peer, DepartureKind::silent, "");
  } else if (isConnected(peer)) {
    handler_.opened(peer);
  } else {
    reach(peer);
    if (const auto dial = dials_.find(peer); dial != dials_.end()) dial->second.followsEnd = true;
  }
}

}  // namespace braid
