// The three moves of a step, as the worker warps of the Collective and SendRecv kernels run them. The workers know no
// algorithm: they see only the addresses that a control warp has left in shared memory (step_links.cuh).
#pragma once

#include "executor/cuda/device/reduce.cuh"
#include "executor/cuda/device/slot_run.cuh"
#include "executor/cuda/device/user_run.cuh"

namespace braid::gpu {

/// A slot, and the piece of a user's buffer that is copied to or from it, if any.
struct SlotPiece {
  Slot slot;
  std::byte* user;
  uint32_t bytes;
};

template <int kCapacity>
struct PieceList {
  std::array<SlotPiece, kCapacity> pieces;
  int count;
  uint32_t longest;  ///< No piece has more bytes.
};

/// A Combine, with addresses in place of ports and offsets.
struct CombineAddresses {
  PieceList<kMaxDirectGpuRanks> from;  ///< In the order of the reduction. The entry at `inputPlace` is unused.
  PieceList<kMaxDirectGpuRanks> to;
  std::byte* input;
  std::byte* output;  ///< Null if there is none.
  int bytes;
  int inputPlace;
  bool finishes;
  ScratchCopy scratchCopy;
};

/// The worker warps that share a step, and this warp's index among them.
struct WorkerWarps {
  int warp;
  int warps;
};

/// A plain float sum of aligned buffers under Simple, which is what large calls mostly are. With few blocks such a sum
/// is bound by the workers' instructions, so this one is unrolled for its count of sources, and tests little.
template <int kSources>
BRAID_DEVICE void sumAlignedOf(const CombineAddresses& move, const Reduction& how, WorkerWarps workers) {
  constexpr int kTiles = kSources == 2 ? 4 : 16 / kSources;
  constexpr int kTileBytes = SlotFormat<Protocol::simple>::kTileBytes;
  const int inputPlace = move.inputPlace;
  const int count = move.from.count;
  const Pack filler = negativeZeros(how);
  const int bytes = move.bytes;
#pragma unroll 1
  for (int first = workers.warp * kTiles * kTileBytes; first < bytes; first += workers.warps * kTiles * kTileBytes) {
    const auto at = static_cast<unsigned>(first + threadInWarp() * int{sizeof(Pack)});
    const int left = bytes - static_cast<int>(at);
    Operands<kSources, kTiles> packs;
#pragma unroll
    for (int source = 0; source < kSources; ++source) {
      const bool isInput = source == inputPlace;
      const auto* from =
          reinterpret_cast<const Pack*>((isInput ? move.input : move.from.pieces[source].slot.area) + at);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        packs[tile][source] = filler;
        if (source < count && left > tile * kTileBytes)
          packs[tile][source] = isInput ? __ldcs(from + tile * kWarp) : __ldcg(from + tile * kWarp);
      }
    }
    const Run<kTiles> sums = sumFloats<Protocol::simple>(packs, kSources, how);
    const auto storeAll = [&](std::byte* to, auto store) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (left > tile * kTileBytes) store(reinterpret_cast<Pack*>(to + at) + tile * kWarp, sums[tile]);
      }
    };
#pragma unroll 1
    for (int i = 0; i < move.to.count; ++i)
      storeAll(move.to.pieces[i].slot.area, [](Pack* to, Pack sum) { __stcg(to, sum); });
    if (move.output != nullptr) storeAll(move.output, [](Pack* to, Pack sum) { __stcs(to, sum); });
  }
}

BRAID_DEVICE void sumAligned(const CombineAddresses& move, const Reduction& how, WorkerWarps workers) {
  if (move.from.count == 2) return sumAlignedOf<2>(move, how, workers);
  move.from.count <= 4 ? sumAlignedOf<4>(move, how, workers) : sumAlignedOf<kMostSourcesAtOnce>(move, how, workers);
}

template <Protocol kProtocol>
class Mover {
 public:
  BRAID_DEVICE Mover(WorkerWarps workers, const Reduction& how, AbortCheck& abortCheck)
      : workers_(workers), how_(how), abortCheck_(abortCheck) {}

  template <int kCapacity>
  BRAID_DEVICE void spread(const PieceList<kCapacity>& list) const {
    forEachRun(list, workers_.warp, [&](const SlotPiece& piece, int tile) {
      auto packs = readRun<kProtocol, kInFlight>(piece.user, piece.bytes, tile);
      scaleInput(packs, how_);
      sendRun<kProtocol>(piece.slot, tile, bytesFrom(tile, piece.bytes), packs);
    });
  }

  template <int kCapacity>
  BRAID_DEVICE void collect(const PieceList<kCapacity>& list) const {
    // The runs are dealt from the last warp down, so that the same warps do not get the odd runs of every move.
    forEachRun(list, workers_.warps - 1 - workers_.warp, [&](const SlotPiece& piece, int tile) {
      Run<kInFlight> packs;
      if (receiveRun<kProtocol>(piece.slot, tile, bytesFrom(tile, piece.bytes), abortCheck_, packs))
        writeRun<kProtocol>(piece.user, piece.bytes, tile, packs);
    });
  }

  BRAID_DEVICE void combine(const CombineAddresses& move) const {
    const int sources = move.from.count;
    if (sources == 0) return;
    if (sources == 1) return forward(move);
    if constexpr (kProtocol == Protocol::simple) {
      if (isFloatSum(how_) && how_.factor == Factor::none && how_.divisor == 1 && sources <= kMostSourcesAtOnce &&
          isAligned<sizeof(Pack)>(move.input, move.bytes) && isAligned<sizeof(Pack)>(move.output, 0)) {
        return sumAligned(move, how_, workers_);
      }
    }
    if (!isFloatSum(how_) || sources > 4) return reduceTileByTile(move);
    sources == 2 ? sumFew<2>(move) : sumFew<4>(move);
  }

