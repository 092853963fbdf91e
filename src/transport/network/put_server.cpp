#include "transport/network/put_server.hpp"

#include "base/log.hpp"
#include "base/system.hpp"
#include "plan/one_sided.hpp"

namespace braid {

PutServer::PutServer(int ranks, const std::string& key, Seconds silence, PutInbox* inbox)
    : ranks_(ranks),
      silence_(silence),
      address_{.secret = randomValue<Secret>()},
      listener_(std::make_unique<Listener>(Listener::OnNetwork{.key = key}, sizeof(int32_t), address_.secret)),
      passing_(PutRing::kEntryBytes),
      inbox_(inbox) {
  address_.addresses = listener_->addressList();
  thread_ = startThread("braid-puts", [this] { serve(); });
}

void PutServer::stop() {
  stopping_.store(true, std::memory_order_release);
  waker_.wake();
  if (thread_.joinable()) thread_.join();
  connections_.clear();
  listener_.reset();
}

void PutServer::expose(uint64_t serial, std::span<std::byte> buffer) {
  const std::scoped_lock lock(mutex_);
  windows_[serial] = buffer;
  exposedBytes_ += buffer.size();
}

void PutServer::withdraw(uint64_t serial, uint64_t lastLaunch, std::shared_ptr<void> memory) {
  const std::scoped_lock lock(mutex_);
  if (const auto removed = windows_.extract(serial)) exposedBytes_ -= removed.mapped().size();
  if (inbox_ == nullptr) return;
  inbox_->withdraw(serial, lastLaunch, std::move(memory));
  waker_.wake();
}

std::optional<std::span<std::byte>> PutServer::targetOf(const PutHeader& header) const {
  const auto found = windows_.find(header.serial);
  if (header.serial != 0 && found == windows_.end()) return std::nullopt;
  if (header.signal >= kSignals && header.signal != PutHeader::kNoSignal) return std::nullopt;
  const std::span<std::byte> window = header.serial != 0 ? found->second : std::span<std::byte>();
  if (header.offset > window.size() || header.bytes > window.size() - header.offset) return std::nullopt;
  return window.subspan(header.offset, header.bytes);
}

bool PutServer::putLocally(int rank, const PutHeader& header, const std::byte* source) {
  const std::scoped_lock lock(mutex_);
  const auto target = targetOf(header);
  if (!target) return false;
  if (!target->empty()) std::memmove(target->data(), source, target->size());
  ++signals_[{rank, header.signal}];
  return true;
}

bool PutServer::take(int peer, uint64_t signal, uint64_t count, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  uint64_t& raised = signals_[{peer, signal}];
  if (!signalled_.wait_until(lock, deadline, [&] { return raised >= count; })) return false;
  raised -= count;
  return true;
}

bool PutServer::awaitEvents() {
  using namespace std::chrono_literals;
  std::unique_lock lock(mutex_);
  constexpr auto kForEver = Clock::duration::max();
  Clock::duration limit = inbox_ != nullptr ? inbox_->advance().value_or(kForEver) : kForEver;
  const bool hasRoom = inbox_ == nullptr || !inbox_->isFull(exposedBytes_);
  lock.unlock();
  watched_.clear();
  for (Connection& connection : connections_) {
    // While the inbox is full nothing is read. Afterwards each connection is tried, since TLS may hold data of it.
    connection.isReadable = hasRoom && (connection.isReadable || !hadRoom_);
    watched_.push_back(hasRoom ? connection.socket.readable() : pollfd{.fd = -1});
    if (connection.isReadable) limit = 0s;
  }
  hadRoom_ = hasRoom;
  watched_.push_back(waker_.readable());
  listener_->watch(watched_);
  const timespec timeout{limit / 1s, std::chrono::nanoseconds(limit % 1s).count()};
  ppoll(watched_.data(), watched_.size(), limit != kForEver ? &timeout : nullptr, nullptr);
  auto polled = watched_.begin();
  for (Connection& connection : connections_) connection.isReadable |= polled++->revents != 0;
  if (polled++->revents != 0) waker_.clear();
  return listener_->hasPending() || std::any_of(polled, watched_.end(), [](auto& each) { return each.revents != 0; });
}

void PutServer::serve() {
  while (!stopping_.load(std::memory_order_acquire)) {
    try {
      const bool mayHaveClients = awaitEvents();
      connections_.remove_if([&](Connection& connection) { return connection.isReadable && !advance(connection); });
      if (mayHaveClients) acceptClients();
    } catch (const std::exception& error) {
      // A client that was not accepted tries again, and reports it if that fails too.
      log::info(log::kNet, "cannot serve puts for now: {}", error.what());
      std::this_thread::sleep_for(Deadline::kCheckInterval);
    }
  }
}

void PutServer::acceptClients() {
  while (auto client = listener_->accept()) {
    const auto peer = client->helloAs<int32_t>();
    if (peer < 0 || peer >= ranks_ || client->socket.sendSome(bytesOf(PutReply::welcome)) != 1) continue;
    client->socket.enableKeepalive(silence_);
    connections_.push_back({.socket = std::move(client->socket), .peer = peer});
  }
}

bool PutServer::advance(Connection& connection) try {
  const PutHeader& header = connection.header;
  const auto receive = [&](std::span<std::byte> into) {
    const auto count = connection.socket.receiveSome(into);
    connection.received += count.value_or(0);
    connection.isReadable = count.value_or(0) > 0;
    return count.has_value();
  };
  if (connection.received < sizeof header) {
    if (!receive(writableBytesOf(connection.header).subspan(connection.received))) return false;
    if (connection.received < sizeof header) return true;
  }
  std::unique_lock lock(mutex_);
  const auto target = targetOf(header);
  if (const uint64_t done = connection.received - sizeof header; done < header.bytes) {
    const auto passing = std::span(passing_).first(std::min<uint64_t>(header.bytes - done, passing_.size()));
    if (!receive(target && inbox_ == nullptr ? target->subspan(done) : passing)) return false;
    const uint64_t arrived = connection.received - sizeof header - done;
    if (target && inbox_ != nullptr && arrived > 0)
      inbox_->write(header.serial, target->data() + done, passing.first(arrived));
    if (done + arrived < header.bytes) return true;
  }
  // Either rank may leave as soon as it learns of the put. So the reply and the signal both come under one lock.
  connection.received = 0;
  if (target && header.signal != PutHeader::kNoSignal) {
    if (inbox_ != nullptr) inbox_->signal(connection.peer, header.signal);
    if (inbox_ == nullptr) ++signals_[{connection.peer, header.signal}];
  }
  const bool hasReplied = connection.socket.sendSome(bytesOf(target ? PutReply::landed : PutReply::refused)) == 1;
  lock.unlock();
  signalled_.notify_all();
  return hasReplied;
} catch (const std::bad_alloc&) {
  // The inbox has lost a part of the put, so its sender must not hear that it has landed.
  log::warn("there is no host memory for a put from rank {}", connection.peer);
  return false;
}

}  // namespace braid
