// The kernels' arguments. All go by value, so a launch needs no buffer, and a graph owns the arguments that it
// captured.
#pragma once

#include "executor/cuda/state.hpp"
#include "plan/kernel_choice.hpp"
#include "plan/norm_plan.hpp"
#include "protocol/put_ring.hpp"

namespace braid::gpu {

constexpr int kWarp = 32;
/// Worker warps move data. A block has control warps besides, which wait for links and signal on them.
constexpr int kWorkerWarps = 16;
constexpr int kBlockThreads = (kWorkerWarps + 2) * kWarp;
constexpr int kFusedThreads = (kWorkerWarps + 1) * kWarp;
constexpr int kNormRowsThreads = kWorkerWarps * kWarp;
constexpr int kZeroCopyThreads = kWorkerWarps * kWarp;
/// When one thread drives several ranks of a communicator on one GPU, they are the members of one launch, each with a
/// row of the grid. Separate launches could wait behind each other in a hardware queue for ever.
constexpr int kMaxMembers = 16;
/// The most shared memory that the Direct kernel needs for a reduction's operands.
constexpr int kMostOperandBytes = kDirectWarps * kRunTiles * gpuFormat(Protocol::ll128).payload;

/// What a call's planned kernel does about zero copy.
enum class ZeroCopyMode : uint8_t {
  none,       ///< The call does not seek zero copy, on any rank.
  refuses,    ///< It does, and this rank's buffers are not fit for it. The kernel tells the peers.
  hasOffered  ///< The ZeroCopy kernel was launched just before this one, and may have run the call.
};

/// A direct call with its round resolved, as the Direct and Fused kernels take it.
struct ResolvedCall {
  RankState rank;
  SlotRound round;
  std::array<uint16_t, 2> firstPorts;  ///< firstPortOf() each shot's route.
  CompletionCounters completion;
  uint32_t rounds;
  uint32_t ranks;
  uint64_t hash;
  Reduction reduction;
  Signature signature;
  Admission admission;
};

/// The worker warps form rows of `runs` warps: the first for the rank's own piece, and then one for each peer.
struct DirectArguments : ResolvedCall {
  static constexpr int kInverseBits = 16;

  const std::byte* input;
  std::byte* output;
  uint32_t peerStep;  ///< From one row's rank to the next row's.
  uint32_t runs;
  uint32_t inverseRuns;  ///< 2^kInverseBits / runs, rounded up, which spares a division.
  int runTiles;
  uint32_t operandStride;  ///< From one rank's piece in shared memory to the next rank's.
  ZeroCopyMode zeroCopy;
  bool hasNetworkLinks;
  /// The shot whose headers show that every block which this one needs has started, so that pdlLaunchNext() is safe.
  uint8_t pdlShot;
};
// On Hopper a launch's constant bank has 528 bytes before the arguments, and these then end on a multiple of 256.
static_assert(sizeof(DirectArguments) <= 240);

struct DirectGroupArguments {
  /// A block's part in one of the calls. A block with no part only counts the calls in its channel's digest.
  struct alignas(4) Part {
    uint8_t call = 0;
    uint8_t block = 0;   ///< Its index among the call's blocks.
    uint8_t blocks = 0;  ///< 0 if it has no part.
    uint8_t warps = 1;
  };

  std::array<Part, kMaxChannels> parts;
  int count = 0;
  std::array<uint64_t, kMaxDirectGroupTasks> hashes;  ///< Copies of the calls' own. Every block reads all of them.
  std::array<DirectArguments, kMaxDirectGroupTasks> calls;
};

struct RingArguments {
  RankState rank;
  Task task;
  uint64_t steps;
  int runTiles;
  CompletionCounters completion;
  ZeroCopyMode zeroCopy;
  bool crossesPcie;  ///< Whether its credits may lie in host memory.
  Admission admission;
};

/// The ResolvedCall is the fused all-reduce, and `calls` are the user's.
struct FusedArguments : ResolvedCall {
  int count;
  /// False if the rank moves the later calls in another launch, because they must wait for these. The links
  /// then stay at the same slots. The calls of other launches are listed with no bytes.
  bool endsCall;
  uint8_t begunChannels;  ///< Those whose slots an earlier launch of the call has begun to fill.
  std::array<uint16_t, kMaxFusedCalls>
      firstTiles;  ///< The calls' offsets again, packed so that a search reads few cache lines.
  std::array<FusedCall, kMaxFusedCalls> calls;
};

struct SumArguments : ResolvedCall {
  const std::byte* input;
  std::byte* output;
  ZeroCopyMode zeroCopy;  ///< Never ZeroCopyMode::hasOffered.
};

struct NormedRows {
  RmsNorm norm;
  uint64_t inverseRowBytes;  ///< 2^32 / RmsNorm::rowBytes(), rounded up, which spares a division.
  uint8_t type;
};

struct NormArguments : SumArguments {
  NormedRows rows;
};

struct NormRowsArguments {
  RankState rank;
  std::byte* output;  ///< It holds the sums at first.
  NormedRows rows;
  uint64_t bytes;
  uint32_t bytesEach;  ///< The whole rows that a block takes at a time.
  CompletionCounters completion;
};

/// One member's registered buffers, and its moves.
struct ZeroCopyRank {
  RankState state;
  std::byte* input;
  std::byte* output;
  const RegisteredBuffer* inputBuffer;  ///< The registration that `input` lies in.
  const RegisteredBuffer* outputBuffer;
  int32_t own;
  CompletionCounters completion;
  PeerRound round;
};

/// The grid is channels by members.
struct ZeroCopyArguments {
  int ranks;
  Reduction reduction;
  Signature signature;
  uint64_t hash;
  Admission admission;
  std::array<ZeroCopyRank, kMaxMembers> members;
};

/// The steps of each task that a launch runs. Only time-sliced ranks run fewer than all.
struct StepRange {
  uint64_t first = 0;
  uint64_t end = UINT64_MAX;

