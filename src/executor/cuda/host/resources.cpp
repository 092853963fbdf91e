#include "executor/cuda/host/resources.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <shared_mutex>

#include "base/fork.hpp"
#include "base/log.hpp"
#include "base/system.hpp"
#include "transport/cuda/gpu_transports.hpp"

namespace braid::gpu {
namespace {

/// How long release() waits: long enough to free memory on an idle GPU, and short enough for an abort to return within
/// a second.
constexpr std::chrono::milliseconds kTimeToFree{400};

/// CUDA drops a destroyed graph's share of a communicator on a thread of its own, at any time. Freeing must not overlap
/// CUDA's exit handlers, which can crash it.
struct ExitGate {
  std::shared_timed_mutex freeing;             ///< Each thread that frees holds it shared.
  std::atomic<std::thread::id> exitingThread;  ///< Relaxed: `freeing` orders it wherever that matters.
  std::once_flag handler;

  /// Call it once CUDA has started, so that this exit handler runs before CUDA's.
  static void install() {
    std::call_once(processLocal<ExitGate>().handler, [] { std::ignore = std::atexit(close); });
  }
  static void close() {
    auto& gate = processLocal<ExitGate>();
    gate.exitingThread.store(std::this_thread::get_id(), std::memory_order_relaxed);
    const std::unique_lock lock(gate.freeing, std::chrono::system_clock::now() + kTimeToFree);
  }
  [[nodiscard]] bool isClosedBy(std::thread::id thread) const {
    return exitingThread.load(std::memory_order_relaxed) == thread;
  }
  [[nodiscard]] bool isOpen() const { return isClosedBy({}); }
};

}  // namespace

std::shared_ptr<Resources> Resources::make(const Context& context, Connections connections,
                                           std::shared_ptr<PeerService> service, const Settings& settings) {
  const SetupScope scope(context);
  ExitGate::install();
  std::shared_ptr<Resources> made(new Resources(context, std::move(connections), settings), freeInBackground);
  made->startPeerService(std::move(service), settings);
  made->claimBlocks();
  made->startProxy();
  return made;
}

Resources::Resources(const Context& context, Connections connections, const Settings& settings)
    : context_(context),
      runtime_(Runtime::of(context)),
      connections_(std::move(connections)),
      memory_(runtime_),
      order_(context, runtime_.enqueueLock(), &state().device->completedBlocks, settings.graphMixing),
      stagingBytes_(settings.fusionBytes),
      capturesOnlyKernels_(settings.kernelOnlyGraphs) {
  *state().status = {};
  upload(settings.firstSequence);
}

Resources::~Resources() {
  if (connections_.proxy) connections_.proxy->close();
  if (service_) service_->stop();
  if (remoteWindows_) remoteWindows_->close();
  if (registry_) registry_->close();
  // Peers take a refusal to mean that this rank has closed its mappings of their memory.
  if (service_) service_->refuseAll();
}

void Resources::startPeerService(std::shared_ptr<PeerService> service, const Settings& settings) {
  const auto& devices = connections_.devices;
  const int rank = connections_.rank;
  std::vector<GpuUse> uses(devices.size());
  std::ranges::transform(devices, uses.begin(), &DeviceFacts::gpu);
  sharing_ = sharingOf(uses, rank);
  service_ = std::move(service);
  // The barrier's ranks must share all their arenas, and its tables limit the number of ranks.
  const bool isOneSmallHost = connections_.machine.uniform && connections_.machine.network == Network::none &&
                              !connections_.joinsHosts && devices.size() <= kMaxDirectGpuRanks;
  if (const auto& timeSliced = sharing_.timeSlicedRanks; !timeSliced.empty() && isOneSmallHost) {
    streamBarrier_ = std::make_unique<StreamBarrier>(rank, timeSliced, devices[timeSliced.front()].service);
    if (rank == timeSliced.front())
      log::info(log::kInit, "ranks {} are time-sliced on their GPU; MPS would be faster", formatRanks(timeSliced));
  }
  team_ = {rank};
  if (std::ranges::all_of(devices, &DeviceFacts::sharesMemory)) makeRegistry(settings);
  const auto answer = [this](const PeerService::Request& request, const Socket& peer) {
    const bool wantsPage = request.kind == PeerService::Request::Kind::doorbellPage;
    if (wantsPage && streamBarrier_) streamBarrier_->share(peer);
    if (!wantsPage && registry_) registry_->answer(request, peer);
  };
  service_->start(answer, [this] { return registry_ && registry_->unmapReleased(); });
}

void Resources::makeRegistry(const Settings& settings) {
  const Machine& machine = connections_.machine;
  const int rank = connections_.rank;
  // Whatever kept the slots out of the peers' memory, as NCCL_P2P_LEVEL does, holds for users' buffers too. On a
  // uniform machine the last transport that was tried connects all pairs of a host.
  const bool mayMap = machine.uniform && !connections_.hasNetworkInHosts && !connections_.transports.empty() &&
                      isPeerMemory(*connections_.transports.back());
  const HandleKind handles = mayMap ? connections_.handles : HandleKind::descriptor;
  const int most = handles == HandleKind::fabric ? kMaxTeamRanks : kMaxDirectGpuRanks;
  if (mayMap) team_ = WindowTeam::of(rank, machine.ranks, machine.hostOfRank, most);
  std::vector<ServiceAddress> services;
  for (int place = 0; place < team_.size && handles == HandleKind::descriptor; ++place)
    services.push_back(connections_.devices[team_.first + place].service);
  registry_ = std::make_shared<GpuRegistry>(GpuRegistry::Owner{
      context_, rank, team_, handles, std::move(services), service_, tables()->registered.data(), &tables()->distances,
      state().status, &state().status->endedPuts, settings.registersLegacyMemory});
  if (team_.size < machine.ranks)
    remoteWindows_ =
        std::make_shared<RemoteWindows>(registry_, context_, connections_, settings, *state().status, peerStatus_);
}

void Resources::claimBlocks() {
  const Machine& machine = connections_.machine;
  const auto& devices = connections_.devices;
  const GpuUse& own = devices[connections_.rank].gpu;
  const auto runsBeside = [&](const DeviceFacts& peer) {
    return peer.gpu.own == own.own && (peer.gpu.process == own.process || !(peer.gpu.isTimeSliced || own.isTimeSliced));
  };
  const GpuDemand demand{.job = connections_.job,
                         .ranks = machine.ranks,
                         .sharers = static_cast<int>(std::ranges::count_if(devices, runsBeside)),
                         .threads = sharing_.threads,
                         .channels = machine.maxChannels};
  ExchangeSlot* arrivals = nullptr;
  if (machine.ranks > 1 && demand.sharers == machine.ranks && machine.ranks <= kMaxDirectGpuRanks && machine.uniform &&
      machine.network == Network::none) {
    const auto& arenas = connections_.arenas;
    arrivals = reinterpret_cast<ExchangeSlot*>(connections_.rank == 0 ? arenas[1].own : arenas[0].peer);
  }
  claim_ = std::make_unique<BlockBudget::Claim>(runtime_.budget(), demand, arrivals);
}

void Resources::startProxy() {
  if (!connections_.proxy) return;
  const auto kernelsRun = [this] {
    if (keepsProxyAwake_.load(std::memory_order_acquire)) return true;
    // A graph's kernels may end before its host node has called tellProxy(), so the difference can be negative.
    return static_cast<int32_t>(expectedBlocks_.load(std::memory_order_acquire) -
                                loadAcquire(state().status->endedBlocks)) > 0;
  };
  connections_.proxy->start({.kernelsRun = kernelsRun});
}

void Resources::tellProxy(uint32_t blocks) {
  expectedBlocks_.fetch_add(blocks, std::memory_order_release);
  connections_.proxy->wake();
}

void Resources::keepProxyAwake() {
  keepsProxyAwake_.store(true, std::memory_order_release);
  connections_.proxy->wake();
}

std::byte* Resources::staging() {
  if (!staging_) staging_ = allocateShareable(context_, stagingBytes_);
  return staging_.get();
}

template <class T>
std::span<T> Resources::allocateTable(size_t count, bool onHost) {
  const size_t bytes = count * sizeof(T);
  std::byte* table =
      largeTables_.emplace_back(onHost ? allocatePinned(context_, bytes) : allocateShareable(context_, bytes)).get();
  if (!onHost) clearNow(table, bytes);
  return {reinterpret_cast<T*>(table), count};
}

template <class T, size_t kRoom>
T* Resources::roomFor(size_t count, std::array<T, kRoom>& fixed) {
  return count <= kRoom ? fixed.data() : allocateTable<T>(count, false).data();
}

void Resources::upload(uint64_t firstSequence) {
  const Machine& machine = connections_.machine;
  const LinkMaker links(machine, connections_.wiring, connections_.rank, connections_.arenas, firstSequence,
                        connections_.proxy.get());
  const auto image = std::make_unique<DeviceState>();
  if (machine.localDelay > 0 && !driver().kernelsDelayLinks)
    fail(ncclInvalidUsage, "BRAID_LOCAL_DELAY needs a build with -DBRAID_DELAYS_LINKS=ON");
  image->linkDelayTicks = static_cast<uint32_t>(machine.localDelay * 1e3 / kDelayTickNanoseconds);
  // The slots for the zero-copy pointer exchange lie in the reserved bytes at the front of each arena.
  static_assert(sizeof(ExchangeSlot) * kMaxChannels * kMaxDirectGpuRanks <= ArenaLayout::kReservedGpuBytes);
  for (int peer = 0; peer < machine.ranks && machine.ranks <= kMaxDirectGpuRanks; ++peer) {
    const ArenaPair& arenas = connections_.arenas[peer];
    if (arenas.peer == nullptr) continue;
    image->exchangeSlots[peer] = reinterpret_cast<ExchangeSlot*>(arenas.peer);
    image->exchangeSlots[connections_.rank] = reinterpret_cast<ExchangeSlot*>(arenas.own);
  }
  const size_t scratchEach = roundUp<size_t>(machine.scratchBytes(), 128);
  const int scratchChannels = machine.routes[indexOf(Route::cube)].channels;
  if (scratchChannels > 0) scratch_ = allocateShareable(context_, scratchEach * scratchChannels);

  for (int channel = 0; channel < machine.maxChannels; ++channel) {
    ChannelState& channelState = image->channels[channel];
    channelState.topo = connections_.wiring.topo(connections_.rank, channel);
    if (channel < scratchChannels) channelState.scratch = scratch_.get() + scratchEach * channel;
    copyLinks(channel, links, *image);
  }
  const std::vector<int32_t> rings = placeRings(*image);
  placePeerTables(*image);
  placePools(*image);
  // The fixed tables lie inside the image, so it goes first.
  uploadNow(state().device, bytesOf(*image));
  uploadNow(rings_, std::as_bytes(std::span(rings)));
  pairLinks_ = uploadTransferTable(Route::pair, links, state().device->pairLinks);
  if (machine.carriesTransfers(Route::mesh)) meshLinks_ = uploadTransferTable(Route::mesh, links, tables()->meshLinks);
}

std::vector<int32_t> Resources::placeRings(DeviceState& image) {
  const auto channels = std::span(image.channels).first(connections_.machine.maxChannels);
  // Channels that have the same ring share one copy of its table.
  std::map<const int32_t*, size_t> offsets;
  std::vector<int32_t> rings;
  for (const ChannelState& channel : channels) {
    if (offsets.try_emplace(channel.topo.ring, rings.size()).second)
      rings.insert(rings.end(), channel.topo.ring, channel.topo.ring + connections_.wiring.tableSize());
  }
  rings_ = roomFor(rings.size(), state().device->rings);
  for (ChannelState& channel : channels) channel.topo.ring = rings_ + offsets.at(channel.topo.ring);
  return rings;
}

void Resources::placePeerTables(DeviceState& image) {
  const int ranks = connections_.machine.ranks;
  if (!isLarge()) {
    HostPage& page = *state().status;
    peerStatus_ = {page.departedGpus, std::span(page.waits).first(ranks)};
    sent_ = state().device->sent.data();
    traffic_.attach(sent_, std::span(page.sent).first(ranks));
    return;
  }
  peerStatus_ = {allocateTable<uint32_t>(ceilDiv(ranks, 32), true), allocateTable<PeerStatus::Waits>(ranks, true)};
  sent_ = allocateTable<SentToPeer>(ranks, false).data();
  image.large = {.sent = sent_, .peers = peerStatus_};
  traffic_.attach(sent_, allocateTable<SentToPeer>(ranks, true));
}

void Resources::placePools(DeviceState& image) {
  const Machine& machine = connections_.machine;
  PoolState& local = image.pools[PoolState::indexFor(false, false)];
  local.size = machine.localPool;
  const size_t start = ArenaLayout(machine).poolStart();
  pooledSlotBytes_.resize(machine.ranks);
  for (int peer = 0; peer < machine.ranks; ++peer) {
    const Distance distance = machine.distanceBetween(connections_.rank, peer);
    if (std::byte* arena = connections_.arenas[peer].own) {
      // A rank that reaches its neighbours by several transports has an arena for each, and lends from the first's.
      if (local.memory == nullptr) local.memory = arena + start;
      if (local.memory == arena + start) pooledSlotBytes_[peer] = machine.pooledSlotBytes(distance, false);
    } else if (connections_.proxy && !connections_.proxy->pool(peer, Direction::in).empty()) {
      pooledSlotBytes_[peer] = machine.pooledSlotBytes(distance, true);
      for (const Direction direction : {Direction::out, Direction::in}) {
        image.pools[PoolState::indexFor(true, direction == Direction::out)] = {
            machine.networkPool, connections_.proxy->pool(peer, direction).data()};
      }
    }
  }
}

Resources::TransferTable Resources::uploadTransferTable(Route route, const LinkMaker& links,
                                                        std::array<Link, 2 * kFixedTableRanks>& fixed) {
  const Machine& machine = connections_.machine;
  TransferTable table;
  std::vector<Link> listed;
  for (int peer = 0; peer < machine.ranks; ++peer) {
    for (const Direction direction : {Direction::out, Direction::in}) {
      table.starts.push_back(listed.size());
      for (int channel = 0; channel < machine.capacityAt(connections_.rank, route, peer).channels; ++channel)
        listed.push_back(links.link(route, channel, peer, direction));
    }
  }
  table.links = roomFor(listed.size(), fixed);
  uploadNow(table.links, std::as_bytes(std::span(listed)));
  return table;
}

void Resources::copyLinks(int channel, const LinkMaker& links, DeviceState& image) {
  for (size_t index = 0; index < kRouteCount; ++index) {
    const auto route = static_cast<Route>(index);
    if (channel >= connections_.machine.routes[index].channels || connections_.machine.carriesTransfers(route))
      continue;
    for (const Direction direction : {Direction::out, Direction::in}) {
      int port = 0;
      for (const Link& link : links.ports(route, channel, direction))
        image.channels[channel].links.at(portIndex(route, port++))[indexOf(direction)] = link;
      ports_ = std::clamp(firstPortOf(route) + port, ports_, kChannelPorts);
    }
  }
}

void Resources::freeInBackground(Resources* resources) {
  // A static destructor's call is awaited by release(), and so overlaps no exit handler.
  const bool isPartOfExit = processLocal<ExitGate>().isClosedBy(std::this_thread::get_id());
  const auto free = [resources, isPartOfExit] {
    std::promise<void> freed = std::move(resources->freed_);
    try {
      const std::shared_lock lock(processLocal<ExitGate>().freeing);
      if (!processLocal<ExitGate>().isOpen() && !isPartOfExit) return freed.set_value();
      // A context that has ended runs no kernels, but the threads, descriptors and shareable memory have outlived it.
      std::optional<SetupScope> scope;
      if (resources->context_.isAlive()) {
        scope.emplace(resources->context_);
        resources->order_.awaitIdle();
      }
      delete resources;
    } catch (const std::exception& error) {
      log::info(log::kAlloc, "leaving a communicator's GPU memory to the end of the process: {}", error.what());
    }
    freed.set_value();
  };
  try {
    startThread("braid-free", free).detach();
  } catch (const std::exception& error) {
    log::warn("cannot free a communicator's GPU memory: {}", error.what());
  }
}

void Resources::release(std::shared_ptr<Resources> resources) {
  const std::future<void> freed = resources->freed_.get_future();
  const bool isLast = resources.use_count() == 1;
  resources.reset();
  if (isLast) freed.wait_for(kTimeToFree);
}

}  // namespace braid::gpu
