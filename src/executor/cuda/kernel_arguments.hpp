// The kernels and their arguments. All arguments go by value, so a launch needs no buffer and a graph owns its own.
#pragma once

#include "executor/cuda/state.hpp"
#include "plan/kernel_choice.hpp"

namespace braid::gpu {

constexpr int kWarp = 32;
/// Warps that move data. A block has control warps besides, which wait for links and signal on them.
constexpr int kDataWarps = 16;
constexpr int kBlockThreads = (kDataWarps + 2) * kWarp;
constexpr int kFusedThreads = (kDataWarps + 1) * kWarp;
constexpr int kZeroCopyThreads = 16 * kWarp;
/// Ranks of one communicator, on one GPU and in one group, share a launch: no stream need then overtake another.
constexpr int kMaxMembers = 16;
/// The shared memory in which a direct call's operands meet.
constexpr int kMostStageBytes = kDirectWarps * kRunTiles * gpuFormat(Protocol::ll128).payload;

/// What a call's planned kernel does about zero copy.
enum class ZeroCopyMode : uint8_t {
  none,
  refuses,
  hasOffered  ///< The kernel before it has, and may have run the call.
};

/// For the kernel that runs a direct call for which hasOwnKernel() holds, a block to a channel. It is the first
/// channel's first round, with the moves resolved to addresses.
struct DirectArguments {
  /// What is sent and received in the first shot, and then in the second.
  static constexpr int kSides = 4;

  struct Buffer {
    std::byte* start;  ///< Of rank 0's piece.
    uint64_t stride;
  };

  struct Shot {
    uint32_t lanes;      ///< A bit for each peer that is sent to, and above those for each that is received from.
    uint32_t firstPort;  ///< In ChannelState::links.
  };

  RankState rank;
  std::array<Shot, 2> shots;
  uint64_t hash;
  uint64_t bytes;
  uint32_t chunk;
  uint32_t cutStride;     ///< From one rank's piece of a round to the next, if they differ.
  uint32_t channelBytes;  ///< From one channel's round to the next one's.
  uint32_t rounds;
  Buffer input;
  Buffer output;
  std::array<uint32_t, kSides> pieces;  ///< A bit for each rank whose data moves. The rank's own stands for a copy.
  uint32_t own;
  uint32_t ranks;
  // The data warps form layers, the first for the rank's own piece and then one for each peer.
  uint32_t peerStep;  ///< From one layer's peer to the next.
  uint32_t runs;      ///< The warps in a layer.
  uint32_t inverseRuns;
  int runTiles;
  uint32_t stageStride;
  uint8_t sources;  ///< Of the reduction after the first shot; 0 if that shot goes straight to the output.
  uint8_t firstSource;
  bool hasSecondShot;
  bool isNetwork;
  uint8_t admittingShot;  ///< Its headers show that every block which this one needs is running.
  Reduction reduction;
  Signature signature;
  CompletionCounters completion;
  ZeroCopyMode zeroCopy;

  static constexpr int kInverseBits = 16;
#ifdef __CUDACC__
  [[nodiscard]] BRAID_DEVICE uint32_t layerOf(uint32_t warp) const { return warp * inverseRuns >> kInverseBits; }
  /// Rounds count through the call's channels first.
  [[nodiscard]] BRAID_DEVICE uint64_t offsetOf(uint64_t channelRound) const { return channelRound * channelBytes; }
  /// As far as an int goes; negative past the end.
  [[nodiscard]] BRAID_DEVICE int bytesFrom(uint64_t channelRound) const {
    return static_cast<int>(min(static_cast<int64_t>(bytes - offsetOf(channelRound)), int64_t{INT32_MAX}));
  }
#endif
};

/// For the kernel that runs such calls of a group, on different channels.
struct DirectGroupArguments {
  static constexpr int kMaxCalls = 16;

  /// A channel's share in its call. One that has no call only keeps its history.
  struct alignas(4) Part {
    uint8_t call = 0;
    uint8_t block = 0;
    uint8_t blocks = 0;
    uint8_t warps = 1;
  };

  std::array<Part, kMaxChannels> parts;
  int count = 0;
  std::array<uint64_t, kMaxCalls> hashes;  ///< The calls' own, close together.
  std::array<DirectArguments, kMaxCalls> calls;
};

/// For the kernel that runs a lone ring call.
struct RingArguments {
  RankState rank;
  Task task;
  uint64_t steps;
  int runTiles;
  CompletionCounters completion;
  ZeroCopyMode zeroCopy;
};

/// For the kernel that runs a group which is one gathered bundle.
struct FusedArguments {
  RankState rank;
  uint32_t bytes;
  uint32_t chunk;
  int rounds;
  int ranks;
  int count;
  CompletionCounters completion;
  Reduction reduction;
  uint64_t hash;
  Signature signature;
  std::array<uint16_t, kMaxFusedCalls> firstTiles;
  std::array<LocalCopy, kMaxFusedCalls> calls;
};

/// A rank's registered buffers for one call.
struct ZeroCopyRank {
  RankState rank;
  std::byte* input;
  std::byte* output;
  const RegisteredBuffer* inputRow;
  const RegisteredBuffer* outputRow;
  int32_t own;
  CompletionCounters completion;
};

/// For the kernel that tries to run a call without copies. Its grid is channels by members.
struct ZeroCopyArguments {
  Shape shape;
  Reduction reduction;
  Signature signature;
  uint64_t hash;
  std::array<ZeroCopyRank, kMaxMembers> offers;
};

/// A task as the kernel takes it.
struct Job {
  Task task;  ///< If it is staged, its reduction is that of the partial results.
  Reduction whole;
};

/// The steps of each task that a launch runs.
struct StepRange {
  uint64_t first = 0;
  uint64_t end = UINT64_MAX;

