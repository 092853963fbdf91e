#include "executor/cpu/cpu_windows.hpp"

#include <set>

namespace braid::cpu {

CpuWindows::CpuWindows(const Connections& connections, const Settings& settings, Status& status, LinkEnds& ends)
    : rank_(connections.rank),
      ends_(ends),
      sender_(rank_, connections.machine.network, settings, status, ends.peerStatus()) {}

Window CpuWindows::addWindow(const Block& block, std::span<std::byte> buffer) {
  const std::scoped_lock lock(mutex_);
  if (isClosed_) fail(ncclInvalidUsage, "the communicator has ended");
  if (!server_) server_ = sender_.makeServer(nullptr);
  auto exposed = std::make_unique<Exposed>(Exposed{block, ++serials_});
  server_->expose(exposed->serial, buffer);
  Window window{.handle = exposed.get(),
                .buffer = buffer,
                .rank = rank_,
                .team = {rank_},
                .own = {.bytes = buffer.size(), .serial = exposed->serial, .server = server_->address()}};
  windows_[window.handle] = std::move(exposed);
  return window;
}

void CpuWindows::completeWindow(std::span<const WindowPart> parts, const Deadline& /*deadline*/) {
  sender_.learnServers(parts);
}

bool CpuWindows::remove(void* handle) {
  const std::scoped_lock lock(mutex_);
  const auto removed = windows_.extract(handle);
  if (!removed.empty()) server_->withdraw(removed.mapped()->serial);
  return !removed.empty();
}

void CpuWindows::withdrawAll() {
  const std::scoped_lock lock(mutex_);
  for (const auto& entry : windows_) server_->withdraw(entry.second->serial);
}

void CpuWindows::close() {
  const std::scoped_lock lock(mutex_);
  isClosed_ = true;
  if (server_) server_->stop();
  sender_.disconnect();
  windows_.clear();
}

PutServer& CpuWindows::readyServer() {
  const std::scoped_lock lock(mutex_);
  if (!sender_.knowsServers())
    fail(ncclInvalidUsage, "CPU ranks can signal each other only once they have registered a window");
  return *server_;
}

bool CpuWindows::run(std::span<const OneSidedCall> calls) {
  PutServer& server = readyServer();
  // The flag is cleared also if a put throws.
  const auto clear = [](std::atomic<bool>* flag) { flag->store(false, std::memory_order_relaxed); };
  const std::unique_ptr<std::atomic<bool>, decltype(clear)> waiting(&ends_.isWaiting);
  waiting->store(true, std::memory_order_relaxed);
  if (!calls.front().waits()) return put(server, calls);
  return std::ranges::all_of(calls, [&](const OneSidedCall& wait) { return await(server, wait); });
}

bool CpuWindows::await(PutServer& server, const OneSidedCall& wait) {
  const PeerStatus peers = ends_.peerStatus();
  const uint64_t waitWord = sender_.nextWaitWord();
  // The peer may have signalled just before it left. So after seeing its departure, the loop looks once more.
  for (bool hasLeft = false;
       !server.take(wait.peer(), wait.signal(), wait.signature.count, Clock::now() + Deadline::kCheckInterval);
       hasLeft = peers.hasDeparted(wait.peer())) {
    if (sender_.isAborted()) return false;
    if (hasLeft) {
      sender_.reportLoss(wait.peer());
      return false;
    }
    storeRelaxed(peers.waits[wait.peer()][0], waitWord);
  }
  return true;
}

bool CpuWindows::put(PutServer& server, std::span<const OneSidedCall> puts) {
  std::set<int> reached;
  for (const OneSidedCall& call : puts) {
    const PutHeader header{call.peerSerial, call.offset, call.signature.bytes(), call.signal()};
    if (call.peer() == rank_) {
      if (server.putLocally(rank_, header, call.source)) continue;
      if (sender_.isAborted()) return false;
      fail(ncclInvalidUsage, "the window of a put was deregistered before its group's end");
    }
    if (!sender_.send(call.peer(), header, call.source)) return false;
    ends_.countPut(call.peer(), header.bytes);
    reached.insert(call.peer());
  }
  return std::ranges::all_of(reached, [&](int peer) { return sender_.flush(peer); });
}

}  // namespace braid::cpu