 private:
  using Format = SlotFormat<kProtocol>;
  /// How many 16-byte loads each thread keeps outstanding.
  static constexpr int kInFlight = kProtocol == Protocol::ll ? 2 : 8;

  static BRAID_DEVICE int bytesFrom(int tile, int bytes) { return bytes - tile * Format::kTilePayload; }

  /// Deals the runs of all pieces to the warps, so that small pieces move side by side.
  template <int kCapacity, class Copy>
  BRAID_DEVICE void forEachRun(const PieceList<kCapacity>& list, int firstRun, Copy copy) const {
    const int count = list.count;
    const int runs = static_cast<int>(ceilDiv<uint32_t>(list.longest, kInFlight * Format::kTilePayload));
    if (count == 0 || runs == 0) return;
    int index = 0;
    for (int run = firstRun;; run += workers_.warps) {
      for (; run >= runs; run -= runs) ++index;
      if (index >= count) return;
      const SlotPiece piece = list.pieces[index];
      if (bytesFrom(run * kInFlight, piece.bytes) > 0) copy(piece, run * kInFlight);
    }
  }

  /// Writes a combine's result to all its destinations.
  template <size_t kTiles>
  static BRAID_DEVICE void deliver(const CombineAddresses& move, int tile, const Run<kTiles>& packs) {
#pragma unroll 1
    for (int i = 0; i < move.to.count; ++i)
      sendRun<kProtocol>(move.to.pieces[i].slot, tile, bytesFrom(tile, move.bytes), packs);
    if (move.output != nullptr) writeRun<kProtocol>(move.output, move.bytes, tile, packs);
  }

  /// A combine with one source, which passes on its bits unchanged.
  BRAID_DEVICE void forward(const CombineAddresses& move) const {
    for (int tile = workers_.warp * kInFlight; bytesFrom(tile, move.bytes) > 0; tile += workers_.warps * kInFlight) {
      Run<kInFlight> packs;
      if (move.inputPlace == 0) {
        packs = readRun<kProtocol, kInFlight>(move.input, move.bytes, tile);
        scaleInput(packs, how_);
      } else if (!receiveRun<kProtocol>(move.from.pieces[0].slot, tile, bytesFrom(tile, move.bytes), abortCheck_,
                                        packs)) {
        return;
      }
      deliver(move, tile, packs);
    }
  }

  /// Loads the sources from `first` on. `readOwn()` gives the input, which takes its place among them. Returns false if
  /// the rank has stopped.
  template <size_t kSources, size_t kTiles, class ReadOwn>
  BRAID_DEVICE bool loadSources(const CombineAddresses& move, int first, int tile, ReadOwn readOwn,
                                Operands<kSources, kTiles>& packs) const {
    const int sources = move.from.count - first;
    const int inputPlace = move.inputPlace - first;
    const auto slotOf = [&](int source) { return move.from.pieces[first + source].slot; };
    const auto isLink = [&](int source) { return source < sources && source != inputPlace; };
    if (!receiveRuns<kProtocol>(slotOf, isLink, tile, bytesFrom(tile, move.bytes), abortCheck_, packs)) return false;
    const Run<kTiles> own = readOwn();
#pragma unroll
    for (int i = 0; i < int{kTiles}; ++i) {
#pragma unroll
      for (int source = 0; source < int{kSources}; ++source) {
        packs[i][source] = select(source == inputPlace, own[i], packs[i][source]);
      }
    }
    return true;
  }

  template <int kTiles>
  static BRAID_DEVICE Run<kTiles> readInput(const CombineAddresses& move, int tile) {
    return readRun<kProtocol, kTiles>(move.input, move.inputPlace >= 0 ? move.bytes : 0, tile);
  }

  /// A float sum of few sources, the common case. It takes several tiles at once, to keep as many loads in flight as
  /// the other moves do.
  template <int kSources>
  BRAID_DEVICE void sumFew(const CombineAddresses& move) const {
    constexpr int kTiles = std::max(kInFlight / kSources, 1);
    const Averaging averaging = Averaging::of(how_, move.finishes);
    for (int tile = workers_.warp * kTiles; bytesFrom(tile, move.bytes) > 0; tile += workers_.warps * kTiles) {
      // Whatever may wait for its loads comes second. A flag poll always does, and so does reading an unaligned input.
      Run<kTiles> own;
      if constexpr (Format::kFlagged) own = readInput<kTiles>(move, tile);
      const auto readOwn = [&] {
        if constexpr (!Format::kFlagged) own = readInput<kTiles>(move, tile);
        scaleInput(own, how_);
        return own;
      };
      Operands<kSources, kTiles> packs;
      if (!loadSources(move, 0, tile, readOwn, packs)) return;
      deliver(move, tile, sumFloats<kProtocol>(packs, move.from.count, how_, averaging));
    }
  }

  BRAID_DEVICE void reduceTileByTile(const CombineAddresses& move) const {
    for (int tile = workers_.warp; bytesFrom(tile, move.bytes) > 0; tile += workers_.warps) {
      Run<1> own = readInput<1>(move, tile);
      scaleInput(own, how_);
      bool arrived = true;
      const Pack result = reduceAny<Format::kPackBytes>(move.from.count, move.finishes, how_, [&](int first) {
        Operands<kMostSourcesAtOnce, 1> packs;
        arrived &= loadSources(move, first, tile, [&] { return own; }, packs);
        return packs[0];
      });
      if (!arrived) return;
      deliver(move, tile, Run<1>{result});
    }
  }

  WorkerWarps workers_;
  const Reduction& how_;
  AbortCheck& abortCheck_;
};

}  // namespace braid::gpu