  [[nodiscard]] BRAID_PORTABLE bool endsCall() const { return end == UINT64_MAX; }
};

/// The grid is channels by members.
struct CollectiveArguments {
  struct Entry {
    Task task;        ///< If its algorithm uses a scratch, its reduction is partialReduction(whole).
    Reduction whole;  ///< The call's own reduction.
  };

  std::array<RankState, kMaxMembers> members;
  std::array<CompletionCounters, kMaxMembers> completions{};
  int tasksEach = 0;
  int ports = 0;                               ///< How many of ChannelState::links the communicator uses.
  ZeroCopyMode zeroCopy = ZeroCopyMode::none;  ///< None unless each member has one task.
  StepRange steps;
  Admission admission;
  std::array<Entry, kMaxCollectiveTasks> tasks;  ///< The first member's, then the second's, and so on.
};

/// The grid is blocks by members.
struct StagingArguments {
  struct Member {
    RankState rank;
    std::byte* staging;
    uint64_t flag;  ///< Its dependency flag.
    int32_t own;
    CompletionCounters completion;
  };

  uint32_t callsEach = 0;
  uint32_t flagOffset = 0;
  uint64_t clearFlag = 0;
  bool hasLargeCalls = false;                ///< Whether any has more than kSmallCopyBytes.
  int ports = 0;                             ///< As in CollectiveArguments.
  const FusedCall* uploadedCalls = nullptr;  ///< The list in GPU memory, if it is too long for `calls`.
  CollectiveArguments::Entry replay;         ///< The first member's FusedAllReduce::replay.
  std::array<Member, kMaxMembers> members;
  std::array<FusedCall, 128> calls;  ///< The first member's, then the second's, and so on.
};

/// A local copy of at most this size is left to a few warps, which move it in a few microseconds.
constexpr uint64_t kSmallCopyBytes = 32 * kKiB;

/// The parts of a send's or receive's Task that are not in its queue.
struct Transfer {
  std::byte* buffer;
  uint64_t bytes;
  uint64_t rounds;
  uint32_t chunk;
  uint8_t channels;
  Protocol protocol;
  bool isSwap;
  bool usesPool;
};

/// The transfers with one peer in one direction, in order.
struct TransferQueue {
  RankState rank;
  Link* links;            ///< One for each channel.
  const Link* sendLinks;  ///< Those that lead to the same peer, which a swap's receive looks at.
  uint8_t* doorbell;      ///< To ring when a send begins, if the receiver's stream may be waiting for it.
  uint32_t firstTransfer;
  uint32_t transfers;
  uint32_t firstLink;      ///< How many links the queues before this one use.
  uint32_t firstProgress;  ///< The index of its first link in DeviceState::progress.
  bool sends;
  bool isLarge;  ///< Whether the rank has LargeTables.
};

struct Completion {
  RankState rank;
  CompletionCounters where;
};

/// Between time-sliced ranks, a group's sends may go ahead, in a launch before the stream waits for its senders. They
/// do only if they cannot block, since a peer might be waiting for this rank's receives. The BarrierCheckRoom kernel
/// decides that on the GPU, so the host lists the sends in both launches, and this says which of them runs them.
enum class Sending : uint8_t { always, ifAhead, unlessAhead };

struct alignas(16) TransferArguments {
  static constexpr int kHalves = 2;  ///< Of a block. Each has a control warp, with a thread for each link.
  static constexpr int kLinksPerBlock = kHalves * kWarp;

