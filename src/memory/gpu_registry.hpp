// A GPU rank's registered buffers.
//
// To register a buffer, the rank passes the memory's descriptor to each peer's PeerService, which maps it and replies
// with the address. The rank stores those addresses in a row of its table in GPU memory (registered_buffer.hpp), from
// which the zero-copy kernel tells each peer where to read and write.
//
// A Registration is shared by the user's handle and by every CUDA graph that has captured a call on the buffer. When
// the last of them lets go, the service's thread waits for the last call on the buffer to end, and then has the peers
// unmap it. A graph could outlive the addresses of a ForeignMemory, so a captured call on one is copied.
//
// Only the ranks of one WindowTeam are peers here, and they name each other by their places in it. No descriptor passes
// between the hosts of an NVLink domain. So there a window's parts carry fabric handles, each rank maps them all in
// completeWindow() and unmaps them with its own part, and only windows can be registered.
#pragma once

#include <set>

#include "memory/foreign_memory.hpp"
#include "memory/multicast_object.hpp"
#include "memory/peer_mappings.hpp"
#include "memory/registered_buffer.hpp"
#include "memory/registry.hpp"
#include "protocol/status.hpp"

namespace braid::gpu {

struct Registration {
  Registry::Block block;  ///< Null for a foreign buffer.
  std::optional<ForeignMemory> foreign;
  std::span<std::byte> buffer;
  uint64_t serial = 0;  ///< Identifies it to the peers; never reused.
  uint16_t entry = 0;   ///< Its row in the rank's table.
  bool isMappedByAll = false;
  std::shared_ptr<MulticastObject> multicast;  ///< Null unless it is a window that NVLS can use in place.
  uint64_t multicastKey = 0;                   ///< Names that object, alike on all ranks.
  /// Recorded after each uncaptured call on the buffer. Once a call's kernel has ended, every peer is done with it.
  Event lastCall;
  /// The number of the last uncaptured launch that puts to this window. An event would slow a small put.
  uint64_t lastPuts = 0;
  std::vector<WindowPart> byFabric;  ///< The team's parts, if this rank maps them by their fabric handles.
};

class GpuRegistry : public KernelRegistry, public MulticastWindows, public std::enable_shared_from_this<GpuRegistry> {
 public:
  /// The rank that owns the registry. The pointers are valid until close().
  struct Owner {
    Context context;
    int rank;
    WindowTeam team;
    HandleKind handles;
    std::vector<ServiceAddress> peers;  ///< By place. It is empty with fabric handles.
    std::shared_ptr<PeerService> service;
    RegisteredBuffer* table;  ///< In GPU memory, as is the next.
    WindowDistances* distances;
    const Status* status;
    const uint64_t* endedPuts;  ///< The number of the last launch of puts that has ended.
    bool allowsLegacy = false;  ///< See ForeignMemory.
  };

  explicit GpuRegistry(Owner owner);

  void* add(const Block& block, std::span<std::byte> buffer) override;
  Window addWindow(const Block& block, std::span<std::byte> buffer) override { return add(block, buffer, true); }
  void completeWindow(std::span<const WindowPart> parts, const Deadline& deadline) override;
  bool remove(void* handle) override;
  std::shared_ptr<Multicast> makeMulticast(void* handle) override;
  void adoptMulticast(Window& window, const std::shared_ptr<Multicast>& object) override;

  [[nodiscard]] Block allocateZeroed(size_t bytes) const override;
  void upload(void* to, std::span<const std::byte> bytes) const override;
  [[nodiscard]] const uint32_t* abortFlag() const override { return &owner_.status->abort; }

  /// Returns a registration that contains these bytes and that all peers have mapped, or null. Needs the rank's
  /// context to be current.
  [[nodiscard]] std::shared_ptr<Registration> find(const std::byte* start, uint64_t bytes, bool isCaptured) const;
  /// Null if that window has been deregistered.
  [[nodiscard]] std::shared_ptr<Registration> findWindow(void* handle, uint64_t serial) const;

  /// Serves a peer's request to map or unmap a buffer, on the service's thread.
  void answer(const PeerService::Request& request, const Socket& peer);
  /// Has the peers unmap the released buffers that no kernel uses any more, on the service's thread. Returns whether
  /// any is still in use.
  bool unmapReleased();

  /// For a suspend: unmaps the peers' buffers and the windows. Needs a SetupScope.
  void unmapAll() { mappings_.unmapAll(); }
  /// For a resume: has every rank map this rank's buffers again. Throws if one does not.
  void shareAgain();

  /// Drops all registrations and mappings. The service must have stopped, and no kernel may be running.
  void close();

 private:
  /// Of the result for a plain buffer, only the handle has a meaning.
  Window add(const Block& block, std::span<std::byte> buffer, bool isWindow);
  std::shared_ptr<Registration> create(const Block& block, std::span<std::byte> buffer, bool isWindow);
  using SendMemory = std::function<void(const Socket&, const Deadline&)>;
  /// Sends the request to every peer. With `sendMemory`, returns by rank the address at which each has mapped that,
  /// leaving out those that failed.
  std::map<int, uintptr_t> askPeers(const PeerService::Request& request, const SendMemory& sendMemory = {});
  std::map<int, uintptr_t> askPeers(const PeerService::Request& request, const Descriptor& memory);
  /// Has the peers map the buffer at `start`, and writes its row.
  template <class Memory>
  void mapOnPeers(Registration& registration, const PeerService::Request& request, const std::byte* start,
                  const Memory& memory, RegisteredBuffer row);
  /// Waits until the last call on a buffer in legacy memory has ended, and all peers have closed it.
  void closeOnPeers(const Registration& registration);
  /// Has the peers map the buffer, and writes its row. `hasAsked` tells a caller that catches an
  /// error whether the peers got the request.
  Window publish(Registration& registration, PeerService::Request request, bool& hasAsked);
  /// The memory of the team's part at that place, unless it is this rank's own or has no fabric handle.
  [[nodiscard]] std::optional<Allocation> importPart(std::span<const WindowPart> parts, int place) const;
  /// Queues a registration that nothing holds any more for unmapReleased(). Makes no CUDA call.
  void release(Registration* registration);

  const Owner owner_;
  const int place_;  ///< This rank's, in its team.
  PeerMappings mappings_;

  std::mutex
      addMutex_;  ///< Serialises the steps of registering, and close(). It is held across CUDA calls, unlike `mutex_`.
  bool isClosed_ = false;
  uint64_t serials_ = 0;
  uint64_t windows_ = 0;
  std::shared_ptr<AddressPool> multicastAddresses_;

  mutable std::mutex mutex_;  ///< Guards the rest.
  std::map<void*, std::shared_ptr<Registration>> byHandle_;
  /// The registrations that all peers have mapped, highest address first.
  std::multimap<const std::byte*, std::weak_ptr<Registration>, std::greater<>> byStart_;
  std::set<const Registration*> alive_;  ///< Also those that only graphs hold.
  std::vector<std::unique_ptr<Registration>> released_;
  std::vector<uint16_t> freeEntries_;
  uint64_t multicastWindows_ = 0;  ///< The calls of makeMulticast().
};

}  // namespace braid::gpu
