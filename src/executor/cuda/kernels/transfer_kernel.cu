// Runs a group's sends and receives. Each thread of a control warp follows one strand and only ever looks at its link,
// never waits for it; whichever strands are ready then move together. So no order of calls can block another.
#include "algorithm/pair.hpp"
#include "executor/cuda/device/control.cuh"

namespace braid::gpu {
namespace {

constexpr int kTeams = TransferArguments::kTeams;
constexpr int kTeamWarps = kBlockThreads / kWarp / kTeams;

struct List {
  const TransferQueue* queues;
  const LocalCopy* copies;
  const Transfer* transfers;
  const Completion* completions;

  BRAID_DEVICE explicit List(const TransferArguments& arguments)
      : queues(reinterpret_cast<const TransferQueue*>(arguments.stashedList != nullptr ? arguments.stashedList
                                                                                       : arguments.list.data())),
        copies(reinterpret_cast<const LocalCopy*>(queues + arguments.queues)),
        transfers(reinterpret_cast<const Transfer*>(copies + arguments.copies)),
        completions(reinterpret_cast<const Completion*>(transfers + arguments.transfers)) {}
};

struct Handover {
  EndList<kWarp> spread;
  EndList<kWarp> collect;
  AbortCheck abortCheck;
  Protocol protocol;
};

/// One channel of one queue.
class Strand {
 public:
  BRAID_DEVICE Strand(const TransferArguments& arguments, uint32_t index) {
    if (index >= arguments.strands) return;
    const List list(arguments);
    uint32_t found = 0;
    for (uint32_t beyond = arguments.queues; beyond - found > 1;) {
      const uint32_t middle = (found + beyond) / 2;
      (list.queues[middle].firstStrand <= index ? found : beyond) = middle;
    }
    const TransferQueue& queue = list.queues[found];
    rank_ = queue.rank;
    channel_ = static_cast<int>(index - queue.firstStrand);
    home_ = queue.links + channel_;
    port_ = {*home_, queue.sends};
    doorbell_ = channel_ == 0 ? queue.doorbell : nullptr;
    current_ = list.transfers + queue.firstTransfer;
    const bool goesInOtherLaunch = queue.sends && arguments.sending != Sending::always &&
                                   rank_.device->sendsAhead != (arguments.sending == Sending::ifAhead);
    end_ = rank_.device->failed != 0 || goesInOtherLaunch ? current_ : current_ + queue.transfers;
    skipUnused();
  }

  [[nodiscard]] BRAID_DEVICE bool isDone() const { return current_ == end_; }
  [[nodiscard]] BRAID_DEVICE bool sends() const { return port_.sends; }
  [[nodiscard]] BRAID_DEVICE Protocol protocol() const { return transfer_.protocol; }
  [[nodiscard]] BRAID_DEVICE const RankState& rank() const { return rank_; }

  BRAID_DEVICE bool isReady(bool thorough) {
    if (isDone()) return false;
    const Look state = port_.look<true>(rank_, caller(), thorough);
    if (state == Look::faulted || (thorough && mustStop(rank_))) abandon();
    return state == Look::ready && !isDone();
  }

  BRAID_DEVICE End open() {
    if (sends()) port_.link.cleanIfDue();
    const Shape shape{.bytes = transfer_.bytes,
                      .chunk = transfer_.chunk,
                      .channels = transfer_.channels,
                      .collective = Collective::send};
    // A receive has the same pieces as its send.
    const Pieces piece = Pair::step(shape, {}, {channel_, 0, round_}).spread;
    port_.bytes = piece.bytes;
    return {port_.link.area(protocol()), port_.link.sequence, transfer_.buffer + piece.offset, piece.bytes};
  }

  BRAID_DEVICE void finishStep() {
    const Signal signal = port_.signal(caller(), protocol());
    sends() ? signal.postHeader(protocol()) : signal.post();
    if (doorbell_ != nullptr && round_ == 0) {
      cuda::atomic_thread_fence(cuda::memory_order_seq_cst, cuda::thread_scope_system);
      storeByte(*doorbell_, 1);
    }
    port_.advance(home_);
    port_.countBytes(*rank_.device);
    ++port_.link.sequence;
    if (++round_ < transfer_.rounds) return;
    round_ = 0;
    ++current_;
    skipUnused();
  }

  BRAID_DEVICE void abandon() { current_ = end_; }

 private:
  [[nodiscard]] BRAID_DEVICE Caller caller() const { return {0, transfer_.bytes}; }

  BRAID_DEVICE void skipUnused() {
    while (!isDone() && current_->channels <= channel_) ++current_;
    if (!isDone()) transfer_ = *current_;
  }

