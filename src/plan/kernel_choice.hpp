// The one choice of the GPU kernel that runs a task, and of which tasks share a launch. The cost model prices this
// choice and the CUDA executor obeys it. chooseKernel() decides for each call, except that the planner gives the Fused
// kernel a whole group that fits the limits below; nextLaunch() then packs a group's tasks into launches.
// All kernels fill the same slots, so the ranks of a call need not choose alike. Fused is the exception.
#pragma once

#include <algorithm>

#include "plan/machine.hpp"

namespace braid {

/// A tile is what a warp moves with one 16-byte access a thread. In the Direct and Ring kernels a warp moves a run of
/// at most this many consecutive tiles of each slot.
constexpr int kRunTiles = 4;
/// The most worker warps in a block of those two kernels.
constexpr int kDirectWarps = 31;
constexpr int kRingWarps = 16;
constexpr uint32_t kSimpleTilePayload = 512;
/// Half of a tile's 512 bytes are flags under LL.
constexpr uint32_t kLlTilePayload = kSimpleTilePayload / 2;
constexpr uint32_t tilePayloadOf(Protocol protocol) {
  return std::array{kLlTilePayload, kSimpleTilePayload / 8 * 7, kSimpleTilePayload}[indexOf(protocol)];
}

/// The limits of the Sum and Norm kernels, in which a worker warp has one tile of each piece. With one more
/// warp, a thread would have 80 registers and not 96.
constexpr int kSumWarps = 19;
constexpr int kMaxSumRanks = 8;

/// The most tiles that a slot may have for those kernels. The Direct kernel shares its warps out among the ranks. A
/// ring's Simple areas may be larger, and a call that uses more of them runs in the Collective kernel.
constexpr int mostDirectTiles(int ranks) { return kRunTiles * std::max(kDirectWarps / ranks, 1); }
constexpr int kMostRingTiles = kRunTiles * kRingWarps;

/// How many tasks fit the arguments of one launch of the Collective and DirectGroup kernels.
constexpr size_t kMaxCollectiveTasks = 32;
constexpr size_t kMaxDirectGroupTasks = 16;

/// A thread that drives several GPUs enqueues all of one GPU's launches first, and would block for ever if they filled
/// its launch queue. So only this many of a group's calls are planned as lone calls, and only among this many
/// at its front does the DirectGroup kernel get launches that are not full.
constexpr size_t kMostCallsApart = 64;

/// The limits of the Fused kernel. It runs a group that is nothing but small all-reduces as one one-shot call under LL,
/// and reads and writes the calls' own buffers, where other fused all-reduces go through a staging buffer.
constexpr size_t kMaxFusedCalls = 128;
constexpr int kMaxFusedRanks = 8;
constexpr uint32_t kMaxFusedChunk = 4096;
constexpr int kMaxFusedRounds = 2;
/// The most calls in a GPU's staged all-reduce. The lists of all the ranks in a launch must fit one work list.
constexpr size_t kMaxStagedCalls = 1024;

/// What decides a call's kernel, beside its shape and protocol.
struct Circumstances {
  bool isAlone = true;            ///< Whether no other call runs beside it.
  bool scalesInput = false;       ///< Whether its input is multiplied by a factor.
  bool hasStreamBarrier = false;  ///< Whether its rank is time-sliced, and can wait for its peers between launches.
};

/// The kernel for a task, unless several ranks share its launch. A CPU has no kernels, but its cost model tells short
/// calls from others by this too.
Kernel chooseKernel(const Shape& shape, Protocol protocol, const Circumstances& call);

constexpr bool isDirectKernel(Kernel kernel) { return kernel == Kernel::direct || kernel == Kernel::directTiny; }

/// Whether the Sum kernel can stand in for the Direct kernel in this lone task. That depends on the rank's buffers.
bool suitsSumKernel(const Task& task);

/// How many ranks, this one included, the Direct kernel gives warps to: all, or two if the rank has a single peer.
int directWarpRows(const Shape& shape);

struct Launch {
  Kernel kernel;
  size_t tasks;
};

/// The launch that runs `tasks[first]`, and how many of the following tasks it takes with it. `tasks` must end with
/// that task's phase (see Schedule). `members` is how many of
/// the communicator's ranks share the launch, as when one thread drives several on one GPU.
Launch nextLaunch(std::span<const Task> tasks, size_t first, size_t members);

}  // namespace braid
