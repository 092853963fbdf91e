// All that a rank has with one peer over a network plugin: a frame stream each way, a slot stream for each link that
// has carried a Simple payload that is large or in GPU memory, a pool stream each way once a send has borrowed a
// buffer, and a TCP side channel. The side channel does four things that a plugin cannot:
//
//   Set-up     It passes the handle of each listening end to the peer.
//   Waking     A plugin has no descriptor to sleep on. A rank says when it stops polling, and how many frames it has
//              read by then. The peer wakes it if there are more, then or later.
//   Receipts   Each notice says how much has arrived, since a send that a plugin has completed may still be lost.
//   Closing    A rank that leaves says so, and both then end their streams, which uses up all open receives.
#pragma once

#include <map>

#include "transport/network/plugin/frame_stream.hpp"
#include "transport/network/plugin/pool_stream.hpp"
#include "transport/network/plugin/slot_stream.hpp"
#include "transport/network/side_channel.hpp"

namespace braid {

class PluginPeer : private FrameReceiver::Sink {
 public:
  /// `ownSlots` and `peerSlots` are where the two ranks keep the Simple areas of their links with each other.
  PluginPeer(const PluginAccess& access, NetworkLinks& links, int rank, SlotMemory ownSlots, SlotMemory peerSlots);

  void adopt(Socket socket) { channel_ = {rank_, std::move(socket)}; }
  void send(const OutgoingFrame& outgoing);
  /// Drops whatever is sent from now on.
  void abandon() { isAbandoned_ = true; }
  /// Tells the peer that this rank takes nothing more. The streams end as advance() goes on.
  void close();

  // These three return whether anything moved. An error of the plugin's goes to failure(), and stops the streams.
  bool setUp();
  bool advance();
  /// Call it when the side channel's descriptor is ready.
  bool readNotices();

  void acknowledge();
  /// Call it before this rank stops polling.
  void announceSleep();
  [[nodiscard]] DeliveryState delivery();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const SideChannel& channel() const { return channel_; }
  [[nodiscard]] bool needsSetUp() const { return !unopened_.empty() && isRunning(); }
  /// Credits need only have been given to the plugin, so that a call does not wait for a peer that has no use for them.
  [[nodiscard]] bool isFlushed() const;
  /// Whether something is under way that only polling advances.
  [[nodiscard]] bool isBusy() const;
  /// Why the side channel has ended, which is final. Empty until then.
  [[nodiscard]] const std::string& ending() const { return ending_; }

  struct Failure {
    Error error;
    Clock::time_point time;
    bool isOfRequest;  ///< Whether it is a RequestError, after which retry() may be called.
  };
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }
  void retry() { failure_.reset(); }
  [[nodiscard]] size_t openRequests() const;
  /// Since when a connection has been waiting for the plugin alone, if one is.
  [[nodiscard]] std::optional<Clock::time_point> connectingSince() const;

 private:
  /// A link, by its end at the receiver, or else one of these two.
  using StreamKey = uint64_t;
  static constexpr StreamKey kFrameStream = UINT64_MAX;
  static constexpr StreamKey kPoolStream = UINT64_MAX - 1;

  struct Notice {
    enum class Kind : uint64_t {  // NOLINT(performance-enum-size): no padding.
      handle,
      asleep,
      wake,
      receipt,
      request,  ///< Asks for a receipt now, and after each later slot.
      closing,
      drained  ///< Its sender has no open request left.
    };

    Kind kind;
    uint64_t arrived;  ///< The sum of Frame::slotBytes() over all that its sender has received.
    uint64_t frames;   ///< How many frames its sender has read.
    StreamKey stream;
    net_abi::Handle handle;
  };

  struct Streams {
    Streams(const PluginAccess& access, int peer, Sink& sink) : framesOut(access), framesIn(access, peer, sink) {}

    FrameSender framesOut;
    FrameReceiver framesIn;
    std::map<StreamKey, SlotSender> slotsOut;
    std::map<StreamKey, SlotReceiver> slotsIn;
    std::array<std::optional<PoolStream>, 2> pools;  ///< By Direction.

    [[nodiscard]] bool isIdle(Direction direction) const;
  };

  struct Unopened {
    PluginConnection* connection;
    StreamKey stream;
    Direction direction;
    Clock::time_point since = Clock::now();
  };

  std::optional<std::span<std::byte>> begin(const Frame& given) override;
  void finish(const Frame& frame) override;

  [[nodiscard]] bool isRunning() const { return channel_ && !failure_; }
  [[nodiscard]] bool areSendsOver() const;
  [[nodiscard]] bool hasSentAllSlots() const;
  template <class Work>
  bool guarded(Work work);
  void addToPoolStream(Direction direction, const Frame& frame, std::span<std::byte> payload);
  bool advanceInbound(bool mayPost);
  void tell(Notice::Kind kind, StreamKey stream = 0, const net_abi::Handle& handle = {});
  void take(const Notice& notice);
  void endStreams();
  void end(std::string cause);

  const PluginAccess& access_;
  NetworkLinks& links_;
  int rank_;
  SlotMemory ownSlots_;
  bool takesInlineSlots_;  ///< Whether a Simple payload can be copied into and out of a frame stream.
  SideChannel channel_;
  std::unique_ptr<Streams> streams_;  ///< Null once they have been drained and closed.
  std::vector<Unopened> unopened_;
  std::optional<Failure> failure_;
  std::string ending_;

  uint64_t framesSent_ = 0;
  // Sums of Frame::slotBytes(), for the slots to the peer and then for those from it.
  uint64_t sent_ = 0;
  uint64_t acknowledged_ = 0;
  uint64_t arrived_ = 0;
  uint64_t receipted_ = 0;

  bool isAbandoned_ = false;
  bool hasLostSlots_ = false;  ///< Whether some slot certainly never reached the peer.
  bool isPeerAsleep_ = false;
  bool hasAnnouncedSleep_ = false;
  bool hasRequestedReceipts_ = false;
  bool peerWantsReceipts_ = false;
  bool isLeaving_ = false;  ///< Whether this rank has begun to close.
  bool isClosing_ = false;  ///< Whether either rank has begun to close.
  bool hasEndedInbound_ = false;
  bool isDrained_ = false;
  bool isPeerDrained_ = false;
};

}  // namespace braid
