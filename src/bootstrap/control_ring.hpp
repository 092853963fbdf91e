// What a communicator's ranks tell each other outside their calls: all-gathers, the first failure, departures, and
// notices with their answers. A thread serves it for the communicator's whole life.
//
// Each rank dials those 1, 2, 4... places ahead, so a message reaches all in logarithmically many hops and finds a way
// around a stopped rank. When ranks depart, each dials the next that remains, and a new connection is told all the
// news.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>
#include <unordered_map>

#include "base/settings.hpp"
#include "bootstrap/control_links.hpp"
#include "bootstrap/gather.hpp"

namespace braid {

/// Any thread may use it, but only one at a time may gather.
class ControlRing : ControlLinks::Handler {
 public:
  /// Called on the ring's thread, with no lock held.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void peerFailed(const Error& error) = 0;
    virtual void peerDeparted(int rank, DepartureKind how) = 0;
    /// Returns whether to pass the notice on.
    virtual bool noticed(const ControlMessage& notice) = 0;
    virtual void answered(const ControlMessage& answer) = 0;
    /// Adds descriptors that should end the thread's sleep.
    virtual void watch(std::vector<pollfd>& watched) = 0;
    /// Comes after each sleep, and returns how long the next may last.
    virtual std::chrono::milliseconds tick() = 0;
    /// As in "rank 2 died". Unlike the others it comes on any thread, and must not call the ring.
    [[nodiscard]] virtual std::string describeDeparture(int rank, DepartureKind how) const = 0;
  };

  /// Opens this rank's gate. Nothing is sent before join().
  ControlRing(const UniqueId& id, int rank, int ranks, const Settings& settings, Observer& observer);
  ControlRing(const ControlRing&) = delete;
  ControlRing& operator=(const ControlRing&) = delete;
  /// Says goodbye, and waits for no rank to answer.
  ~ControlRing() override;

  /// Checks in at the rendezvous and connects to the neighbours.
  void join(const Deadline& deadline);

  /// Every rank's value, by rank. All ranks must call it, with one type.
  template <class T>
  std::vector<T> allGather(const T& own, const Deadline& deadline) {
    startGather(bytesOf(own));
    return finishGatherOf<T>(deadline);
  }
  /// The same for values whose sizes differ, of at most 64 KiB each.
  std::vector<Bytes> allGatherBlobs(std::span<const std::byte> own, const Deadline& deadline) {
    startGather(own);
    return finishGather(deadline);
  }

  /// An all-gather's two halves, for a thread that holds several ranks.
  void startGather(std::span<const std::byte> own);
  template <class T>
  std::vector<T> finishGatherOf(const Deadline& deadline) {
    std::vector<T> all(ranks_);
    unpack(finishGather(deadline), std::as_writable_bytes(std::span(all)));
    return all;
  }
  /// How many all-gathers this rank has started, and finished.
  [[nodiscard]] std::pair<uint64_t, uint64_t> gathers();

  /// Tells every rank, unless another failure is on its way.
  void announceFailure(const Error& error);
  void announceRevoked();
  /// For a death that no connection shows.
  void announceDeath(int peer);
  /// Tells every rank. Of notices with one id, each rank hears only the first.
  void publish(uint8_t topic, uint64_t id, std::span<const std::byte> body);
  /// Sends `body` back along the way that the notice came.
  void answer(uint64_t notice, std::span<const std::byte> body);
  /// Connects to a rank that need not be a neighbour.
  void reach(int peer);

  /// Makes the observer's tick() come now.
  void wake() const { links_.wake(); }
  [[nodiscard]] std::thread::native_handle_type threadHandle() { return thread_.native_handle(); }

 private:
  struct Fate {
    Departure departure;
    Clock::time_point since;
    std::string tried;  ///< The addresses of a rank that was never reached.
  };

  std::vector<Bytes> finishGather(const Deadline& deadline);
  static void unpack(const std::vector<Bytes>& blocks, std::span<std::byte> all);
  Gather& gatherOf(uint64_t number);
  void addBlock(uint64_t number, int origin, Bytes block);
  void learnAddresses(int origin, const Bytes& block);
  void throwIfAbandoned(const Gather& gather) const;

  void serve();
  void serveOnce(std::chrono::milliseconds limit);
  void deliver(int peer, const ControlMessage& message);
  void sayGoodbye();

  void opened(int peer) override;
  void received(int peer, ControlMessage message) override;
  void lost(int peer, DepartureKind how, std::string_view tried) override;

  void send(int peer, const ControlMessage& message);
  void sendToAll(const ControlMessage& message, int except = -1);
  /// Returns false if the notice was heard before.
  bool noteSource(uint64_t notice, int peer);
  void relay(const ControlMessage& notice, int source);
  void note(const Departure& departure);
  [[nodiscard]] ControlMessage newsFrom(size_t first) const;
  void spreadNews();
  void reachSuccessor();
  [[nodiscard]] int ahead(int distance) const { return (rank_ + ranks_ + distance) % ranks_; }

  const UniqueId id_;
  const int rank_;
  const int ranks_;
  Observer& observer_;
  std::atomic<bool> stopping_{false};

  std::mutex mutex_;
  std::condition_variable gathered_;
  ControlLinks links_;

  std::map<uint64_t, Gather> gathers_;  ///< The last finished one stays, in case a cut connection lost a part.
  uint64_t startedGathers_ = 0;
  uint64_t finishedGathers_ = 0;

  std::optional<ControlMessage> failure_;
  std::vector<Fate> fates_;
  std::vector<Departure> news_;
  size_t newsSpread_ = 0;
  size_t newsDelivered_ = 0;
  Clock::time_point nextSpread_;

  std::unordered_map<uint64_t, int> sources_;  ///< Of the notices in `heard_`.
  std::deque<uint64_t> heard_;
  std::deque<ControlMessage> recentNotices_;
  std::vector<std::pair<int, ControlMessage>> undelivered_;

  std::thread thread_;
};

}  // namespace braid
