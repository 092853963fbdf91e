// The SendRecv kernel runs all of a group's sends, receives and local copies on one GPU, whatever their communicators.
//
// The transfers with one peer in one direction form a queue, and each channel of a queue has its own link. A block has
// two halves that work independently, each with a control warp and eight worker warps:
//
//   control warp   thread i follows one channel of one queue, and polls its link
//   worker warps   move one slot for each thread whose link is ready (mover.cuh); before that, the local copies
//
// A control thread never waits for its link, and whichever links are ready move together. So no order of sends and
// receives can block another. A launch of long sends with no more links than blocks joins the halves, under the first
// control warp.
#include "algorithm/pair.hpp"
#include "executor/cuda/device/link_end.cuh"
#include "executor/cuda/device/local_copy.cuh"
#include "executor/cuda/device/pool_loan.cuh"
#include "executor/cuda/device/suspension.cuh"

namespace braid::gpu {
namespace sendrecv {

constexpr int kHalves = TransferArguments::kHalves;
constexpr int kWarpsInHalf = kBlockThreads / kWarp / kHalves;

/// The four arrays of the launch's work list. `arguments` must be the head of a TransferList.
struct WorkList {
  const TransferQueue* queues;
  const LocalCopy* copies;
  const Transfer* transfers;
  const Completion* completions;

  BRAID_DEVICE explicit WorkList(const TransferArguments& arguments)
      : queues(arguments.uploadedList != nullptr ? reinterpret_cast<const TransferQueue*>(arguments.uploadedList)
                                                 : reinterpret_cast<const TransferQueue*>(&arguments + 1)),
        copies(reinterpret_cast<const LocalCopy*>(queues + arguments.queues)),
        transfers(reinterpret_cast<const Transfer*>(copies + arguments.copies)),
        completions(reinterpret_cast<const Completion*>(transfers + arguments.transfers)) {}
};

/// What a control warp gives its workers to move next.
struct PreparedStep {
  PieceList<kWarp> sends;
  PieceList<kWarp> receives;
  AbortCheck abortCheck;
  Protocol protocol;
};

/// A control thread's progress through one queue, on one channel's link. The code for long sends, which `kBorrows`
/// adds, would cost a short one a microsecond even where it is skipped.
template <bool kBorrows>
class QueueCursor {
 public:
  /// `index` counts the links of all queues. A thread whose index lies beyond them is done from the start.
  BRAID_DEVICE QueueCursor(const TransferArguments& arguments, uint32_t index, bool isAdmittedKernel) {
    if (index >= arguments.links) return;
    const WorkList list(arguments);
    const TransferQueue& queue =
        list.queues[lastAtOrBefore(arguments.queues, index, [&](int i) { return list.queues[i].firstLink; })];
    rank_ = queue.rank;
    continuesCall_ = isAdmittedKernel && arguments.continuesCall;
    channel_ = static_cast<int>(index - queue.firstLink);
    progressIndex_ = queue.firstProgress + channel_;
    end_ = LinkEnd::of(queue.links + channel_, queue.sends);
    tables_.isLarge = isAdmittedKernel && queue.isLarge;
    swapsSent_ = &queue.sendLinks[channel_].swappedSlots;
    doorbell_ = channel_ == 0 ? queue.doorbell : nullptr;
    current_ = list.transfers + queue.firstTransfer;
    const bool goesInOtherLaunch = queue.sends && arguments.sending != Sending::always &&
                                   rank_.device->sendsAhead != (arguments.sending == Sending::ifAhead);
    last_ = rank_.device->failed != 0 || goesInOtherLaunch ? current_ : current_ + queue.transfers;
    skipUnused();
  }

  [[nodiscard]] BRAID_DEVICE bool isDone() const { return current_ == last_; }
  [[nodiscard]] BRAID_DEVICE bool sends() const { return end_.sends; }
  [[nodiscard]] BRAID_DEVICE Protocol protocol() const { return transfer_.protocol; }
  [[nodiscard]] BRAID_DEVICE const RankState& rank() const { return rank_; }

  BRAID_DEVICE bool isReady(bool checksHost) {
    if (isDone()) return false;
    const Poll state = end_.template poll<true, kBorrows ? kPooledHeaderBit : 0>(rank_, digest(), checksHost, tables_);

    if (state == Poll::faulted || (checksHost && mustStop(rank_))) abandon();
    if (state != Poll::ready || isDone()) return false;
    return sends() || !transfer_.isSwap || loadRelaxed(*swapsSent_) != end_.link.swappedSlots;
  }

