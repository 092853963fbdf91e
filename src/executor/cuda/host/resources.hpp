// Owns all that a GPU rank's kernels touch: its links, its state in GPU memory, its buffers and its registrations.
//
// The communicator and every CUDA graph that has captured one of its calls share the ownership. When the last of them
// lets go, a background thread waits for the last kernel to end and then frees everything. That takes a thread because
// a CUDA call can block for any time, and because a graph lets go in a callback that must make no CUDA call.
#pragma once

#include <future>

#include "executor/cuda/host/remote_windows.hpp"
#include "executor/cuda/host/stream_order.hpp"
#include "executor/cuda/host/traffic_reader.hpp"
#include "executor/cuda/timeslice/stream_barrier.hpp"
#include "memory/gpu_registry.hpp"

namespace braid::gpu {

/// The part of a Direct launch that follows from the key. Programs repeat one call many times, and a small call's rate
/// is bound by the host's work for it, so a rank keeps the last layout. Only the thread that holds the communicator
/// uses it.
struct DirectLayout {
  struct Key {
    Shape shape;
    int64_t distance = 0;
    Protocol protocol{};

    bool operator==(const Key&) const = default;
  };

  Key key;
  DirectArguments arguments{};
  Grid grid;
};

class Resources {
 public:
  static std::shared_ptr<Resources> make(const Context& context, Connections connections,
                                         std::shared_ptr<PeerService> service, const Settings& settings);
  /// Drops the caller's reference. If that was the last, waits up to 0.4 s for the memory to be freed.
  static void release(std::shared_ptr<Resources> resources);
  ~Resources();

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const Connections& connections() const { return connections_; }
  [[nodiscard]] const RankState& state() const { return memory_->state; }
  [[nodiscard]] DeviceTables* tables() const { return memory_->tables; }
  /// Whether the rank has LargeTables.
  [[nodiscard]] bool isLarge() const { return connections_.machine.ranks > kFixedTableRanks; }
  [[nodiscard]] PeerStatus peerStatus() const { return peerStatus_; }
  /// How many of ChannelState::links are in use, and so must be copied to shared memory by a kernel.
  [[nodiscard]] int ports() const { return ports_; }
  [[nodiscard]] const Sharing& sharing() const { return sharing_; }
  /// Null unless this rank is time-sliced with others on its GPU.
  [[nodiscard]] StreamBarrier* streamBarrier() const { return streamBarrier_.get(); }
  [[nodiscard]] const std::shared_ptr<GpuRegistry>& registry() const { return registry_; }
  [[nodiscard]] WindowTeam team() const { return team_; }
  /// Null unless the rank has a registry, and peers outside its team.
  [[nodiscard]] const std::shared_ptr<RemoteWindows>& remoteWindows() const { return remoteWindows_; }
  /// The registry if calls may run with zero copy, and else null. All ranks agree on which.
  [[nodiscard]] const GpuRegistry* registryForCalls() const {
    const bool mapsAll = team_.size > 1 && !remoteWindows_ && connections_.proxy == nullptr && !connections_.joinsHosts;
    return mapsAll && !sharing_.anyTimeSliced ? registry_.get() : nullptr;
  }
  /// In GPU memory.
  [[nodiscard]] SentToPeer* sentTo(int peer) const { return sent_ + peer; }
  /// Whether every captured graph counts as a conditional node's body.
  [[nodiscard]] bool capturesOnlyKernels() const { return capturesOnlyKernels_; }
  [[nodiscard]] Admission admission(int blocks) const { return claim_->admission(blocks); }
  TrafficReader& traffic() { return traffic_; }
  StreamOrder& order() { return order_; }
  DirectLayout& lastDirectLayout() { return lastDirectLayout_; }
  /// The links for sends to a peer, or for receives from it, on the route of Pair or of MeshPair: an array in GPU
  /// memory, indexed by channel.
  [[nodiscard]] Link* transferLinks(Route route, int peer, Direction direction) const {
    const TransferTable& table = route == Route::pair ? pairLinks_ : meshLinks_;
    return table.links + table.starts[2 * size_t(peer) + indexOf(direction)];
  }
  /// The size of the slots that sends to and from the peer can borrow from this rank's pools; 0 if there are none.
  [[nodiscard]] uint32_t pooledSlotBytes(int peer) const { return pooledSlotBytes_[peer]; }
  /// The staging buffer of fused all-reduces. It is allocated when first needed and never moves, as graphs hold its
  /// address.
  std::byte* staging();
  /// The scratch and the staging buffer, either of which may be null.
  [[nodiscard]] std::vector<std::shared_ptr<std::byte>> workBuffers() const { return {scratch_, staging_}; }
  [[nodiscard]] const std::vector<std::shared_ptr<std::byte>>& largeTables() const { return largeTables_; }
  /// Wakes the proxy, which then polls until this many more blocks have ended. Makes no CUDA call.
  void tellProxy(uint32_t blocks);
  /// Makes the proxy poll from now on, for a graph that cannot wake it.
  void keepProxyAwake();
  /// The number for the next launch of puts; see PutArguments::number.
  uint64_t numberPuts() { return ++launchedPuts_; }

