// A GPU rank's windows where some ranks are outside its team, and so cannot be mapped. Puts to those go over TCP:
//
//   origin's stream:  copy to the outbox -> a host function sends it ------> the target's PutServer
//   target's stream:  the WaitRemote kernel copies to the window <- PutRing <- PutInbox
//
// The server and the pinned memory come with the communicator's first window.
#pragma once

#include "base/first_error.hpp"
#include "executor/executor.hpp"
#include "executor/put_sender.hpp"
#include "memory/gpu_registry.hpp"

namespace braid::gpu {

class GraphShare;

class RemoteWindows : public Registry {
 public:
  /// `team` maps the parts within the team. The rank's kernels and host functions must end before this object does.
  RemoteWindows(std::shared_ptr<GpuRegistry> team, const Context& context, const Connections& connections,
                const Settings& settings, Status& status, PeerStatus peers);

  /// Zero copy needs all ranks to map the buffer.
  void* add(const Block& /*block*/, std::span<std::byte> /*buffer*/) override { return nullptr; }
  Window addWindow(const Block& block, std::span<std::byte> buffer) override;
  void completeWindow(std::span<const WindowPart> parts, const Deadline& deadline) override;
  bool remove(void* handle) override;
  /// Ends all puts to this rank.
  void close();

  /// Throws unless a window has been registered, as puts and waits need.
  void requireReady() const;
  /// Enqueues a put or a signal. `graph` is null unless the stream is being captured.
  void enqueuePut(const OneSidedCall& put, GraphShare* graph, cudaStream_t stream);
  [[nodiscard]] PutRing* ring() const { return reinterpret_cast<PutRing*>(ring_.get()); }
  /// How often that peer has raised the signal, and how much of that has been waited for.
  [[nodiscard]] uint32_t* raisedCount(int peer, uint32_t signal) const;
  [[nodiscard]] uint32_t* consumedCount(int peer, uint32_t signal) const;
  /// The number for the next uncaptured launch of the WaitRemote kernel; see PutRing::Entry::lastLaunch.
  uint64_t numberWait() { return launchedWaits_.fetch_add(1, std::memory_order_relaxed) + 1; }

  /// Why a put could not be sent, if that is neither an abort nor a peer's departure. Any thread may call it, and
  /// addTraffic().
  [[nodiscard]] const Error* failure() const { return failure_.get(); }
  void addTraffic(std::span<PeerTraffic> traffic) const;

 private:
  /// As much of a put as fits the outbox.
  struct Piece {
    RemoteWindows* owner;
    int peer;
    PutHeader header;
  };

  void startServer();
  /// Runs as a host function, and so must make no CUDA call.
  void send(const Piece& piece) noexcept;

  const std::shared_ptr<GpuRegistry> team_;
  const Context context_;
  const size_t signalCount_;  ///< From all ranks together.
  const Status& status_;
  PutSender sender_;
  FirstError failure_;
  std::atomic<uint64_t> launchedWaits_{0};  ///< Relaxed: the user orders a deregistration after the waits that matter.

  /// A host function takes it, so it is never held across a CUDA call, which might wait for that function.
  mutable std::mutex trafficMutex_;
  std::map<int, uint64_t> sentBytes_;  ///< By peer.

  std::mutex mutex_;  ///< Guards the rest. The memory is set once, and then needs no lock.
  bool isClosed_ = false;
  Block ring_;
  Block outbox_;
  Block signals_;  ///< The raised counts, and then the consumed ones.
  std::optional<PutInbox> inbox_;
  std::unique_ptr<PutServer> server_;
  std::map<void*, uint64_t> serials_;  ///< By handle.
};

}  // namespace braid::gpu
