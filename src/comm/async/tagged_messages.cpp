#include "comm/async/tagged_messages.hpp"

#include <algorithm>

#include "plan/call_names.hpp"

namespace braid {
namespace {

Call sendOf(const std::byte* data, uint64_t bytes, int peer) {
  return {.signature = {.count = bytes, .root = peer, .collective = Collective::send}, .input = data};
}

Call receiveOf(std::byte* data, uint64_t bytes, int peer) {
  return {.signature = {.count = bytes, .root = peer, .collective = Collective::receive}, .output = data};
}

}  // namespace

std::shared_ptr<Request> TaggedMessages::submit(Operation operation, bool awaited) {
  const Lock lock(mutex_);
  requireOpen();
  if (!awaited && !wakeThread()) communicator_.health().throwIfFailed();
  submitted_.push_back(std::move(operation));
  executor_.wake();
  return submitted_.back().request;
}

void TaggedMessages::flush(bool /*isSetup*/) {
  fail(ncclInvalidUsage, "a communicator that carries tagged messages takes no other calls");
}

void TaggedMessages::close() {
  stop();
  const Lock lock(mutex_);
  std::ranges::move(std::exchange(submitted_, {}), std::back_inserter(taken_));
  failAll({ncclInvalidUsage, "the communicator ended before the message had passed"});
  announceEnds();
}

Clock::duration TaggedMessages::makeProgress(Lock& lock) {
  taken_.swap(submitted_);
  isOccupied_ = true;
  lock.unlock();
  try {
    const auto held = communicator_.hold();
    advance();
  } catch (const std::exception&) {
    communicator_.health().fail(currentError());
    failAll(*communicator_.health().error());
  }
  lock.lock();
  isOccupied_ = !outgoing_.empty() || !incoming_.empty() || !receives_.all().empty();
  if (std::exchange(hasEnds_, false)) announceEnds();
  return {};
}

void TaggedMessages::advance() {
  for (; !taken_.empty(); taken_.pop_front()) post(taken_.front());
  listen();
  if (hasEnds_) return;  // Requests have ended, and their waiters must not wait while the engine sleeps.
  if (!p2pEngine_.advance()) communicator_.health().throwIfFailed();
  for (const bool sends : {true, false}) {
    auto& messages = sends ? outgoing_ : incoming_;
    for (auto entry = messages.begin(); entry != messages.end();) {
      const bool goesOn = p2pEngine_.isInFlight(entry->second.task) || moveOn(entry->first, entry->second, sends);
      entry = goesOn ? std::next(entry) : messages.erase(entry);
    }
  }
}

void TaggedMessages::post(const Operation& operation) {
  if (!operation.sends) {
    if (const auto message = unexpected_.take(operation.tag, operation.peer)) {
      deliver(*message, operation);
    } else {
      receives_.add(operation.tag, operation.peer, operation);
    }
  } else if (operation.peer == communicator_.rank()) {
    addUnexpected(
        {operation.peer, {operation.tag, operation.bytes}, {operation.input, operation.input + operation.bytes}});
    succeed(operation, operation.peer);
  } else {
    Message& message = outgoing_[operation.peer];
    message.operations.push_back(operation);
    if (message.operations.size() == 1) startEnvelope(operation.peer, message, true);
  }
}

/// Starts to receive an envelope from each peer that a posted receive could match.
void TaggedMessages::listen() {
  const auto listenTo = [&](int peer) {
    if (!incoming_.contains(peer)) startEnvelope(peer, incoming_[peer], false);
  };
  for (const auto& [peer, count] : receives_.countByPeer()) {
    if (peer != kAnyPeer && peer != communicator_.rank()) listenTo(peer);
  }
  if (!receives_.countByPeer().contains(kAnyPeer)) return;
  // For a receive from any peer, a link is read only once data is there. To wait on a peer that may never send would
  // make its departure an error.
  bool anyPeerRemains = communicator_.ranks() == 1;
  for (int peer = 0; peer < communicator_.ranks(); ++peer) {
    if (peer == communicator_.rank()) continue;
    anyPeerRemains |= !executor_.peerStatus().hasDeparted(peer);
    if (p2pEngine_.hasSendFrom(peer)) listenTo(peer);
  }
  if (!anyPeerRemains && incoming_.empty()) {
    fail(ncclRemoteError, "all other ranks have gone while rank {} awaited a message", communicator_.rank());
  }
}

/// Goes on after the message's task has ended. Returns whether it has started another send or receive.
bool TaggedMessages::moveOn(int peer, Message& message, bool sends) {
  const uint64_t bytes = message.envelope.bytes;
  if (!message.atPayload) {
    message.atPayload = true;
    if (sends) {
      start(message, sendOf(message.operations.front().input, bytes, peer));
      return true;
    }
    if (bytes > kMaxBufferBytes) fail(ncclInvalidUsage, "rank {} sent something that is no tagged message", peer);
    const auto fits = [&](const Operation& receive) { return receive.fits(bytes); };
    if (auto receive = receives_.take(message.envelope.tag, peer, fits)) {
      message.operations.push_back(std::move(*receive));
    } else {
      message.unexpected.resize(bytes);
    }
    start(message, receiveOf(message.operations.empty() ? message.unexpected.data() : message.operations.front().output,
                             bytes, peer));
    return true;
  }
  if (message.operations.empty()) {
    addUnexpected({peer, message.envelope, std::move(message.unexpected)});
    return false;
  }
  succeed(message.operations.front(), peer);
  message.operations.pop_front();
  if (message.operations.empty()) return false;
  startEnvelope(peer, message, sends);
  return true;
}

void TaggedMessages::startEnvelope(int peer, Message& message, bool sends) {
  if (sends) message.envelope = {message.operations.front().tag, message.operations.front().bytes};
  message.atPayload = false;
  auto* const data = reinterpret_cast<std::byte*>(&message.envelope);
  Call call = sends ? sendOf(data, sizeof(Envelope), peer) : receiveOf(data, sizeof(Envelope), peer);
  call.signature.name = kEnvelopeName;
  start(message, call);
}

void TaggedMessages::start(Message& message, const Call& call) {
  message.task = communicator_.dispatcher().batchOf({&call, 1}).schedule.transfers.front();
  p2pEngine_.start(message.task);
}

void TaggedMessages::addUnexpected(UnexpectedMessage message) {
  const int64_t tag = message.envelope.tag;
  const int peer = message.peer;
  if (const auto receive = receives_.take(tag, peer, [](const Operation&) { return true; })) {
    deliver(message, *receive);
  } else {
    unexpected_.add(tag, peer, std::move(message));
  }
}

void TaggedMessages::deliver(const UnexpectedMessage& message, const Operation& receive) {
  if (receive.fits(message.envelope.bytes)) {
    std::ranges::copy(message.payload, receive.output);
    succeed(receive, message.peer);
    return;
  }
  end(receive, message.peer,
      Error(ncclInvalidUsage,
            text("a send and its receive differ: rank {} sent {} bytes with tag {}; rank {} expected {}", message.peer,
                 message.envelope.bytes, receive.tag, communicator_.rank(), receive.bytes)));
}

void TaggedMessages::succeed(const Operation& operation, int peer) {
  if (!operation.request->hasEnded()) operation.request->end(std::nullopt, peer);
  hasEnds_ = true;
  if (const auto& tracer = communicator_.dispatcher().tracer)
    tracer->noteMessage(operation.sends, peer, operation.tag, operation.bytes);
}

void TaggedMessages::end(const Operation& operation, int peer, const Error& error) {
  if (!operation.request->hasEnded()) operation.request->end(error, peer);
  hasEnds_ = true;
}

/// Fails every operation. The point-to-point engine is never advanced again, so the tasks in flight may be freed.
void TaggedMessages::failAll(const Error& error) {
  const auto failEach = [&](const auto& operations) {
    for (const Operation& operation : operations) end(operation, operation.peer, error);
  };
  failEach(std::exchange(taken_, {}));
  for (const auto& [key, receive] : receives_.all()) end(receive, receive.peer, error);
  receives_ = {};
  for (auto* messages : {&outgoing_, &incoming_}) {
    for (const auto& [peer, message] : std::exchange(*messages, {})) failEach(message.operations);
  }
}

}  // namespace braid
