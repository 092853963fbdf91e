// Launches the kernels of one-sided calls. A launch takes as many of a run's calls as may go side by side.
#include "executor/cuda/host/launches.hpp"
#include "transport/arena_layout.hpp"

namespace braid::gpu {
namespace {

/// A warp of the Put kernel moves this much at a time; see copyLocally().
constexpr uint64_t kPutBytesPerWarp = 4 * kKiB;
/// The most blocks in a launch of the Put kernel, which is as many as a large collective takes.
constexpr uint64_t kMostPutBlocks = 32;

/// The word in which `receiver` finds a signal from `sender`. One is this rank, and the other is of its team.
uint32_t* signalWord(const Resources& rank, int sender, int receiver, uint32_t signal) {
  static_assert(kSignals <= kMaxChannels, "each signal lies in the ExchangeSlot of one channel");
  const Connections& connections = rank.connections();
  if (sender == receiver) return &rank.state().device->signalsToSelf[signal];
  std::byte* arena = receiver == connections.rank ? connections.arenas[sender].own : connections.arenas[receiver].peer;
  const int place = rank.team().placeOf(sender);
  // A larger communicator has no ExchangeSlots, and their room takes the signals of a larger team.
  static_assert(sizeof(uint32_t) * kMaxTeamRanks * kSignals <= ArenaLayout::kReservedGpuBytes);
  if (connections.machine.ranks > kMaxDirectGpuRanks)
    return reinterpret_cast<uint32_t*>(arena) + ptrdiff_t{place} * kSignals + signal;
  return &reinterpret_cast<ExchangeSlot*>(arena)[signal * kMaxDirectGpuRanks + place].signal;
}

/// How many calls at the front, up to `most`, have no conflict among them.
template <class Conflicts>
size_t countIndependent(std::span<const OneSidedCall> calls, size_t most, Conflicts conflicts) {
  size_t count = 1;
  const auto conflictsWithNext = [&](const OneSidedCall& earlier) { return conflicts(earlier, calls[count]); };
  while (count < std::min(most, calls.size()) && std::ranges::none_of(calls.first(count), conflictsWithNext)) ++count;
  return count;
}

void launchWaits(const Participant& rank, std::span<const OneSidedCall> waits, cudaStream_t stream) {
  const Resources& resources = *rank.resources;
  RemoteWindows* remote = resources.remoteWindows().get();
  WaitRemoteArguments arguments{
      {.rank = resources.state(), .completion = rank.completion, .peers = resources.peerStatus()}};
  for (const OneSidedCall& call : waits) {
    auto& wait = arguments.waits[arguments.count++];
    wait = {.count = static_cast<uint32_t>(call.signature.count), .peer = call.peer()};
    if (resources.team().contains(wait.peer)) {
      wait.signal = signalWord(resources, wait.peer, resources.connections().rank, call.signal());
      wait.consumedCount =
          &resources.state().device->signalsConsumed[resources.team().placeOf(wait.peer)][call.signal()];
    } else {
      wait.signal = remote->raisedCount(wait.peer, call.signal());
      wait.consumedCount = remote->consumedCount(wait.peer, call.signal());
      arguments.ring = remote->ring();
    }
  }
  if (arguments.ring == nullptr) {
    const WaitSignalArguments& local = arguments;
    return launchFor({&rank, 1}, KernelId::WaitSignal, {.threads = kWarp}, &local, stream);
  }
  arguments.launchNumber = rank.graph == nullptr ? remote->numberWait() : UINT64_MAX;
  launchFor({&rank, 1}, KernelId::WaitRemote, {.threads = kPutThreads}, &arguments, stream);
}

/// `windows` has an entry for each put, which is null for a bare signal.
void launchPuts(const Participant& rank, std::span<const OneSidedCall> puts,
                std::span<const std::shared_ptr<Registration>> windows, cudaStream_t stream) {
  Resources& resources = *rank.resources;
  DeviceState* device = resources.state().device;
  PutArguments arguments{resources.state(), rank.completion};
  uint64_t largest = 1;
  for (const OneSidedCall& put : puts) {
    arguments.puts[arguments.count++] = {
        .copy = {put.source, put.target, put.signature.bytes()},
        .signal = signalWord(resources, resources.connections().rank, put.peer(), put.signal()),
        .raisedCount = &device->signalsRaised[resources.team().placeOf(put.peer())][put.signal()],
        .sentBytes = &resources.sentTo(put.peer())->bytes};
    largest = std::max(largest, put.signature.bytes());
  }
  const uint64_t warps = ceilDiv(largest, kPutBytesPerWarp);
  arguments.blocksEach = std::min(ceilDiv<uint64_t>(warps, kWorkerWarps), kMostPutBlocks / puts.size());
  arguments.launchNumber = rank.graph == nullptr ? resources.numberPuts() : 0;
  launchFor({&rank, 1}, KernelId::Put,
            {.blocks = static_cast<int>(arguments.blocksEach * puts.size()),
             .threads = static_cast<unsigned>(std::min<uint64_t>(warps, kWorkerWarps) * kWarp)},
            &arguments, stream);
  for (const auto& window : windows) {
    if (window && rank.graph != nullptr) rank.graph->keep(window);
    if (window && rank.graph == nullptr) window->lastPuts = arguments.launchNumber;
  }
}

void launchRemotePut(const Participant& rank, const OneSidedCall& put, cudaStream_t stream) {
  rank.resources->remoteWindows()->enqueuePut(put, rank.graph, stream);
  // A launch with no puts counts as completed, which is what calls on other streams wait for.
  const PutArguments none{rank.resources->state(), rank.completion};
  launchFor({&rank, 1}, KernelId::Put, {.threads = kWarp, .usesPdl = false}, &none, stream);
}

}  // namespace

void checkOneSided(const Resources& rank, std::span<const OneSidedCall> calls, const GraphShare* graph) {
  for (const OneSidedCall& call : calls) {
    if (rank.team().contains(call.peer())) continue;
    rank.remoteWindows()->requireReady();
    if (!call.waits() && graph != nullptr && graph->holdsOnlyKernels()) {
      fail(ncclInvalidUsage, "a put or a signal to rank {} goes over TCP, which a conditional node's body cannot hold",
           call.peer());
    }
  }
}

void launchOneSided(const Participant& rank, std::span<const OneSidedCall> calls, cudaStream_t stream) {
  if (calls.front().waits()) {
    requireQueues({&rank, 1}, "put fewer ranks on the GPU");  // The ranks' waits never share a launch.
    const auto shareSignal = [](const OneSidedCall& a, const OneSidedCall& b) {
      return a.peer() == b.peer() && a.signal() == b.signal();
    };
    for (size_t count = 0; !calls.empty(); calls = calls.subspan(count)) {
      count = countIndependent(calls, WaitSignalArguments::kMostWaits, shareSignal);
      launchWaits(rank, calls.first(count), stream);
    }
    return;
  }
  // Holding this rank's part of a window keeps all its parts mapped.
  std::vector<std::shared_ptr<Registration>> windows(calls.size());
  for (size_t i = 0; i < calls.size(); ++i) {
    if (calls[i].window == nullptr) continue;
    windows[i] = rank.resources->registry()->findWindow(calls[i].window, calls[i].ownSerial);
    if (!windows[i]) fail(ncclInvalidUsage, "the window of a put was deregistered before its group's end");
  }
  // Puts to one peer keep their order. A put to this rank itself may also write what another put reads.
  const auto isRemote = [&](const OneSidedCall& put) { return !rank.resources->team().contains(put.peer()); };
  const auto mustFollow = [&, own = rank.resources->connections().rank](const OneSidedCall& a, const OneSidedCall& b) {
    const auto overwritesSource = [own](const OneSidedCall& put, const OneSidedCall& other) {
      return put.peer() == own && put.target < other.source + other.signature.bytes() &&
             other.source < put.target + put.signature.bytes();
    };
    return a.peer() == b.peer() || isRemote(a) || isRemote(b) || overwritesSource(a, b) || overwritesSource(b, a);
  };
  for (size_t first = 0, count = 0; first < calls.size(); first += count) {
    count = countIndependent(calls.subspan(first), PutArguments::kMostPuts, mustFollow);
    isRemote(calls[first])
        ? launchRemotePut(rank, calls[first], stream)
        : launchPuts(rank, calls.subspan(first, count), std::span(windows).subspan(first, count), stream);
  }
}

}  // namespace braid::gpu
