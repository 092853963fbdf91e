// A rank's puts over TCP, with the checks that end their waits. One thread at a time may send.
#pragma once

#include "base/settings.hpp"
#include "plan/machine.hpp"
#include "protocol/status.hpp"
#include "transport/network/put_client.hpp"

namespace braid {

class PutSender {
 public:
  /// Only send(), flush() and reportLoss() use `status` and `peers`.
  PutSender(int rank, Network network, const Settings& settings, Status& status, PeerStatus peers);

  /// A server to go with this sender. `inbox` is for a GPU's windows.
  [[nodiscard]] std::unique_ptr<PutServer> makeServer(PutInbox* inbox) const;
  /// Takes the peers' addresses from the first window in which all have one. Any thread may call it, and
  /// knowsServers().
  void learnServers(std::span<const WindowPart> parts);
  [[nodiscard]] bool knowsServers() const;

  // send() and flush() return false if the rank is aborted or the peer has departed. They throw on any other failure.
  /// Returns once the source may be reused.
  [[nodiscard]] bool send(int peer, const PutHeader& header, const std::byte* source);
  /// Returns once the peer has all puts so far.
  [[nodiscard]] bool flush(int peer);

  /// A word for PeerStatus::waits that tells the watchdog this wait from the last.
  uint64_t nextWaitWord() { return Status::oneSidedWaitWord(++operations_); }
  void reportLoss(int peer);
  [[nodiscard]] bool isAborted() const { return loadAcquire(status_.abort) != 0; }
  void disconnect() { clients_.clear(); }

 private:
  bool withClient(int peer, const std::function<void(PutClient&, const PutClient::WaitCheck&)>& use);
  /// Gives the control ring a moment to explain why a connection has ended. Returns whether it has.
  [[nodiscard]] bool isExplained(int peer) const;

  const int rank_;
  const bool hasRdma_;  ///< Whether the collectives between hosts use it.
  const std::string key_;
  const Seconds peerTimeout_;
  Status& status_;
  const PeerStatus peers_;
  std::map<int, PutClient> clients_;
  uint32_t operations_ = 0;

  mutable std::mutex mutex_;         ///< Guards the addresses until they are set, which happens once.
  std::vector<PutAddress> servers_;  ///< By rank.
};

}  // namespace braid