  // The work list holds, in this order, so many TransferQueue, LocalCopy, Transfer, and Completion.
  uint32_t queues = 0;
  uint32_t copies = 0;
  uint32_t transfers = 0;
  uint32_t completions = 0;
  uint32_t links = 0;        ///< Of all queues together.
  uint32_t smallCopies = 0;  ///< They come first among the copies.
  Sending sending = Sending::always;
  bool continuesCall = false;  ///< Whether the transfers are those of a lowered collective; see Task::continuesCall.
  bool joinsHalves = false;    ///< Whether each block has one link at most, which all its workers then serve.
  const std::byte* uploadedList = nullptr;  ///< The list in GPU memory, if it does not follow these.
  Admission admission;
  SuspendedBlocks* suspendedBlocks = nullptr;
};

/// A launch takes longer the larger its arguments are, so the kernel comes in two sizes. The short arguments are the
/// start of the long ones.
template <size_t kBytes>
struct TransferList {
  TransferArguments head;
  std::array<std::byte, kBytes - sizeof(TransferArguments)> list;
};
/// It holds a send to and a receive from each of two neighbours.
using ShortTransferList = TransferList<496>;
using LongTransferList = TransferList<3168>;

struct UploadArguments {
  std::byte* to = nullptr;
  alignas(16) std::array<std::byte, 16 * kKiB> bytes;
};

/// Host memory that the time-sliced processes on one GPU share; see StreamBarrier.
struct DoorbellPage {
  /// A stream waits until the four bytes, as one word, are not zero.
  struct alignas(4) Doorbell {
    uint8_t rung;      ///< Kernels set and clear it.
    uint8_t heldOpen;  ///< The host sets it for good, after an abort or a departure.
    uint8_t timedOut;  ///< The host sets it while a group's wait has lasted too long.
  };

  /// By the rank that waits, and then by the sender that it waits for. A rank's own place there is for the barrier.
  std::array<std::array<Doorbell, kMaxDirectGpuRanks>, kMaxDirectGpuRanks> doorbells;
  /// By rank. A group with several senders adds one before its waits and one after them, so it is odd during them.
  std::array<uint32_t, kMaxDirectGpuRanks> groupEdges;
};

struct ArrivalArguments {
  RankState rank;
  DoorbellPage* page;
  int own;
  uint32_t sharers = 0;  ///< A bit for each rank on this GPU.
};

struct DoorbellArguments {
  const uint32_t* doorbell;  ///< All four bytes of one.
};

struct SenderCheckArguments {
  RankState rank;
  const Link* link;  ///< From the sender. Null in the launch after the wait, which only marks the wait as over.
  uint8_t* doorbell;
  bool needsSendsAhead = false;    ///< If set, the stream waits only if this rank's own sends have gone ahead.
  uint32_t* groupEdges = nullptr;  ///< If set, the kernel adds one to it.
};

struct RoomCheckArguments {
  struct Need {
    const Link* links;
    uint32_t channels;
    uint32_t slots;  ///< On the channel that needs most.
  };

  RankState rank;
  std::array<Need, kMaxDirectGpuRanks> needs;  ///< One for each peer that is sent to.
};

constexpr int kPutThreads = kWorkerWarps * kWarp;

/// Puts and signals for different peers.
struct PutArguments {
  static constexpr size_t kMostPuts = 8;

  struct Put {
    LocalCopy copy;         ///< Into this rank's mapping of the peer's window. It is empty for a bare signal.
    uint32_t* signal;       ///< At the peer.
    uint32_t* raisedCount;  ///< How often this rank has raised that signal.
    uint64_t* sentBytes;
  };

  RankState rank;
  CompletionCounters completion;
  uint32_t count = 0;
  uint32_t blocksEach = 1;
  /// Counts the rank's launches of this kernel from 1, and is 0 in a graph. The kernel stores it in HostPage::endedPuts
  /// at its end, which tells the host when it may unmap a window.
  uint64_t launchNumber = 0;
  std::array<Put, kMostPuts> puts{};
};

/// Waits for different signals.
struct WaitSignalArguments {
  static constexpr size_t kMostWaits = 16;

  struct Wait {
    const uint32_t* signal;
    uint32_t* consumedCount;  ///< The sum of the counts of this rank's earlier waits for that signal.
    uint32_t count;
    int32_t peer;
  };

  RankState rank;
  CompletionCounters completion;
  uint32_t count = 0;
  PeerStatus peers;
  std::array<Wait, kMostWaits> waits{};
};

/// The same where some of the signals come over TCP.
struct WaitRemoteArguments : WaitSignalArguments {
  PutRing* ring;
  uint64_t launchNumber;  ///< The highest in a graph; see PutRing::Entry::lastLaunch.
};

}  // namespace braid::gpu
