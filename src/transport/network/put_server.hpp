// The target's side of puts over TCP. A put needs no call from its target, so a thread (braid-puts) receives it:
// straight into a CPU's window, or into a GPU's PutInbox. Each rank that puts has one connection to the server, which
// keeps its puts in order.
//
//   PutClient                               PutServer
//       | <------------- welcome --------------- |   once, after the Listener's handshake
//       | ------- PutHeader, then the data ----> |   writes the data to the window or the inbox
//       | <-------------- PutReply ------------- |   and raises the signal
//
// The server checks each put against the window as it is then, whatever the client believes.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <thread>

#include "base/deadline.hpp"
#include "bootstrap/listener.hpp"
#include "memory/window.hpp"
#include "transport/network/put_inbox.hpp"

namespace braid {

struct PutHeader {
  static constexpr uint64_t kNoSignal = UINT64_MAX;  ///< For all but the last piece of a put.

  uint64_t serial = 0;  ///< Of the target's part of the window; 0 for a signal with no put.
  uint64_t offset = 0;
  uint64_t bytes = 0;
  uint64_t signal = 0;
};

enum class PutReply : uint8_t {
  welcome,
  landed,  ///< On a GPU: the put is in the inbox.
  refused  ///< The target has no such window, or none that large. It has not raised the signal.
};

/// All functions are thread-safe.
class PutServer {
 public:
  /// `key` is the encryption key, if there is one. A connection is dropped after `silence` with no word from its host.
  /// `inbox` is null on a CPU.
  PutServer(int ranks, const std::string& key, Seconds silence, PutInbox* inbox);
  PutServer(const PutServer&) = delete;
  PutServer& operator=(const PutServer&) = delete;
  ~PutServer() { stop(); }

  [[nodiscard]] const PutAddress& address() const { return address_; }

  /// Opens the buffer to the puts that name `serial`, which must not be 0.
  void expose(uint64_t serial, std::span<std::byte> buffer);
  /// The server takes no more data for the buffer after this. The other arguments are for PutInbox::withdraw().
  void withdraw(uint64_t serial, uint64_t lastLaunch = 0, std::shared_ptr<void> memory = nullptr);

  // The next two are for a CPU.
  /// Runs a put of the server's own rank. Returns false if it is refused.
  bool putLocally(int rank, const PutHeader& header, const std::byte* source);
  /// Takes `count` off a signal from that peer. Returns false, and takes nothing, if the signal is still below `count`
  /// at the deadline. A put that the peer has seen land is always counted.
  bool take(int peer, uint64_t signal, uint64_t count, Clock::time_point deadline);

  /// Ends the thread and the connections.
  void stop();

 private:
  struct Connection {
    Socket socket;
    int peer = 0;
    /// Whether a read may find data. poll() cannot see what TLS has decrypted already, so only a read clears this.
    bool isReadable = true;
    PutHeader header;
    uint64_t received = 0;  ///< Of the current put, header included.
  };

  void serve();
  /// Sleeps until there is work, and returns whether the listener may have some.
  bool awaitEvents();
  void acceptClients();
  /// Reads once from the connection. Returns false if it has ended.
  bool advance(Connection& connection);
  /// The bytes that a put writes, or nothing if it is refused. It needs the lock.
  [[nodiscard]] std::optional<std::span<std::byte>> targetOf(const PutHeader& header) const;

  const int ranks_;
  const Seconds silence_;
  PutAddress address_;
  Waker waker_;
  std::atomic<bool> stopping_{false};  ///< Stored with release before the waker ends the thread's sleep.

  // Only the thread uses these, until it has ended.
  std::unique_ptr<Listener> listener_;
  std::list<Connection> connections_;
  std::vector<pollfd> watched_;
  bool hadRoom_ = true;             ///< False if the inbox was full in the last awaitEvents().
  std::vector<std::byte> passing_;  ///< Takes the data that does not go straight to a window.

  std::mutex mutex_;  ///< Guards the members below, and is held while a window is written.
  std::condition_variable signalled_;
  PutInbox* const inbox_;
  std::map<uint64_t, std::span<std::byte>> windows_;
  size_t exposedBytes_ = 0;
  std::map<std::pair<int, uint64_t>, uint64_t> signals_;  ///< By peer and signal: what nobody has waited for yet.

  std::thread thread_;
};

}  // namespace braid