  /// The slot that isReady(), with its piece of the user's buffer.
  BRAID_DEVICE SlotPiece beginStep() {
    if (sends()) end_.link.cleanIfDue();
    const Shape shape{.bytes = transfer_.bytes,
                      .rounds = transfer_.rounds,
                      .chunk = transfer_.chunk,
                      .channels = transfer_.channels,
                      .collective = Collective::send};
    // A receive has the same pieces as its send.
    const Pieces piece = Pair::step(shape, {}, {channel_, 0, round_}).spread;
    SlotPiece moved{end_.slot(protocol()), transfer_.buffer + piece.offset, piece.bytes};
    if (kBorrows && transfer_.usesPool) {
      if (loan_.chunks == 0) borrower().negotiate(round_, transfer_);
      if (loan_.chunks > 0) {
        moved.slot.area = borrower().area();
        moved.bytes = bytesBefore(transfer_.bytes, piece.offset, roundsInStep() * transfer_.chunk);
      }
    }
    end_.bytes = moved.bytes;
    return moved;
  }

  BRAID_DEVICE void finishStep() {
    Signal signal = end_.signal(digest(), protocol());
    if (kBorrows && loan_.chunks > 0 && sends()) {
      signal.value |= kPooledHeaderBit;
      signal.filling |= uint64_t{static_cast<uint8_t>(loan_.buffer)} << kFillingBufferShift;
    }
    const uint32_t rounds = roundsInStep();
    const bool hasRoomForNext = kBorrows && end_.link.sequence + 1 - end_.link.creditSeen < end_.link.slots;
    if (!sends()) {
      signal.post();
    } else if (protocol() == Protocol::simple && doorbell_ == nullptr && round_ + rounds < transfer_.rounds &&
               hasRoomForNext) {
      (void)signal.prepareHeader(Protocol::simple);
      deferred_ = signal.value;
    } else {
      signal.postHeader(protocol());
    }
    if (doorbell_ != nullptr && round_ == 0) {
      // This pairs with the fence in the BarrierCheckSender kernel, which says why.
      cuda::atomic_thread_fence(cuda::memory_order_seq_cst, cuda::thread_scope_system);
      storeByte(*doorbell_, 1);
    }
    // Like a credit, this needs no fence: the workers have stored all that they loaded from the chunk.
    if (transfer_.isSwap) storeRelaxed(end_.home->swappedSlots, ++end_.link.swappedSlots);
    end_.advance();
    end_.countBytes(*rank_.device, tables_);
    ++end_.link.sequence;
    round_ += rounds;
    if (round_ < transfer_.rounds) return;
    if (kBorrows && loan_.memory != nullptr) borrower().giveBack();
    round_ = 0;
    ++current_;
    skipUnused();
  }

  /// A Simple header needs a fence. So if the next slot is known to be free, finishStep() leaves the header until
  /// the workers have been started on that.
  BRAID_DEVICE void postDeferredHeader() {
    if (!kBorrows || deferred_ == 0) return;
    Link before = end_.link;
    --before.sequence;
    fenceData();
    Signal{.word = before.header(), .value = std::exchange(deferred_, 0), .isNetwork = before.isNetwork}.post();
  }

  BRAID_DEVICE void abandon() { current_ = last_; }

  BRAID_DEVICE void suspend() const {
    if (end_.home == nullptr) return;
    progress() = {round_, static_cast<uint32_t>(last_ - current_)};
    rank_.device->loans[progressIndex_] = loan_;
  }

  /// Goes on from where suspend() was called, on a new cursor.
  BRAID_DEVICE void resume() {
    if (isDone()) return;
    round_ = progress().round;
    current_ = last_ - progress().transfersLeft;
    loan_ = rank_.device->loans[progressIndex_];
    skipUnused();
  }

 private:
  /// A lowered collective has been counted by the launch before this one.
  [[nodiscard]] BRAID_DEVICE CallDigest digest() const {
    return continuesCall_ ? rank_.device->digests[0] : CallDigest{0, transfer_.bytes};
  }

  [[nodiscard]] BRAID_DEVICE TransferProgress& progress() const { return rank_.device->progress[progressIndex_]; }

  [[nodiscard]] BRAID_DEVICE Borrower borrower() { return {*rank_.device, end_.link, sends(), loan_}; }
  [[nodiscard]] BRAID_DEVICE uint32_t roundsInStep() const {
    if constexpr (!kBorrows) return 1;
    return static_cast<uint32_t>(std::min<uint64_t>(max(loan_.chunks, 1U), transfer_.rounds - round_));
  }

  /// Passes over the transfers that are too small to use this channel.
  BRAID_DEVICE void skipUnused() {
    while (!isDone() && current_->channels <= channel_) ++current_;
    if (!isDone()) transfer_ = *current_;
  }

