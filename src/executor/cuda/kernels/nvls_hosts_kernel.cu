// The NvlsHosts kernel runs Hierarchical's steps with multicast operands inside each host
// (algorithm/multicast_hosts.hpp). Its warps have the roles of the Collective kernel's (lane_warps.cuh).
//
// A payload is written through one alias and read through another, so the control warps have an alias fence between the
// workers' barriers and each header or credit, at both ends of a link.
#include "executor/cuda/device/lane_warps.cuh"
#include "executor/cuda/device/multimem.cuh"

namespace braid::gpu {
namespace nvlshosts {

/// What LaneWarps does differently through the switch. Each warp has an object of its own.
class MulticastOperands {
 public:
  BRAID_DEVICE MulticastOperands(const NvlsHostsArguments& call, int channel) : call_(call), channel_(channel) {}

  static BRAID_DEVICE uint64_t steps(const Shape& shape) { return Hierarchical::steps(shape); }
  static BRAID_DEVICE Step step(const Shape& shape, const ChannelTopology& topo, const Position& at) {
    return Hierarchical::step(shape, topo, at);
  }
  static BRAID_DEVICE bool hasScratch(const Shape& /*shape*/) { return false; }
  static BRAID_DEVICE void fence() { fenceAliases(); }

  /// The whole wait warp calls it, once `addresses` has the links' own slots.
  BRAID_DEVICE void redirect(const Step& step, const ChannelTopology& topo, StepAddresses& addresses) {
    const MulticastTurns turns = cursor_.next(step);
    const int own = topo.place;
    const int owner = ControlThread::port();
    __syncwarp();
    if (owner < call_.task.shape.rails && owner != own) {
      // The lists have no entry for the rank itself.
      const int entry = owner < own ? owner : owner - 1;
      if (ControlThread::sends() && turns.spread >= 0)
        addresses.spread.pieces[entry].slot.area = call_.own + call_.inward.offsetOf(channel_, owner, turns.spread);
      if (!ControlThread::sends() && turns.collect >= 0)
        addresses.collect.pieces[entry].slot.area = call_.own + call_.outward.offsetOf(channel_, owner, turns.collect);
    }
    if (threadInWarp() != 0) return;
    const Combine& move = step.combine;
    const CombineAddresses& slots = addresses.combine;
    const int places = call_.task.shape.rails;
    addresses.multicast = {
        .sum = turns.sum >= 0 ? call_.all + call_.inward.offsetOf(channel_, own, turns.sum) : nullptr,
        .copies = turns.broadcast >= 0 ? call_.all + call_.outward.offsetOf(channel_, own, turns.broadcast) : nullptr,
        .fromRail = reachesRail(move.from, places) ? slots.from.pieces[move.from.count - 1].slot.area : nullptr,
        .toRail = reachesRail(move.to, places) ? slots.to.pieces[slots.to.count - 1].slot.area : nullptr};
  }

  /// A last pack that the piece fills only in part is moved whole, since an area has room for it.
  BRAID_DEVICE void combine(const Mover<Protocol::simple>& /*mover*/, const StepAddresses& addresses,
                            WorkerWarps workers) const {
    const CombineAddresses& move = addresses.combine;
    const auto& [sum, copies, fromRail, toRail] = addresses.multicast;
    const int bytes = move.bytes;
#pragma unroll 1
    for (int tile = workers.warp * kTiles; tile * Format::kTilePayload < bytes; tile += workers.warps * kTiles) {
      const auto forEachPack = [&](std::byte* area, auto visit) {
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
          if (area != nullptr && Format::hasPack(tile + i, bytes))
            visit(i, reinterpret_cast<Pack*>(Format::packAt(area, tile + i)));
        }
      };
      Operands<3, kTiles> terms{};
      forEachPack(sum, [&](int i, Pack* from) { terms[i][0] = loadSumOfAll(from, call_.task.signature.type); });
      forEachPack(fromRail, [&](int i, Pack* from) { terms[i][2] = __ldcg(from); });
      Run<kTiles> packs = readRun<Protocol::simple, kTiles>(move.input, move.input != nullptr ? bytes : 0, tile);
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        terms[i][1] = packs[i];
        if (move.input == nullptr) packs[i] = terms[i][2];
      }
      if (sum != nullptr) packs = sumFloats<Protocol::simple>(terms, 3, call_.task.reduction);
      forEachPack(toRail, [&](int i, Pack* to) { __stcg(to, packs[i]); });
      forEachPack(copies, [&](int i, Pack* to) { storeToAll(to, packs[i]); });
      if (move.output != nullptr) writeRun<Protocol::simple>(move.output, bytes, tile, packs);
    }
  }

 private:
  using Format = SlotFormat<Protocol::simple>;
  static constexpr int kTiles = 2;

  const NvlsHostsArguments& call_;
  int channel_;
  MulticastCursor cursor_;
};

/// A whole warp calls it, and waits until the neighbours have freed all that this rank has sent them.
BRAID_DEVICE void awaitEmptyLinks(collective::BlockMemory& memory, const Shape& shape, const CallDigest& call) {
  const int place = ControlThread::port();
  if (place < shape.rails) {
    Link& link =
        memory.channel
            .links[portIndex(ControlThread::sends() ? Route::inward : Route::outward, place)][indexOf(Direction::out)];
    // Waiting for room `slots - 1` ahead means waiting until the link is empty.
    LinkEnd last = LinkEnd::of(&link, true);
    last.link.sequence += last.link.slots - 1;
    last.await<Protocol::simple>(memory.abortCheck, call, AnyTables{shape.ranks > kFixedTableRanks});
    link.creditSeen = last.link.creditSeen;
  }
  __syncwarp();
  fenceAliases();
}

BRAID_DEVICE void runChannel(const NvlsHostsArguments& call, uint32_t channel) {
  auto& memory = sharedMemory<collective::BlockMemory>();
  const RankState& rank = call.rank;
  const Task& task = call.task;
  const CallStart start = beginCall(rank, channel, memory.abortCheck, [&] {
    collective::copyChannel(memory.channel, rank.device->channels[channel], call.ports);
  });
  const bool hasFailed = __syncthreads_or(start.hasFailed) != 0;
  const CallDigest digest = start.before.then(task.hash);
  const int warp = warpIndex();
  collective::LaneWarps<Protocol::simple, MulticastOperands> lane(memory, task, 0, kBlockThreads / kWarp,
                                                                  {call, static_cast<int>(channel)});
  if (warp < kWorkerWarps) {
    logCall(rank, channel, digest, task.signature, hasFailed, warp == 0 && channel == 0);
    lane.work({warp, kWorkerWarps}, task.reduction);
  } else if (warp == kWorkerWarps) {
    awaitEmptyLinks(memory, task.shape, digest);
    lane.wait(static_cast<int>(channel), digest, {});
    awaitEmptyLinks(memory, task.shape, digest);
    storeDigest(*rank.device, channel, digest);
  } else {
    lane.post();
  }
  __syncthreads();
  collective::copyChannel(rank.device->channels[channel], memory.channel, call.ports);
}

}  // namespace nvlshosts

BRAID_KERNEL(NvlsHosts, kBlockThreads) {
  runChannels<true>(arguments.admission, arguments.rank, {arguments.task.shape.rank},
                    [&](Turn turn) { nvlshosts::runChannel(arguments, turn.channel); });
  countCompletionAfter(blockBarrier(), arguments.rank, arguments.completion);
}

}  // namespace braid::gpu