  [[nodiscard]] BRAID_PORTABLE bool endsCall() const { return end == UINT64_MAX; }
};

/// For the kernel that runs any collectives of one protocol. Its grid is channels by members.
struct CollectiveArguments {
  static constexpr int kMaxTasks = 32;

  std::array<RankState, kMaxMembers> members;
  std::array<CompletionCounters, kMaxMembers> completions{};
  int tasksEach = 0;
  int ports = 0;                               ///< Of a channel, as far as the communicator has any.
  ZeroCopyMode zeroCopy = ZeroCopyMode::none;  ///< None unless each member has one task.
  StepRange steps;
  std::array<Job, kMaxTasks> jobs;  ///< Member by member.
};

/// The parts of a send's or receive's Task that are not in its queue.
struct Transfer {
  std::byte* buffer;
  uint64_t bytes;
  uint64_t rounds;
  uint32_t chunk;
  uint8_t channels;
  Protocol protocol;
};

/// Transfers with one peer in one direction. Each of its channels is a strand, which advances by itself.
struct TransferQueue {
  RankState rank;
  Link* links;        ///< One for each channel.
  uint8_t* doorbell;  ///< To ring when a send begins, if the receiver may be waiting at a StreamBarrier.
  uint32_t firstTransfer;
  uint32_t transfers;
  uint32_t firstStrand;
  bool sends;
};

struct Completion {
  RankState rank;
  CompletionCounters where;
};

/// Where processes take turns on a GPU, a group's sends may go in a launch ahead of its receives. They do only if they
/// cannot block, since a peer might be waiting for those receives; a survey of their links decides just before.
enum class Sending : uint8_t { always, ifAhead, unlessAhead };

/// For the kernel that runs all of a group's sends and receives on one GPU, whatever their communicators.
struct TransferArguments {
  static constexpr int kTeams = 2;  ///< In a block. A team's control warp follows a strand with each thread.
  static constexpr int kStrandsPerBlock = kTeams * kWarp;

  // The list holds, in this order, so many TransferQueue, LocalCopy, Transfer, and Completion.
  uint32_t queues = 0;
  uint32_t copies = 0;
  uint32_t transfers = 0;
  uint32_t completions = 0;
  uint32_t strands = 0;
  uint32_t smallCopies = 0;  ///< They come first.
  Sending sending = Sending::always;
  const std::byte* stashedList = nullptr;
  alignas(16) std::array<std::byte, 3072> list;
};

/// For the kernel that writes its argument to GPU memory.
struct StashArguments {
  std::byte* to = nullptr;
  alignas(16) std::array<std::byte, 16 * kKiB> bytes;
};

/// In host memory that the processes on one GPU share; see StreamBarrier.
struct DoorbellPage {
  /// A stream waits until the word is not zero.
  struct alignas(4) Doorbell {
    uint8_t rung;      ///< Kernels write it.
    uint8_t heldOpen;  ///< The host sets it, for good.
    uint8_t timedOut;  ///< The host sets it for a while.
  };

  /// By who waits and by whose send. A rank's own place is for collectives.
  std::array<std::array<Doorbell, kMaxDirectGpuRanks>, kMaxDirectGpuRanks> doorbells;
  /// By rank. A group with several senders adds one before its waits and one after them.
  std::array<uint32_t, kMaxDirectGpuRanks> groupEdges;
};

struct ArrivalArguments {
  RankState rank;
  DoorbellPage* page;
  int own;
  uint32_t sharers = 0;  ///< A bit for each rank.
};

struct InquiryArguments {
  RankState rank;
  const Link* link;  ///< Null once the wait is over.
  uint8_t* doorbell;
  bool needsSendsAhead = false;    ///< Or else there is no wait.
  uint32_t* groupEdges = nullptr;  ///< To add one to.
};

/// A warp for each peer, and a thread for every 32nd of its channels.
struct SurveyArguments {
  struct Need {
    const Link* links;
    uint32_t channels;
    uint32_t slots;  ///< On the channel that needs most.
  };

  RankState rank;
  std::array<Need, kMaxDirectGpuRanks> needs;
};

// The kernels' host symbols. Each has a file of its own, so that they compile side by side.
template <Protocol kProtocol>
const void* collectiveKernel();
/// With one tile a warp it runs one round only.
template <Protocol kProtocol, int kTiles>
const void* directKernel();
template <Protocol kProtocol>
const void* directGroupKernel();
template <Protocol kProtocol>
const void* ringKernel();
const void* zeroCopyKernel();
const void* fusedKernel();
const void* transferKernel();
const void* stashKernel();
const void* arrivalKernel();
const void* inquiryKernel();
const void* surveyKernel();

}  // namespace braid::gpu
