#include "transport/network/dialer.hpp"

namespace braid {
namespace {

/// Limits the descriptors in use, and the burst of connections, when an all-to-all first contacts every peer.
constexpr size_t kMaxAttempts = 64;

}  // namespace

Dialer::Dialer(const Secret& secret, int rank, const std::string& interface)
    : secret_(secret), rank_(rank), listener_(Listener::OnNetwork{interface}, sizeof(Hello), secret) {}

void Dialer::connect(int peer, int stripe) {
  if (requested_.emplace(peer, stripe).second) queued_.emplace_back(peer, stripe);
}

void Dialer::watch(std::vector<pollfd>& watched) const {
  listener_.watch(watched);
  for (const Attempt& attempt : attempts_) attempt.connector.watch(watched);
}

std::vector<Dialer::Outcome> Dialer::advance() {
  std::vector<Outcome> outcomes;
  while (auto connection = listener_.accept()) {
    const auto [peer, stripe] = connection->helloAs<Hello>();
    if (peer < 0 || peer >= std::ssize(addressLists_) || !addressLists_[peer].isValid() || stripe < 0 ||
        stripe >= kMaxStripes) {
      continue;
    }
    if (peer > rank_) {
      connect(peer, stripe);  // A higher rank is only asking this one to connect.
    } else if (accepted_.emplace(peer, stripe).second) {
      requested_.emplace(peer, stripe);
      outcomes.push_back({peer, stripe, std::move(connection->socket)});
    }
  }
  const auto isOver = [&](Attempt& attempt) {
    if (accepted_.contains({attempt.peer, attempt.stripe})) return true;
    try {
      auto socket = attempt.connector.advance();
      if (socket && attempt.peer > rank_) outcomes.push_back({attempt.peer, attempt.stripe, std::move(*socket)});
      return socket.has_value();
    } catch (const Error& error) {
      if (error.code() != ncclRemoteError) throw;
      outcomes.push_back({attempt.peer, attempt.stripe, {}, error.what()});
      return true;
    }
  };
  attempts_.remove_if(isOver);
  for (; !queued_.empty() && attempts_.size() < kMaxAttempts; queued_.pop_front()) {
    const auto [peer, stripe] = queued_.front();
    attempts_.push_back(
        {peer, stripe, {addressLists_[peer], secret_, bytesOf(Hello{rank_, stripe}), text("rank {}", peer)}});
    if (isOver(attempts_.back())) attempts_.pop_back();
  }
  return outcomes;
}

}  // namespace braid
