#include "comm/async/tagged_messages.hpp"

#include <algorithm>

namespace braid {
namespace {

Call sendOf(const std::byte* data, uint64_t bytes, int peer) {
  return {.signature = {.count = bytes, .root = peer, .collective = Collective::send}, .input = data};
}

Call receiveOf(std::byte* data, uint64_t bytes, int peer) {
  return {.signature = {.count = bytes, .root = peer, .collective = Collective::receive}, .output = data};
}

bool wants(const TaggedMessages::Order& receive, int peer, int64_t tag) {
  return receive.tag == tag && (receive.peer == peer || receive.peer == TaggedMessages::kAnyPeer);
}

}  // namespace

std::shared_ptr<Request> TaggedMessages::submit(Order order, bool awaited) {
  const Lock lock(mutex_);
  requireOpen();
  if (!awaited) rouse();
  submitted_.push_back(std::move(order));
  executor_.wake();
  return submitted_.back().request;
}

void TaggedMessages::flush() {
  fail(ncclInvalidUsage, "a communicator that carries tagged messages takes no other calls");
}

void TaggedMessages::close() {
  stop();
  const Lock lock(mutex_);
  std::ranges::move(std::exchange(submitted_, {}), std::back_inserter(taken_));
  failAll({ncclInvalidUsage, "the communicator ended before the message had passed"});
  announceEnds();
}

Clock::duration TaggedMessages::takeTurn(Lock& lock) {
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
  isOccupied_ = !outgoing_.empty() || !incoming_.empty() || !receives_.empty();
  if (std::exchange(hasEnds_, false)) announceEnds();
  return {};
}

void TaggedMessages::advance() {
  for (; !taken_.empty(); taken_.pop_front()) post(taken_.front());
  listen();
  if (hasEnds_) return;  // Their waiters must not sit through a nap.
  if (!p2pEngine_.advance()) communicator_.health().throwIfFailed();
  for (const bool sends : {true, false}) {
    auto& passages = sends ? outgoing_ : incoming_;
    for (auto entry = passages.begin(); entry != passages.end();) {
      const bool goesOn = p2pEngine_.isCarrying(entry->second.task) || moveOn(entry->first, entry->second, sends);
      entry = goesOn ? std::next(entry) : passages.erase(entry);
    }
  }
}

void TaggedMessages::post(const Order& order) {
  if (!order.sends) {
    const auto message = std::ranges::find_if(
        kept_, [&](const KeptMessage& each) { return wants(order, each.peer, each.envelope.tag); });
    if (message == kept_.end()) {
      receives_.push_back(order);
    } else {
      deliver(*message, order);
      kept_.erase(message);
    }
  } else if (order.peer == communicator_.rank()) {
    keep({order.peer, {order.tag, order.bytes}, {order.input, order.input + order.bytes}});
    end(order, order.peer);
  } else {
    Message& passage = outgoing_[order.peer];
    passage.orders.push_back(order);
    if (passage.orders.size() == 1) startEnvelope(order.peer, passage, true);
  }
}

void TaggedMessages::listen() {
  const auto listenTo = [&](int peer) {
    if (!incoming_.contains(peer)) startEnvelope(peer, incoming_[peer], false);
  };
  bool wantsAny = false;
  for (const Order& receive : receives_) {
    wantsAny |= receive.peer == kAnyPeer;
    if (receive.peer != kAnyPeer && receive.peer != communicator_.rank()) listenTo(receive.peer);
  }
  if (!wantsAny) return;
  // To wait on a peer that may never send would make its departure an error.
  bool hasHope = communicator_.ranks() == 1;
  for (int peer = 0; peer < communicator_.ranks(); ++peer) {
    if (peer == communicator_.rank()) continue;
    hasHope |= !executor_.status().hasDeparted(peer);
    if (p2pEngine_.hasSendFrom(peer)) listenTo(peer);
  }
  if (!hasHope && incoming_.empty()) {
    fail(ncclRemoteError, "all other ranks have gone while rank {} awaited a message", communicator_.rank());
  }
}

/// Starts the passage's next send or receive, if there is one.
bool TaggedMessages::moveOn(int peer, Message& passage, bool sends) {
  const uint64_t bytes = passage.envelope.bytes;
  if (!passage.atPayload) {
    passage.atPayload = true;
    if (sends) {
      start(passage, sendOf(passage.orders.front().input, bytes, peer));
      return true;
    }
    if (bytes > kMaxBufferBytes) fail(ncclInvalidUsage, "rank {} sent something that is no tagged message", peer);
    if (const auto receive = receiveFor(peer, passage.envelope);
        receive != receives_.end() && receive->bytes == bytes) {
      passage.orders.push_back(*receive);
      receives_.erase(receive);
    } else {
      passage.kept.resize(bytes);
    }
    start(passage,
          receiveOf(passage.orders.empty() ? passage.kept.data() : passage.orders.front().output, bytes, peer));
    return true;
  }
  if (passage.orders.empty()) {
    keep({peer, passage.envelope, std::move(passage.kept)});
    return false;
  }
  end(passage.orders.front(), peer);
  passage.orders.pop_front();
  if (passage.orders.empty()) return false;
  startEnvelope(peer, passage, sends);
  return true;
}

void TaggedMessages::startEnvelope(int peer, Message& passage, bool sends) {
  if (sends) passage.envelope = {passage.orders.front().tag, passage.orders.front().bytes};
  passage.atPayload = false;
  auto* const data = reinterpret_cast<std::byte*>(&passage.envelope);
  start(passage, sends ? sendOf(data, sizeof(Envelope), peer) : receiveOf(data, sizeof(Envelope), peer));
}

void TaggedMessages::start(Message& passage, const Call& call) {
  passage.task = communicator_.dispatcher().batchOf({&call, 1}).schedule.transfers.front();
  p2pEngine_.start(passage.task);
}

std::list<TaggedMessages::Order>::iterator TaggedMessages::receiveFor(int peer, const Envelope& envelope) {
  return std::ranges::find_if(receives_, [&](const Order& each) { return wants(each, peer, envelope.tag); });
}

void TaggedMessages::keep(KeptMessage message) {
  const auto receive = receiveFor(message.peer, message.envelope);
  if (receive == receives_.end()) {
    kept_.push_back(std::move(message));
  } else {
    deliver(message, *receive);
    receives_.erase(receive);
  }
}

void TaggedMessages::deliver(const KeptMessage& message, const Order& receive) {
  if (message.envelope.bytes == receive.bytes) {
    std::ranges::copy(message.payload, receive.output);
    end(receive, message.peer);
    return;
  }
  end(receive, message.peer,
      Error(ncclInvalidUsage,
            text("a send and its receive differ: rank {} sent {} bytes with tag {}; rank {} expected {}", message.peer,
                 message.envelope.bytes, receive.tag, communicator_.rank(), receive.bytes)));
}

void TaggedMessages::end(const Order& order, int peer, std::optional<Error> error) {
  if (!order.request->hasEnded()) order.request->end(std::move(error), peer);
  hasEnds_ = true;
}

/// The courier is never advanced again, so its tasks may go.
void TaggedMessages::failAll(const Error& error) {
  const auto failEach = [&](const auto& orders) {
    for (const Order& order : orders) end(order, order.peer, error);
  };
  failEach(std::exchange(taken_, {}));
  failEach(std::exchange(receives_, {}));
  for (auto* passages : {&outgoing_, &incoming_}) {
    for (const auto& [peer, passage] : std::exchange(*passages, {})) failEach(passage.orders);
  }
}

}  // namespace braid
