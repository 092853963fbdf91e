#include "algorithm/resolve.hpp"

#include <bit>

#include "algorithm/algorithms.hpp"

namespace braid {
namespace {

/// A whole number of the GPU's tiles, so that no warp's access straddles two ranks' slices.
constexpr uint64_t kSliceAlignment = 512;

/// A direct algorithm's ports are ranks.
uint32_t ranksOf(const Ports& ports) { return ((1U << ports.count) - 1) << ports.first; }

PeerRound::Operand pieceAt(int rank, uint64_t piece) {
  return {static_cast<uint8_t>(rank), 1, static_cast<uint8_t>(piece)};
}

/// Whether what `sender` spreads to `receiver` goes straight to its output, with no combine between.
bool isPlainCopy(const Pieces& spread, int sender, const Pieces& collect, int receiver) {
  return reaches(spread.ports, receiver) && reaches(collect.ports, sender) && spread.ports.route == collect.ports.route;
}

/// Replaces each link of the rank's combine with the buffer at the link's far end.
PeerRound::Move resolveCombine(const Shape& shape, const Combine& combine) {
  PeerRound::Move move{pieceAt(shape.rank, combine.input), {}};
  if (const Ports& from = combine.from; from.count > 0) {
    const bool readsOwn = combine.input != kNowhere;
    move.inputs =
        pieceAt(from.first, readsOwn ? combine.input : offsetFor(roundInPieces(shape, from.first).spread, shape.rank));
    move.inputs.ranks = from.count;
  }
  for (int rank = 0; rank < shape.ranks; ++rank) {
    uint64_t piece = rank == shape.rank ? combine.output : kNowhere;
    if (rank != shape.rank && reaches(combine.to, rank)) {
      if (const Pieces collect = roundInPieces(shape, rank).collect; collect.bytes > 0)
        piece = offsetFor(collect, shape.rank);
    }
    if (piece == kNowhere) continue;
    if (move.outputs.ranks == 0) move.outputs = pieceAt(rank, piece);
    move.outputs.ranks = rank + 1 - move.outputs.firstRank;
  }
  return move;
}

}  // namespace

Step roundInPieces(Shape shape, int rank) {
  shape.rank = rank;
  shape.chunk = 1;
  shape.bytes = partsPerRound(shape.algorithm, shape.collective, {shape.ranks});
  return firstRound(shape);
}

SlotRound resolveToSlots(const Shape& shape, int64_t distance) {
  const auto [spread, combine, collect] = firstRound(shape);
  const CommSize commSize{shape.ranks};
  const auto parts = static_cast<uint32_t>(partsPerRound(shape.algorithm, shape.collective, commSize));
  const bool hasSecondShot = hopCount(shape.algorithm, shape.collective, commSize).all > 1;
  // Whether what the first shot brings goes to the combine, and not straight to the output.
  const bool combinesPieces = hasSecondShot || combine.from.count > 1;
  // A plain copy of the rank's own piece is left out if that is in place already.
  const bool readsOwn = combine.input != kNowhere && (combinesPieces || combine.input != combine.output + distance);

  const auto shot = [own = 1U << shape.rank](const Ports& to, const Ports& from, bool copiesOwn) {
    const uint32_t receivers = ranksOf(to) & ~own;
    const uint32_t senders = ranksOf(from) & ~own;
    return SlotRound::Shot{receivers | senders << kMaxDirectGpuRanks, receivers | (copiesOwn ? own : 0),
                           senders | (copiesOwn ? own : 0), to.count > 0 ? to.route : from.route};
  };
  // A spread or collect locates every rank's piece. Without one, only the combine uses that buffer.
  const auto buffer = [](const Pieces& pieces, uint64_t ownOffset) {
    if (pieces.ports.count > 0) return SlotRound::Buffer{pieces.offset, pieces.stride};
    return SlotRound::Buffer{ownOffset != kNowhere ? ownOffset : 0};
  };

  SlotRound round{.input = buffer(spread, combine.input),
                  .output = buffer(collect, combine.output),
                  .bytes = shape.bytes,
                  .chunk = shape.chunk,
                  .ownerStride = hasSecondShot ? shape.chunk : 0,
                  .roundBytes = shape.chunk * parts,
                  .own = static_cast<uint32_t>(shape.rank),
                  .hasSecondShot = hasSecondShot};
  // A one-shot broadcast or all-gather has no spread: its combine copies the input to the peers and to the output.
  round.shots[0] = shot(hasSecondShot || spread.ports.count > 0 ? spread.ports : combine.to,
                        combinesPieces ? combine.from : collect.ports, readsOwn);
  if (hasSecondShot) round.shots[1] = shot(combine.to, collect.ports, combine.output != kNowhere);
  // A two-shot reduce sends its result to all, but only the root reads it.
  if (collect.bytes == 0) round.shots[1].receives = 0;
  if (combinesPieces) {
    round.sources = std::popcount(round.shots[0].receives);
    round.firstSource = std::countr_zero(round.shots[0].receives);
  }
  return round;
}

PeerRound resolveToPeerBuffers(const Shape& shape) {
  // Where there is a choice, two-shot gives each rank a slice to work on, so that no byte is read twice.
  const bool isSliced = TwoShot::serves(shape.collective);
  Shape direct = shape;
  direct.algorithm = isSliced ? TwoShot::kId : OneShot::kId;
  PeerRound round{.pieceBytes = shape.bytes};
  if (isSliced) round = {roundUp(ceilDiv<uint64_t>(shape.bytes, shape.ranks), kSliceAlignment), shape.bytes};

  const int rank = shape.rank;
  const Step own = roundInPieces(direct, rank);
  if (own.combine.bytes > 0) round.moves[round.count++] = resolveCombine(direct, own.combine);
  // Each rank starts with its own successor, so that no rank is everyone's source at once.
  for (int ahead = 1; ahead < shape.ranks && !isSliced; ++ahead) {
    const int peer = (rank + ahead) % shape.ranks;
    const Step other = roundInPieces(direct, peer);
    // Of a copy's two ends, the one with fewer peers does the work, so that a root does not do it all. On a tie the
    // receiver does, since reading a peer's memory needs no fence.
    if (isPlainCopy(other.spread, peer, own.collect, rank) && own.collect.ports.count <= other.spread.ports.count) {
      round.moves[round.count++] = {pieceAt(peer, offsetFor(other.spread, rank)),
                                    pieceAt(rank, offsetFor(own.collect, peer))};
    }
    if (isPlainCopy(own.spread, rank, other.collect, peer) && own.spread.ports.count < other.collect.ports.count) {
      round.moves[round.count++] = {pieceAt(rank, offsetFor(own.spread, peer)),
                                    pieceAt(peer, offsetFor(other.collect, rank))};
    }
  }
  return round;
}

}  // namespace braid
