#include "executor/put_sender.hpp"

#include "base/log.hpp"

namespace braid {
namespace {

/// Word of a departure and the end of that rank's connection can each overtake the other by this much.
constexpr Seconds kTimeForPutsGoodbye{1};

/// A silent host is for the control ring to report, so this limit is longer than that of the control connections.
Seconds silenceLimitFor(Seconds peerTimeout) { return 2 * peerTimeout + Seconds(5); }

}  // namespace

PutSender::PutSender(int rank, Network network, const Settings& settings, Status& status, PeerStatus peers)
    : rank_(rank),
      hasRdma_(network == Network::rdma),
      key_(settings.network.encryptionKey),
      peerTimeout_(settings.diagnostics.peerTimeout),
      status_(status),
      peers_(peers) {}

std::unique_ptr<PutServer> PutSender::makeServer(PutInbox* inbox) const {
  return std::make_unique<PutServer>(static_cast<int>(peers_.waits.size()), key_, silenceLimitFor(peerTimeout_), inbox);
}

void PutSender::learnServers(std::span<const WindowPart> parts) {
  const std::scoped_lock lock(mutex_);
  const auto hasServer = [](const WindowPart& part) { return part.server.addresses.isValid(); };
  if (!servers_.empty() || !std::ranges::all_of(parts, hasServer)) return;
  servers_.resize(parts.size());
  std::ranges::transform(parts, servers_.begin(), &WindowPart::server);
}

bool PutSender::knowsServers() const {
  const std::scoped_lock lock(mutex_);
  return !servers_.empty();
}

bool PutSender::send(int peer, const PutHeader& header, const std::byte* source) {
  return withClient(peer, [&](PutClient& client, const auto& check) { client.send(header, source, check); });
}

bool PutSender::flush(int peer) {
  return withClient(peer, [](PutClient& client, const auto& check) { client.flush(check); });
}

bool PutSender::withClient(int peer, const std::function<void(PutClient&, const PutClient::WaitCheck&)>& use) {
  std::optional<Deadline> afterDeparture;
  const uint64_t waitWord = nextWaitWord();
  const PutClient::WaitCheck check = [&] {
    if (!afterDeparture && peers_.hasDeparted(peer)) afterDeparture.emplace(kTimeForPutsGoodbye);
    if (isAborted() || (afterDeparture && afterDeparture->expired())) fail(ncclRemoteError, "the put was given up");
    storeRelaxed(peers_.waits[peer][1], waitWord);
  };
  try {
    auto client = clients_.find(peer);
    if (client == clients_.end()) {
      if (hasRdma_) log::notice("puts between hosts use TCP, and not RDMA; ncclSend and ncclRecv are faster there");
      const Connector::Options options{.key = key_, .refusalTime = peerTimeout_, .outageTime = peerTimeout_};
      client =
          clients_.try_emplace(peer, servers_[peer], rank_, peer, options, silenceLimitFor(peerTimeout_), check).first;
    }
    use(client->second, check);
    return true;
  } catch (const Error& error) {
    if (error.code() != ncclRemoteError || !isExplained(peer)) throw;
    if (!isAborted()) reportLoss(peer);
    return false;
  }
}

bool PutSender::isExplained(int peer) const {
  for (const Deadline deadline(kTimeForPutsGoodbye); !isAborted() && !peers_.hasDeparted(peer);) {
    if (deadline.expired()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

void PutSender::reportLoss(int peer) {
  if (loadAcquire(status_.hasFault) == 0) status_.report({.peer = peer, .kind = FaultKind::oneSidedPeerLeft});
}

}  // namespace braid