  RankState rank_;
  LinkEnd end_;
  const uint32_t* swapsSent_ = nullptr;  ///< Link::swappedSlots of the link to the same peer.
  uint8_t* doorbell_ = nullptr;
  const Transfer* current_ = nullptr;
  const Transfer* last_ = nullptr;  ///< One past the queue's last transfer.
  Transfer transfer_{};
  PoolLoan loan_;
  uint64_t deferred_ = 0;  ///< The header of the slot before this one, if that has yet to be posted.
  uint64_t round_ = 0;
  int channel_ = 0;
  uint32_t progressIndex_ = 0;
  bool continuesCall_ = false;
  AnyTables tables_;
};

/// The whole warp calls it, and lists the pieces of the threads that are `included`.
BRAID_DEVICE void fillList(PieceList<kWarp>& list, bool included, const SlotPiece& piece) {
  const unsigned mask = __ballot_sync(kFullMask, included);
  const uint32_t longest = ~leastInWarp(included ? ~piece.bytes : ~0U);
  if (included) list.pieces[__popc(mask & threadsBefore())] = piece;
  if (threadInWarp() != 0) return;
  list.count = __popc(mask);
  list.longest = longest;
}

/// The barrier is passed twice in a step: to start the workers, with a flag that says whether there is a step, and to
/// wait for them.
template <bool kBorrows, class Watch>
BRAID_DEVICE void control(QueueCursor<kBorrows>& cursor, Watch watch, PreparedStep& step, Barrier barrier) {
  while (__any_sync(kFullMask, !cursor.isDone())) {
    const bool checksHost = watch.checksHost();
    const bool ready = cursor.isReady(checksHost);
    const unsigned readyMask = __ballot_sync(kFullMask, ready);
    if (readyMask == 0) cursor.postDeferredHeader();
    if (readyMask == 0 && watch.suspends(checksHost)) break;
    if (readyMask == 0) continue;
    watch.noteProgress();
    // A step has one protocol, and one rank whose abort can end it. So it takes the ready links that are like the
    // first.
    const int first = __ffs(static_cast<int>(readyMask)) - 1;
    const uint64_t kind = reinterpret_cast<uintptr_t>(cursor.rank().device) | indexOf(cursor.protocol());
    const bool moves = __shfl_sync(kFullMask, kind, first) == kind && ready;
    const SlotPiece piece = moves ? cursor.beginStep() : SlotPiece{};
    fillList(step.sends, moves && cursor.sends(), piece);
    fillList(step.receives, moves && !cursor.sends(), piece);
    if (threadInWarp() == first) {
      step.abortCheck = {cursor.rank(), 0};
      step.protocol = cursor.protocol();
    }
    __syncwarp();
    (void)barrier.waitForAny(true);
    cursor.postDeferredHeader();
    if constexpr (kBorrows) __syncwarp();
    barrier.wait();
    if (moves) step.abortCheck.hasStopped() ? cursor.abandon() : cursor.finishStep();
    __syncwarp();
  }
  (void)barrier.waitForAny(false);
}

template <Protocol kProtocol>
BRAID_DEVICE void moveAs(PreparedStep& step, WorkerWarps workers) {
  const Reduction none;
  const Mover<kProtocol> mover(workers, none, step.abortCheck);
  mover.spread(step.sends);
  mover.collect(step.receives);
}

BRAID_DEVICE void work(PreparedStep& step, WorkerWarps workers, Barrier barrier) {
  while (barrier.waitForAny(false)) {
    if (step.protocol == Protocol::ll) {
      moveAs<Protocol::ll>(step, workers);
    } else if (step.protocol == Protocol::ll128) {
      moveAs<Protocol::ll128>(step, workers);
    } else {
      moveAs<Protocol::simple>(step, workers);
    }
    barrier.wait();
  }
}

/// `grid` spans the workers of all blocks. They split into equal sets that share out the small copies, and then take
/// each large one together.
BRAID_DEVICE void copyAll(const TransferArguments& arguments, const LocalCopy* copies, WorkerWarps grid) {
  const auto small = static_cast<int>(arguments.smallCopies);
  const int each = max(grid.warps / max(small, 1), 1);
  const int sets = grid.warps / each;
  const int own = grid.warp / each;
  const auto next = [&](int i) { return i >= small ? i + 1 : min(i + sets, small); };
  for (int i = own < sets ? min(own, small) : small; i < static_cast<int>(arguments.copies); i = next(i)) {
    copyLocally(copies[i], i < small ? WorkerWarps{grid.warp % each, each} : grid);
  }
}

struct BlockMemory {
  std::array<PreparedStep, kHalves> steps;
  uint32_t suspends;  ///< See IdleWatch.
  int nextBlock;
};

/// Does the work of one of the launch's blocks. Returns false if it is suspended with some left.
template <bool kMaySuspend, bool kBorrows = true>
BRAID_DEVICE bool serve(const TransferArguments& arguments, int block, bool isResumed) {
  auto& memory = sharedMemory<BlockMemory>();
  const int halfInBlock = warpIndex() / kWarpsInHalf;
  const int role = warpIndex() % kWarpsInHalf;
  constexpr int kWorkers = kWarpsInHalf - 1;
  const bool isJoined = kBorrows && arguments.joinsHalves;
  const int team = isJoined ? 0 : halfInBlock;
  const WorkerWarps workers{role + (halfInBlock - team) * kWorkers, isJoined ? kHalves * kWorkers : kWorkers};
  const Barrier barrier{1 + team, (workers.warps + 1) * kWarp};
  const auto halves = static_cast<int>(kHalves * gridDim.x);
  const auto half = static_cast<int>(halfInBlock * gridDim.x + block);
  const WorkList list(arguments);

  pdlWaitForPrevious();
  if (role == kWorkers && team != halfInBlock) return !kMaySuspend || !blockBarrier().waitForAny(false);
  if (role == kWorkers) {
    QueueCursor<kBorrows> cursor(arguments, half + threadInWarp() * halves, kMaySuspend);
    if constexpr (!kMaySuspend) {
      control(cursor, NeverSuspends(), memory.steps[team], barrier);
      return true;
    }
    if (isResumed) cursor.resume();
    control(cursor, IdleWatch(arguments.admission, memory.suspends, isResumed), memory.steps[team], barrier);
    if (!blockBarrier().waitForAny(!cursor.isDone())) return true;
    cursor.suspend();
    return false;
  }
  // Copies are dealt from the last half down, as that is the least likely to have a link waiting for its workers.
  if (!isResumed) copyAll(arguments, list.copies, {(halves - 1 - half) * kWorkers + role, halves * kWorkers});
  work(memory.steps[team], workers, barrier);
  return !kMaySuspend || !blockBarrier().waitForAny(false);
}

/// The block has just been suspended, and may become the runner. It is out of line, as runAsRunner() is.
__device__ __noinline__ void serveSuspended(const TransferArguments& arguments) {
  auto& memory = sharedMemory<BlockMemory>();
  auto block = static_cast<int>(blockIdx.x);
  for (bool isResumed = false, isDone = false;; isResumed = true) {
    __syncthreads();
    if (threadIdx.x == 0) memory.nextBlock = nextSuspendedBlock(*arguments.suspendedBlocks, block, isResumed, !isDone);
    __syncthreads();
    block = memory.nextBlock;
    if (block == kNoBlock) return;
    isDone = serve<true>(arguments, block, true);
  }
}

BRAID_DEVICE void serveOrSuspend(const TransferArguments& arguments) {
  if (threadIdx.x == 0) sharedMemory<BlockMemory>().suspends = 0;
  __syncthreads();

  addIf(threadIdx.x == 0, *arguments.admission.count, Admission::kUncommitted);
  if (isRare(!serve<true>(arguments, static_cast<int>(blockIdx.x), false))) serveSuspended(arguments);
  addIf(threadIdx.x == 0, *arguments.admission.count, -Admission::kUncommitted);
}

BRAID_DEVICE void countCompletions(const TransferArguments& arguments) {
  const WorkList list(arguments);
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < arguments.completions; i += blockDim.x) {
    countCompletion(list.completions[i].rank, list.completions[i].where);
  }
}

template <bool kBorrows>
BRAID_DEVICE void runExempt(const TransferArguments& arguments) {
  serve<false, kBorrows>(arguments, static_cast<int>(blockIdx.x), false);
  countCompletions(arguments);
}

}  // namespace sendrecv

BRAID_KERNEL(SendRecv, kBlockThreads) { sendrecv::runExempt<false>(arguments.head); }
BRAID_KERNEL(SendRecvLong, kBlockThreads) { sendrecv::runExempt<false>(arguments.head); }
BRAID_KERNEL(SendRecvPooled, kBlockThreads) { sendrecv::runExempt<true>(arguments.head); }

BRAID_KERNEL(SendRecvAdmitted, kBlockThreads) {
  sendrecv::serveOrSuspend(arguments.head);
  sendrecv::countCompletions(arguments.head);
}

/// Writes its argument to GPU memory. Unlike a copy from the host, it needs no buffer that a graph would have to own.
BRAID_KERNEL(SendRecvUpload, kBlockThreads) {
  const auto* from = reinterpret_cast<const uint4*>(arguments.bytes.data());
  pdlWaitForPrevious();
  for (unsigned i = threadIdx.x; i < sizeof arguments.bytes / sizeof(uint4); i += blockDim.x) {
    reinterpret_cast<uint4*>(arguments.to)[i] = from[i];
  }
}

}  // namespace braid::gpu