  RankState rank_;
  LinkEnd port_{};
  Link* home_ = nullptr;
  uint8_t* doorbell_ = nullptr;
  const Transfer* current_ = nullptr;
  const Transfer* end_ = nullptr;
  Transfer transfer_{};
  uint64_t round_ = 0;
  int channel_ = 0;
};

BRAID_DEVICE void stageList(EndList<kWarp>& list, bool included, const End& end) {
  const unsigned mask = __ballot_sync(kFullMask, included);
  uint32_t longest = included ? end.bytes : 0;
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    longest = max(longest, __shfl_xor_sync(kFullMask, longest, distance));
  if (included) list.ends[__popc(mask & ((1U << threadInWarp()) - 1))] = end;
  if (threadInWarp() != 0) return;
  list.count = __popc(mask);
  list.longest = longest;
}

BRAID_DEVICE void control(Strand strand, Handover& handover, Barrier barrier) {
  for (ControlPollInterval interval; __any_sync(kFullMask, !strand.isDone());) {
    const bool ready = strand.isReady(interval.isDue());
    const unsigned readyMask = __ballot_sync(kFullMask, ready);
    if (readyMask == 0) continue;
    // One step has one protocol and one rank, whose abort can end it.
    const int first = __ffs(static_cast<int>(readyMask)) - 1;
    const uint64_t kind = reinterpret_cast<uintptr_t>(strand.rank().device) | indexOf(strand.protocol());
    const bool moves = __shfl_sync(kFullMask, kind, first) == kind && ready;
    const End end = moves ? strand.open() : End{};
    stageList(handover.spread, moves && strand.sends(), end);
    stageList(handover.collect, moves && !strand.sends(), end);
    if (threadInWarp() == first) {
      handover.abortCheck = {strand.rank(), 0};
      handover.protocol = strand.protocol();
    }
    __syncwarp();
    (void)barrier.waitForAny(true);
    barrier.wait();
    if (moves) handover.abortCheck.hasStopped() ? strand.abandon() : strand.finishStep();
    __syncwarp();
  }
  (void)barrier.waitForAny(false);
}

template <Protocol kProtocol>
BRAID_DEVICE void moveAs(Handover& handover, WorkerWarps workers) {
  const Reduction none;
  const Mover<kProtocol, kProtocol == Protocol::ll ? 2 : 8> mover(workers, none, handover.abortCheck);
  mover.spread(handover.spread);
  mover.collect(handover.collect);
}

BRAID_DEVICE void move(Handover& handover, WorkerWarps workers, Barrier barrier) {
  while (barrier.waitForAny(false)) {
    if (handover.protocol == Protocol::ll) {
      moveAs<Protocol::ll>(handover, workers);
    } else if (handover.protocol == Protocol::ll128) {
      moveAs<Protocol::ll128>(handover, workers);
    } else {
      moveAs<Protocol::simple>(handover, workers);
    }
    barrier.wait();
  }
}

BRAID_DEVICE void copyLocally(const LocalCopy copy, WorkerWarps workers) {
  constexpr int kTiles = 8;
  constexpr uint32_t kRun = kTiles * SlotFormat<Protocol::simple>::kTilePayload;
  for (uint64_t offset = uint64_t{kRun} * workers.warp; offset < copy.bytes; offset += uint64_t{kRun} * workers.warps) {
    const auto bytes = static_cast<int>(bytesBefore(copy.bytes, offset, kRun));
    const auto packs = readRun<Protocol::simple, kTiles>(copy.from + offset, bytes, 0);
    writeRun<Protocol::simple>(copy.to + offset, bytes, 0, packs);
  }
}

/// `grid` spans the data warps of all blocks. They share out the small copies, and take each large one together.
BRAID_DEVICE void copyAll(const TransferArguments& arguments, const LocalCopy* copies, WorkerWarps grid) {
  const auto small = static_cast<int>(arguments.smallCopies);
  const int each = max(grid.warps / max(small, 1), 1);
  const int crews = grid.warps / each;
  const int own = grid.warp / each;
  const auto next = [&](int i) { return i >= small ? i + 1 : min(i + crews, small); };
  for (int i = own < crews ? min(own, small) : small; i < static_cast<int>(arguments.copies); i = next(i)) {
    copyLocally(copies[i], i < small ? WorkerWarps{grid.warp % each, each} : grid);
  }
}

__global__ void __launch_bounds__(kBlockThreads, 1) runTransfers(const __grid_constant__ TransferArguments arguments) {
  __shared__ alignas(16) std::byte raw[kTeams][sizeof(Handover)];  // Shared memory can have no constructor.
  const int half = warpIndex() / kTeamWarps;
  const int role = warpIndex() % kTeamWarps;
  auto& handover = *reinterpret_cast<Handover*>(raw[half]);
  const Barrier barrier{1 + half, kTeamWarps * kWarp};
  const auto teams = static_cast<int>(kTeams * gridDim.x);
  const auto team = static_cast<int>(half * gridDim.x + blockIdx.x);
  const List list(arguments);

  pdlWaitForPrevious();
  constexpr int kMovers = kTeamWarps - 1;
  if (role == kMovers) {
    control(Strand(arguments, team + threadInWarp() * teams), handover, barrier);
  } else {
    // Counted from the last team, which is the least likely to have a strand waiting.
    const WorkerWarps grid{(teams - 1 - team) * kMovers + role, teams * kMovers};
    copyAll(arguments, list.copies, grid);
    move(handover, {role, kMovers}, barrier);
  }
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < arguments.completions; i += blockDim.x) {
    countCompletion(list.completions[i].rank, list.completions[i].where);
  }
}

__global__ void stash(const __grid_constant__ StashArguments arguments) {
  const auto* from = reinterpret_cast<const uint4*>(arguments.bytes.data());
  pdlWaitForPrevious();
  for (unsigned i = threadIdx.x; i < sizeof arguments.bytes / sizeof(uint4); i += blockDim.x) {
    reinterpret_cast<uint4*>(arguments.to)[i] = from[i];
  }
}

}  // namespace

const void* transferKernel() { return reinterpret_cast<const void*>(runTransfers); }
const void* stashKernel() { return reinterpret_cast<const void*>(stash); }

}  // namespace braid::gpu
