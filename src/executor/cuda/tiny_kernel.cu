// Runs the smallest one-shot calls under LL, where the time goes to instructions that follow each other and not to
// bytes. The host has computed the step; a thread has one pack for each peer; and every warp reads the links for
// itself, together with the input, so that nothing but that one read precedes the first store to a peer.
#include "executor/cuda/tiny_tile.cuh"

namespace braid::gpu {
namespace {

using Format = Wire<Protocol::ll>;
using Piece = UserPiece<Protocol::ll, true>;
constexpr int kPorts = TinyArguments::kMaxRanks;

/// The ends of the ports that half a warp holds, in every thread. A port with no link has no slot.
BRAID_DEVICE std::array<End, kPorts> shareEnds(const Port& port, int firstLane, int count) {
  const uintptr_t slot = port.exists() ? reinterpret_cast<uintptr_t>(port.link.area(Protocol::ll)) : 0;
  std::array<End, kPorts> ends{};
#pragma unroll
  for (int i = 0; i < kPorts; ++i) {
    if (i >= count) break;
    ends[i].slot = reinterpret_cast<std::byte*>(__shfl_sync(kAllLanes, slot, firstLane + i));  // NOLINT(*-int-to-ptr)
    ends[i].sequence = __shfl_sync(kAllLanes, static_cast<uint32_t>(port.link.sequence), firstLane + i);
  }
  return ends;
}

/// One data warp's share of the call.
class Tile {
 public:
  BRAID_DEVICE Tile(const TinyArguments& arguments, int tile)
      : call_(arguments),
        tile_(tile),
        start_(blockIdx.x * arguments.chunk),
        bytes_(tile < 0 ? 0 : static_cast<int>(bytesBefore(arguments.bytes, start_, arguments.chunk))) {}

  BRAID_DEVICE void readInput() {
    if (bytes_ == 0) return;
    if (call_.own != nullptr) own_ = Piece{call_.own + start_, bytes_}.load(tile_);
    if (call_.sent.start == call_.own && call_.sent.stride == 0) {
#pragma unroll
      for (Pack& pack : packs_) pack = own_;
      return;
    }
#pragma unroll
    for (int i = 0; i < kPorts; ++i) {
      if (i >= call_.sent.ports) break;
      packs_[i] = pieceOf(call_.sent, i).load(tile_);
    }
  }

  BRAID_DEVICE void send(const Port& port) const {
    const auto ends = shareEnds(port, 0, call_.sent.ports);
#pragma unroll
    for (int i = 0; i < kPorts; ++i) {
      if (i >= call_.sent.ports) break;
      if (ends[i].slot != nullptr && Format::hasLine(tile_, bytes_)) Format::store(ends[i], tile_, packs_[i]);
    }
  }

  BRAID_DEVICE void receive(const Port& port, Sentinel& sentinel) {
    auto ends = shareEnds(port, kMaxDirectGpuRanks, call_.received.ports);
    if (!receivePacks(ends, tile_, Format::hasLine(tile_, bytes_), own_, sentinel, packs_)) return;
    if (call_.reduces) {
      own_ = reducePacks(packs_, call_.received.ports, call_.reduction);
    } else {
#pragma unroll
      for (int i = 0; i < kPorts; ++i) {
        if (i >= call_.received.ports) break;
        if (ends[i].slot != nullptr) pieceOf(call_.received, i).store(tile_, packs_[i]);
      }
    }
    if (call_.result != nullptr) Piece{call_.result + start_, bytes_}.store(tile_, own_);
  }

 private:
  [[nodiscard]] BRAID_DEVICE Piece pieceOf(const TinyArguments::Side& side, int port) const {
    return {side.start + port * side.stride + start_, bytes_};
  }

  const TinyArguments& call_;
  int tile_;
  uint32_t start_;
  int bytes_;
  Pack own_{};
  std::array<Pack, kPorts> packs_{};
};

__global__ void __launch_bounds__(kShortBlockThreads, 1) runTinyCall(const __grid_constant__ TinyArguments arguments) {
  __shared__ alignas(Sentinel) std::byte raw[sizeof(Sentinel)];  // Shared memory can have no constructor.
  auto& sentinel = *reinterpret_cast<Sentinel*>(raw);
  DeviceState& device = *arguments.rank.device;
  const bool controls = threadIdx.x < kWarp;
  const bool sends = Duties::sends();
  const TinyArguments::Side& side = sends ? arguments.sent : arguments.received;
  const int index = laneIndex() % kMaxDirectGpuRanks;
  Link& home = device.channels[blockIdx.x].links[side.firstPort + min(index, max(side.ports - 1, 0))][sends ? 0 : 1];
  Tile tile(arguments, static_cast<int>(threadIdx.x / kWarp) - 1);

  awaitPreviousKernel();
  Port port{home, sends, bytesBefore(arguments.bytes, blockIdx.x * arguments.chunk, arguments.chunk)};
  const History before = device.histories[blockIdx.x];
  const uint32_t failedSeen = device.failed;
  tile.readInput();
  const bool failed = __any_sync(kAllLanes, failedSeen != 0);  // Another block may be setting it.
  if (index >= side.ports) port.link.peer = -1;
  const Caller caller = before.then(arguments.hash);
  const auto log = [&] {
    if (threadIdx.x == 0 && blockIdx.x == 0) logCall(arguments.rank, caller.calls, arguments.signature, failed);
  };
  if (threadIdx.x == 0) sentinel = {arguments.rank, 0};

  // Every warp has read the same links, so all take this turn or none does.
  bool stopped = false;
  if (__any_sync(kAllLanes, sends && port.exists() && (!port.link.hasRoom() || port.link.isDueForCleaning()))) {
    log();
    __syncwarp();
    if (controls && sends && !failed) port.await<Protocol::ll>(sentinel, caller);
    __syncwarp();
    stopped = __syncthreads_or(controls && sentinel.hasStopped()) != 0;
  }
  if (!controls && !stopped && !failed) tile.send(port);
  stopped = __syncthreads_or(stopped || failed) != 0;

  if (!stopped && !controls) tile.receive(port, sentinel);
  if (!stopped && controls) {
    if (sends) port.signal(caller, Protocol::ll).postHeader(Protocol::ll);
    const uint64_t credit = port.peekCredit();
    log();
    storeHistory(device, caller);
    port.countBytes(device);
    if (!sends) port.await<Protocol::ll>(sentinel, caller);
    port.link.noteCredit(credit);
    port.advance(&home);
  }
  __syncthreads();
  if (!controls) return;
  if (stopped) log();
  if (!sends && !stopped && !sentinel.hasStopped()) port.signal(caller, Protocol::ll).post();
  if (threadIdx.x == 0) retire(arguments.rank, arguments.retirement);
}

}  // namespace

const void* tinyKernel() { return reinterpret_cast<const void*>(runTinyCall); }

}  // namespace braid::gpu