 private:
  /// Takes a RankMemory from the runtime's pool, and gives it back when destroyed.
  class PooledMemory {
   public:
    explicit PooledMemory(Runtime& runtime) : runtime_(runtime), memory_(runtime.takeMemory()) {}
    PooledMemory(const PooledMemory&) = delete;
    PooledMemory& operator=(const PooledMemory&) = delete;
    ~PooledMemory() { runtime_.giveBack(memory_); }
    const RankMemory* operator->() const { return &memory_; }

   private:
    Runtime& runtime_;
    RankMemory memory_;
  };

  /// The links of a route that carries transfers, by peer, direction and channel.
  struct TransferTable {
    Link* links = nullptr;         ///< In GPU memory.
    std::vector<uint32_t> starts;  ///< By peer and direction, since peers have unlike numbers of channels.
  };

  Resources(const Context& context, Connections connections, const Settings& settings);
  static void freeInBackground(Resources* resources);
  /// Sets up what needs the PeerService, which is the stream barrier and the registry, and starts to serve the peers.
  void startPeerService(std::shared_ptr<PeerService> service, const Settings& settings);
  /// Needs `service_`.
  void makeRegistry(const Settings& settings);
  void startProxy();
  /// Needs `sharing_`.
  void claimBlocks();
  /// Builds the rank's DeviceState on the host, and copies it to the GPU.
  void upload(uint64_t firstSequence);
  /// Points the channels at their rings' tables, and returns those for `rings_`.
  std::vector<int32_t> placeRings(DeviceState& image);
  void placePeerTables(DeviceState& image);
  void placePools(DeviceState& image);
  /// GPU memory for `count` entries: `fixed` if they fit there, and otherwise a new allocation.
  template <class T, size_t kRoom>
  T* roomFor(size_t count, std::array<T, kRoom>& fixed);
  /// Zeroed memory that lives as long as this object.
  template <class T>
  std::span<T> allocateTable(size_t count, bool onHost);
  /// Leaves out the routes that carry transfers. The SendRecv kernel finds their links by peer, and not by channel.
  void copyLinks(int channel, const LinkMaker& links, DeviceState& image);
  /// `fixed` is where in GPU memory the table goes, if it fits.
  TransferTable uploadTransferTable(Route route, const LinkMaker& links, std::array<Link, 2 * kFixedTableRanks>& fixed);

  Context context_;
  Runtime& runtime_;
  Connections connections_;
  PooledMemory memory_;
  std::vector<std::shared_ptr<std::byte>> largeTables_;
  int32_t* rings_ = nullptr;  ///< In GPU memory.
  TransferTable pairLinks_;
  TransferTable meshLinks_;
  std::vector<uint32_t> pooledSlotBytes_;
  PeerStatus peerStatus_;
  SentToPeer* sent_ = nullptr;
  StreamOrder order_;
  DirectLayout lastDirectLayout_;
  TrafficReader traffic_;
  int ports_ = 0;
  std::shared_ptr<std::byte> scratch_;
  size_t stagingBytes_;
  std::shared_ptr<std::byte> staging_;
  std::atomic<uint32_t> expectedBlocks_{0};   ///< The sum of all that tellProxy() was given.
  std::atomic<bool> keepsProxyAwake_{false};  ///< Stored with release, as `expectedBlocks_` is.
  bool capturesOnlyKernels_;
  uint64_t launchedPuts_ = 0;
  Sharing sharing_;
  std::unique_ptr<BlockBudget::Claim> claim_;
  std::unique_ptr<StreamBarrier> streamBarrier_;
  WindowTeam team_;
  std::shared_ptr<GpuRegistry> registry_;
  std::shared_ptr<RemoteWindows> remoteWindows_;
  std::shared_ptr<PeerService> service_;
  std::promise<void> freed_;
};

}  // namespace braid::gpu
