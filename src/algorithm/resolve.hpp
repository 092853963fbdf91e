// Resolves a direct algorithm's round to moves between operands. A round (one_shot.hpp, two_shot.hpp) is the only
// statement of who needs which bytes. It has up to three moves: a spread sends pieces of the input to peers, a combine
// reduces what it reads and passes the result on, and a collect writes peers' pieces to the output (step.hpp).
//
// The two functions here restate nothing of a collective: each rewrites the round
// for another kind of operand, the executors run what they give, and the verifier proves it.
//
//   resolveToSlots        the rank's buffers and its links' slots     the Direct and Fused kernels
//   resolveToPeerBuffers  the buffers of all ranks, mapped here       the ZeroCopy kernel
//
// transfers.hpp has a third, for ranks that have no direct links, and multicast.hpp a fourth, for memory that an
// NVSwitch sums and copies.
#pragma once

#include <algorithm>
#include <array>

#include "algorithm/step.hpp"

namespace braid {

/// The most ranks that these two forms serve. A warp then has a thread for each link in each direction.
constexpr int kMaxDirectGpuRanks = 16;
/// Up to this many ranks, a GPU's tables by peer lie at fixed offsets, which the specialised kernels rely on. A larger
/// communicator has tables of its own size (LargeTables), and runs only the general kernels.
constexpr int kFixedTableRanks = 1024;

/// How many of `bytes` lie in the part that starts at `first` and holds at most `most`.
BRAID_PORTABLE int bytesWithin(int bytes, int first, int most) { return std::min(std::max(bytes - first, 0), most); }

/// Whether a direct algorithm's ports, which are ranks, include `rank`.
constexpr bool reaches(const Ports& ports, int rank) {
  // The count of all the ranks of the largest communicator fits only without a sign.
  return rank >= ports.first && rank < ports.first + static_cast<uint16_t>(ports.count);
}
inline uint64_t offsetFor(const Pieces& pieces, int rank) { return pieces.offsetOf(rank - pieces.ports.first); }

/// A rank's round when the whole call is one round of one-byte chunks. Its offsets are then the numbers of pieces.
Step roundInPieces(Shape shape, int rank);

/// A round as one or two shots. In a shot the rank sends a piece to each of some peers and receives one from each of
/// some peers. Its own piece takes part like a peer's, but is copied where the others cross a link.
///
///   input --shot 0--> output                                   if `sources` is 0
///   input --shot 0--> reduce --> output                        if there is no second shot
///   input --shot 0--> reduce --shot 1--> output
///
/// It describes the first round of the first channel. Any other round lies offsetOf() further on in both buffers.
struct SlotRound {
  /// The input or the output as an operand, which holds a piece for each rank.
  struct Buffer {
    uint64_t offset = 0;
    uint64_t stride = 0;  ///< 0 if all ranks get the same piece.

    [[nodiscard]] BRAID_PORTABLE uint64_t pieceOf(uint32_t rank) const { return offset + rank * stride; }
  };

  /// The three sets have a bit for each rank.
  struct Shot {
    uint32_t links = 0;     ///< The peers that get a slot, and kMaxDirectGpuRanks bits higher those that give one.
    uint32_t sends = 0;     ///< The ranks that get payload.
    uint32_t receives = 0;  ///< The ranks whose payload is read. A slot from any other is freed unread.
    Route route = Route::mesh;
  };

  std::array<Shot, 2> shots;
  Buffer input;
  Buffer output;
  uint64_t bytes = 0;        ///< The call's count times its element size, which is called its block (step.hpp).
  uint32_t chunk = 0;        ///< The size of a piece that the block's end does not cut short.
  uint32_t ownerStride = 0;  ///< From one rank's chunk of a round to the next rank's; 0 if a round is a single chunk.
  uint32_t roundBytes = 0;   ///< How much of the block one channel covers in a round.
  uint32_t own = 0;
  uint8_t sources = 0;  ///< The reduction takes this many consecutive ranks' pieces, starting with `firstSource`.
  uint8_t firstSource = 0;
  bool hasSecondShot = false;

  /// `index` is the round times the call's channels, plus the channel.
  [[nodiscard]] BRAID_PORTABLE uint64_t offsetOf(uint64_t index) const { return index * roundBytes; }
  /// How much of the block is left at that round's start, as far as an int goes. It is negative past the block's end.
  [[nodiscard]] BRAID_PORTABLE int bytesLeftAt(uint64_t index) const {
    return static_cast<int>(std::min(static_cast<int64_t>(bytes - offsetOf(index)), int64_t{INT32_MAX}));
  }

  // In these three, `left` is the round's bytesLeftAt(). The first shot brings each chunk to its owner, and the second
  // takes it from there. They multiply by the rank's bit, since a branch would split a warp.
  [[nodiscard]] BRAID_PORTABLE int chunkBytesOf(uint32_t owner, int left) const {
    return bytesWithin(left, owner * ownerStride, chunk);
  }
  [[nodiscard]] BRAID_PORTABLE int bytesTo(uint32_t rank, int shot, int left) const {
    return static_cast<int>(shots[shot].sends >> rank & 1) * chunkBytesOf(shot == 0 ? rank : own, left);
  }
  [[nodiscard]] BRAID_PORTABLE int bytesFrom(uint32_t rank, int shot, int left) const {
    return static_cast<int>(shots[shot].receives >> rank & 1) * chunkBytesOf(shot == 0 ? own : rank, left);
  }
};

/// `distance` is the output's address minus the input's. It shows whether the rank's own piece is in place already.
SlotRound resolveToSlots(const Shape& shape, int64_t distance);

/// A rank's share of a zero-copy call, in which the whole call is one round and no byte passes through a slot. The
/// moves of all ranks may run at once, between two barriers.
struct PeerRound {
  /// The same piece of the inputs, or of the outputs, of some consecutive ranks.
  struct Operand {
    uint8_t firstRank;
    uint8_t ranks;
    uint8_t piece;
  };

  /// Reduces the inputs as one pairwise tree, if there are several, and writes the result to all the outputs.
  struct Move {
    Operand inputs;
    Operand outputs;
  };

  uint64_t pieceBytes = 0;
  uint64_t end = UINT64_MAX;  ///< Pieces are cut off here.
  uint32_t count = 0;
  std::array<Move, kMaxDirectGpuRanks> moves{};

  [[nodiscard]] BRAID_PORTABLE uint64_t offsetOf(Operand operand) const { return operand.piece * pieceBytes; }
  [[nodiscard]] BRAID_PORTABLE uint64_t bytesOf(Move move) const {
    return std::min(end - std::min(offsetOf(move.inputs), end), pieceBytes);
  }
};

/// Takes only the collective, size and ranks from `shape`: any call can go zero copy, whatever was planned for it.
PeerRound resolveToPeerBuffers(const Shape& shape);

/// In place, an all-to-all's moves would overwrite blocks that peers have yet to read.
constexpr bool peerBuffersWorkInPlace(Collective kind) { return kind != Collective::allToAll; }

}  // namespace braid
