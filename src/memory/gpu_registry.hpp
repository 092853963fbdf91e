// A GPU rank's registered buffers. Each peer's service maps a buffer and says where; kernels then offer those
// addresses. Peers unmap it once its handle, the graphs that use it and the last call on it are all gone.
#pragma once

#include "memory/peer_mappings.hpp"
#include "memory/registered_buffer.hpp"
#include "memory/registry.hpp"
#include "protocol/status.hpp"

namespace braid::gpu {

struct Registration {
  Registry::Block block;
  std::span<std::byte> buffer;
  uint64_t serial = 0;
  uint16_t entry = 0;  ///< In DeviceTables::registered.
  bool isMappedByAll = false;
  /// Every peer is done with the buffer when a call's kernel ends.
  Event lastCall;
};

class GpuRegistry : public Registry, public std::enable_shared_from_this<GpuRegistry> {
 public:
  /// What it uses of its communicator, until close().
  struct Home {
    Context context;
    int rank;
    std::vector<ServiceAddress> peers;  ///< By rank.
    std::shared_ptr<PeerService> service;
    RegisteredBuffer* table;
    const Status* status;
  };

  explicit GpuRegistry(Home home);

  void* add(const Block& block, std::span<std::byte> buffer) override { return add(block, buffer, false); }
  void* addWindow(const Block& block, std::span<std::byte> buffer) override { return add(block, buffer, true); }
  void awaitWindows(const Deadline& deadline) override;
  bool remove(void* handle) override;

  /// A registration that holds these bytes and that all peers have mapped, or null.
  [[nodiscard]] std::shared_ptr<Registration> find(const std::byte* start, uint64_t bytes) const;

  // The service's handlers.
  void answer(const PeerService::Request& request, const Socket& peer);
  bool tidy();

  /// Frees all, once the service has stopped and no kernel runs.
  void close();

 private:
  void* add(const Block& block, std::span<std::byte> buffer, bool isWindow);
  std::shared_ptr<Registration> open(const Block& block, std::span<std::byte> buffer);
  /// Fills in the shifts, and returns whether all peers mapped the memory.
  bool askPeers(const PeerService::Request& request, const Descriptor& memory, const std::byte* start,
                RegisteredBuffer& row) const;
  void* publish(Registration& registration, PeerService::Request request, bool& hasAsked);
  void countCompletion(Registration* registration);

  const Home home_;
  PeerMappings mappings_;

  std::mutex adding_;  ///< Held across CUDA calls, unlike `mutex_`.
  bool isClosed_ = false;
  uint64_t serials_ = 0;
  std::atomic<uint64_t> windows_{0};

  mutable std::mutex mutex_;
  std::map<void*, std::shared_ptr<Registration>> byHandle_;
  std::multimap<const std::byte*, std::weak_ptr<Registration>, std::greater<>> byStart_;
  std::vector<std::unique_ptr<Registration>> completions_;
  std::vector<uint16_t> freeEntries_;
};

}  // namespace braid::gpu
