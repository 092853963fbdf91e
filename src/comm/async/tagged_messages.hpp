// Tagged messages between CPU ranks. Unlike calls, they all progress at once and meet their receives by tag.
//
// A message is two sends: an envelope, then the payload. A peer's link is read only while a receive wants something
// from it. A message that no receive wants yet is then kept, so that those behind it can pass.
#pragma once

#include <deque>
#include <list>
#include <map>

#include "comm/async/async_queue.hpp"

namespace braid {

class TaggedMessages final : public AsyncQueue {
 public:
  static constexpr int kAnyPeer = -1;

  struct Order {
    bool sends = false;
    int peer = kAnyPeer;
    int64_t tag = 0;
    uint64_t bytes = 0;
    const std::byte* input = nullptr;
    std::byte* output = nullptr;
    std::shared_ptr<Request> request = std::make_shared<Request>();
  };

  explicit TaggedMessages(Communicator& communicator) : AsyncQueue(communicator) {}

  /// With `awaited`, the caller goes on to wait().
  std::shared_ptr<Request> submit(Order order, bool awaited);

  void flush() override;
  void close() override;

 private:
  struct Envelope {
    int64_t tag = 0;
    uint64_t bytes = 0;
  };

  struct KeptMessage {
    int peer = 0;
    Envelope envelope;
    std::vector<std::byte> payload;
  };

  /// The message that is passing between this rank and one peer, in one direction.
  struct Message {
    Task task;
    Envelope envelope;
    bool atPayload = false;
    std::deque<Order> orders;     ///< All sends to the peer, or the receive that has claimed the message.
    std::vector<std::byte> kept;  ///< The payload, if none has.
  };

  Clock::duration takeTurn(Lock& lock) override;
  [[nodiscard]] bool hasBriefTurns() const override { return true; }
  [[nodiscard]] bool hasWork() const override { return !submitted_.empty() || isOccupied_; }

  void advance();
  void post(const Order& order);
  void listen();
  bool moveOn(int peer, Message& passage, bool sends);
  void startEnvelope(int peer, Message& passage, bool sends);
  void start(Message& passage, const Call& call);
  std::list<Order>::iterator receiveFor(int peer, const Envelope& envelope);
  void keep(KeptMessage message);
  void deliver(const KeptMessage& message, const Order& receive);
  void end(const Order& order, int peer, std::optional<Error> error = {});
  void failAll(const Error& error);

  std::deque<Order> submitted_;
  bool isOccupied_ = false;

  // These belong to whoever has the turn.
  std::deque<Order> taken_;
  std::map<int, Message> outgoing_;
  std::map<int, Message> incoming_;
  std::list<Order> receives_;
  std::list<KeptMessage> kept_;
  bool hasEnds_ = false;
};

}  // namespace braid
