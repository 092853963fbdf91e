// Tagged messages between CPU ranks, like MPI's. Unlike calls, they all progress at once, and are matched with their
// receives by tag.
//
// A message is two sends that only tagged messages can receive: an envelope with the tag and the size, then the
// payload. A peer's link is read only while a posted receive wants something from that peer. If the next message there
// matches no receive, it is stored as an unexpected message, so that those behind it can pass.
#pragma once

#include <deque>
#include <map>

#include "comm/async/async_queue.hpp"
#include "comm/async/tag_index.hpp"

namespace braid {

class TaggedMessages final : public AsyncQueue {
 public:
  /// A send or a receive that the user has asked for.
  struct Operation {
    bool sends = false;
    int peer = kAnyPeer;
    int64_t tag = 0;
    uint64_t bytes = 0;
    const std::byte* input = nullptr;
    std::byte* output = nullptr;
    std::shared_ptr<Request> request = std::make_shared<Request>();
    bool takesShorter = false;

    /// Whether this receive accepts a message of that size.
    [[nodiscard]] bool fits(uint64_t sent) const { return sent == bytes || (takesShorter && sent < bytes); }
  };

  explicit TaggedMessages(Communicator& communicator) : AsyncQueue(communicator) {}

  /// `awaited` promises that the caller goes on to wait(), so that the progress thread need not wake.
  std::shared_ptr<Request> submit(Operation operation, bool awaited);

  void flush(bool isSetup) override;
  void close() override;

 private:
  struct Envelope {
    int64_t tag = 0;
    uint64_t bytes = 0;
  };

  struct UnexpectedMessage {
    int peer = 0;
    Envelope envelope;
    std::vector<std::byte> payload;
  };

  /// The message that is in flight between this rank and one peer, in one direction.
  struct Message {
    Task task;
    Envelope envelope;
    bool atPayload = false;             ///< Whether `task` moves the payload, and not the envelope.
    std::deque<Operation> operations;   ///< All sends to the peer, or the receive that matched.
    std::vector<std::byte> unexpected;  ///< The payload, if no receive matched.
  };

  Clock::duration makeProgress(Lock& lock) override;
  [[nodiscard]] bool progressIsBrief() const override { return true; }
  [[nodiscard]] bool hasWork() const override { return !submitted_.empty() || isOccupied_; }

  void advance();
  void post(const Operation& operation);
  void listen();
  bool moveOn(int peer, Message& message, bool sends);
  void startEnvelope(int peer, Message& message, bool sends);
  void start(Message& message, const Call& call);
  void addUnexpected(UnexpectedMessage message);
  void deliver(const UnexpectedMessage& message, const Operation& receive);
  void succeed(const Operation& operation, int peer);
  void end(const Operation& operation, int peer, const Error& error);
  void failAll(const Error& error);

  std::deque<Operation> submitted_;
  bool isOccupied_ = false;  ///< Whether the members below hold unfinished work.

  // `mutex_` guards the two members above. Those below belong to the thread that is making progress.
  std::deque<Operation> taken_;
  std::map<int, Message> outgoing_;
  std::map<int, Message> incoming_;
  PostedReceives<Operation> receives_;
  UnexpectedMessages<UnexpectedMessage> unexpected_;
  bool hasEnds_ = false;  ///< Whether requests have ended whose waiters are yet to be woken.
};

}  // namespace braid
