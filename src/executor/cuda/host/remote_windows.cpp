#include "executor/cuda/host/remote_windows.hpp"

#include "base/log.hpp"
#include "executor/cuda/host/graph_share.hpp"

namespace braid::gpu {
namespace {

constexpr uint64_t kOutboxBytes = 4 * kMiB;
/// The watchdog passes a failure on well within this time.
constexpr Seconds kTimeToReport{5};

}  // namespace

RemoteWindows::RemoteWindows(std::shared_ptr<GpuRegistry> team, const Context& context, const Connections& connections,
                             const Settings& settings, Status& status, PeerStatus peers)
    : team_(std::move(team)),
      context_(context),
      signalCount_(peers.waits.size() * kSignals),
      status_(status),
      sender_(connections.rank, connections.machine.network, settings, status, peers) {}

void RemoteWindows::startServer() {
  if (isClosed_) fail(ncclInvalidUsage, "the communicator has ended");
  if (server_) return;
  const SetupScope scope(context_);
  ring_ = allocatePinned(context_, sizeof(PutRing));
  outbox_ = allocatePinned(context_, kOutboxBytes);
  signals_ = allocatePinned(context_, 2 * signalCount_ * sizeof(uint32_t));
  server_ = sender_.makeServer(&inbox_.emplace(*ring(), std::span(raisedCount(0, 0), signalCount_)));
}

Window RemoteWindows::addWindow(const Block& block, std::span<std::byte> buffer) {
  // Every rank must use up a window's number, so this comes before anything that can fail.
  Window window = team_->addWindow(block, buffer);
  const std::scoped_lock lock(mutex_);
  try {
    startServer();
  } catch (const Error& error) {
    // As with memory that peers cannot map, this is no error: the program's collectives work without the window.
    log::warn("rank {} gets a NULL window: {}", window.rank, error.what());
    team_->remove(window.handle);
    return {.rank = window.rank, .team = window.team, .own = {.number = window.own.number}};
  }
  window.own.server = server_->address();
  if (window.handle == nullptr) return window;
  server_->expose(window.own.serial, buffer);
  serials_[window.handle] = window.own.serial;
  return window;
}

void RemoteWindows::completeWindow(std::span<const WindowPart> parts, const Deadline& deadline) {
  team_->completeWindow(parts, deadline);
  sender_.learnServers(parts);
}

bool RemoteWindows::remove(void* handle) {
  const std::scoped_lock lock(mutex_);
  if (const auto removed = serials_.extract(handle)) {
    const uint64_t serial = removed.mapped();
    server_->withdraw(serial, launchedWaits_.load(std::memory_order_relaxed), team_->findWindow(handle, serial));
  }
  return team_->remove(handle);
}

void RemoteWindows::close() {
  const std::scoped_lock lock(mutex_);
  isClosed_ = true;
  serials_.clear();
  server_.reset();
  inbox_.reset();
  sender_.disconnect();
}

void RemoteWindows::requireReady() const {
  if (sender_.knowsServers()) return;
  fail(ncclInvalidUsage,
       "GPUs that do not map each other's memory can signal each other only once they have registered a window");
}

uint32_t* RemoteWindows::raisedCount(int peer, uint32_t signal) const {
  return reinterpret_cast<uint32_t*>(signals_.get()) + size_t(peer) * kSignals + signal;
}

uint32_t* RemoteWindows::consumedCount(int peer, uint32_t signal) const {
  return raisedCount(peer, signal) + signalCount_;
}

void RemoteWindows::enqueuePut(const OneSidedCall& put, GraphShare* graph, cudaStream_t stream) {
  // A graph owns its pieces, and sends them at each replay. Any other piece is sent once.
  const cudaHostFn_t sendAndKeep = [](void* given) {
    static_cast<Piece*>(given)->owner->send(*static_cast<Piece*>(given));
  };
  const cudaHostFn_t sendAndFree = [](void* given) {
    const std::unique_ptr<Piece> piece(static_cast<Piece*>(given));
    piece->owner->send(*piece);
  };
  const uint64_t total = put.signature.bytes();
  for (uint64_t done = 0; done == 0 || done < total; done += kOutboxBytes) {
    const uint64_t bytes = std::min(total - done, kOutboxBytes);
    const uint64_t signal = done + bytes == total ? put.signal() : PutHeader::kNoSignal;
    auto piece = std::make_unique<Piece>(Piece{this, put.peer(), {put.peerSerial, put.offset + done, bytes, signal}});
    if (bytes > 0)
      check(driver().cudaMemcpyAsync(outbox_.get(), put.source + done, bytes, cudaMemcpyDefault, stream), "read a put");
    check(driver().cudaLaunchHostFunc(stream, graph != nullptr ? sendAndKeep : sendAndFree, piece.get()), "send a put");
    if (graph != nullptr) graph->keep(std::move(piece));
    std::ignore = piece.release();
  }
}

void RemoteWindows::send(const Piece& piece) noexcept {
  // After a failure the source may be what a failed wait was to have brought.
  if (sender_.isAborted() || loadAcquire(status_.hasFault) != 0 || failure() != nullptr) return;
  try {
    if (!sender_.send(piece.peer, piece.header, outbox_.get())) return;
    if (piece.header.signal != PutHeader::kNoSignal && !sender_.flush(piece.peer)) return;
    const std::scoped_lock lock(trafficMutex_);
    sentBytes_[piece.peer] += piece.header.bytes;
  } catch (const std::exception&) {
    failure_.set(currentError());
    // The stream may not go on before the communicator has the error, or the put would seem to have succeeded.
    for (const Deadline deadline(kTimeToReport); !sender_.isAborted() && !deadline.expired();)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void RemoteWindows::addTraffic(std::span<PeerTraffic> traffic) const {
  const std::scoped_lock lock(trafficMutex_);
  for (const auto& [peer, bytes] : sentBytes_) {
    if (peer < std::ssize(traffic)) traffic[peer].bytes += bytes;
  }
}

}  // namespace braid::gpu
