// The ring of connections that a communicator keeps for its whole life: each rank has one to its successor and one from
// its predecessor. A thread relays what goes around it: all-gathers, failures, and word that a rank has left.
#pragma once

#include <condition_variable>
#include <memory>
#include <thread>

#include "bootstrap/unique_id.hpp"

namespace braid {

class ControlRing {
 public:
  /// Called on the ring's thread.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void peerFailed(const Error& error) = 0;
    virtual void peerLeft(int rank, bool saidGoodbye) = 0;
    /// Comes several times a second.
    virtual void tick() = 0;
  };

  /// Opens this rank's listening socket. Nothing is sent before join().
  ControlRing(const UniqueId& id, int rank, int ranks, Observer& observer);
  ControlRing(const ControlRing&) = delete;
  ControlRing& operator=(const ControlRing&) = delete;
  /// Says goodbye, and waits for nobody.
  ~ControlRing();

  /// Checks in at the rendezvous and connects to the successor.
  void join(const Patience& patience);

  /// Every rank's value, by rank. All ranks must call it, with one type.
  template <class T>
  std::vector<T> allGather(const T& own, const Patience& patience) {
    std::vector<T> all(ranks_);
    allGatherBytes(bytesOf(own), std::as_writable_bytes(std::span(all)), patience);
    return all;
  }

  /// Tells every rank that can still be reached. Any thread may call it.
  void announceFailure(const Error& error);

 private:
  enum class Kind : uint8_t { block, failure, goodbye, lost };
  enum Side : uint8_t { kSuccessor, kPredecessor };

  struct Header {
    uint32_t kind;
    int32_t origin;
    int32_t value;  ///< A failure's code, or how many all-gathers a departing rank has finished.
    uint32_t bytes;
  };

  struct Connection {
    Socket socket;  ///< Assigned under `sending_`.
    std::vector<std::byte> unread;
    bool ended = false;
  };

  struct Departure {
    int rank;
    int finishedGathers;
    Clock::time_point certainAt;
  };

  void allGatherBytes(std::span<const std::byte> own, std::span<std::byte> all, const Patience& patience);
  void throwIfAbandoned(int gather) const;
  void send(Side side, Kind kind, int origin, int value, std::span<const std::byte> body = {});
  void serve();
  void serveOnce();
  void read(Side side);
  void handle(Side side, const Header& header, std::span<const std::byte> body);
  void noteDeparture(Kind kind, int rank, int finishedGathers);
  [[nodiscard]] int neighbour(Side side) const { return (rank_ + (side == kSuccessor ? 1 : ranks_ - 1)) % ranks_; }

  const UniqueId id_;
  const int rank_;
  const int ranks_;
  Observer& observer_;
  std::unique_ptr<Gate> gate_;
  Waker stop_;
  std::array<Connection, 2> connections_;
  std::mutex sending_;
  std::atomic<bool> failureRelayed_{false};

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::deque<std::vector<std::byte>>> blocks_;
  int ranksHeard_ = 0;  ///< How many of `blocks_` are not empty.
  int finishedGathers_ = 0;
  std::vector<Departure> departures_;

  std::thread thread_;
};

}  // namespace braid
