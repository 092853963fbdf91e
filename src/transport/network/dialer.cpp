#include "transport/network/dialer.hpp"

namespace braid {
namespace {

/// Bounds the descriptors and the burst of an all-to-all's first call.
constexpr size_t kMaxCallsAtOnce = 64;

}  // namespace

Dialer::Dialer(const Secret& secret, int rank, const std::string& interface)
    : secret_(secret), rank_(rank), listener_(Listener::OnNetwork{interface}, sizeof(Greeting), secret) {}

void Dialer::connect(int peer, int stripe) {
  if (asked_.emplace(peer, stripe).second) waiting_.emplace_back(peer, stripe);
}

void Dialer::watch(std::vector<pollfd>& watched) const {
  listener_.watch(watched);
  for (const Call& call : calls_) call.connector.watch(watched);
}

std::vector<Dialer::Outcome> Dialer::advance() {
  std::vector<Outcome> outcomes;
  while (auto guest = listener_.accept()) {
    const auto [peer, stripe] = guest->helloAs<Greeting>();
    if (peer < 0 || peer >= std::ssize(addressLists_) || !addressLists_[peer].isValid() || stripe < 0 ||
        stripe >= kMaxStripes) {
      continue;
    }
    if (peer > rank_) {
      connect(peer, stripe);
    } else if (admitted_.emplace(peer, stripe).second) {
      asked_.emplace(peer, stripe);
      outcomes.push_back({peer, stripe, std::move(guest->socket)});
    }
  }
  const auto isOver = [&](Call& call) {
    if (admitted_.contains({call.peer, call.stripe})) return true;
    try {
      auto socket = call.connector.advance();
      if (socket && call.peer > rank_) outcomes.push_back({call.peer, call.stripe, std::move(*socket)});
      return socket.has_value();
    } catch (const Error& error) {
      if (error.code() != ncclRemoteError) throw;
      outcomes.push_back({call.peer, call.stripe, {}, error.what()});
      return true;
    }
  };
  calls_.remove_if(isOver);
  for (; !waiting_.empty() && calls_.size() < kMaxCallsAtOnce; waiting_.pop_front()) {
    const auto [peer, stripe] = waiting_.front();
    calls_.push_back(
        {peer, stripe, {addressLists_[peer], secret_, bytesOf(Greeting{rank_, stripe}), text("rank {}", peer)}});
    if (isOver(calls_.back())) calls_.pop_back();
  }
  return outcomes;
}

}  // namespace braid
