// The three moves of a step, as the data warps run them. They see only addresses, which a control warp has staged.
#pragma once

#include "executor/cuda/device/user_run.cuh"

namespace braid::gpu {

template <int kCapacity>
struct EndList {
  std::array<End, kCapacity> ends;
  int count;
  uint32_t longest;  ///< No piece has more bytes.
};

struct StagedCombine {
  EndList<kMaxDirectGpuRanks> from;  ///< In the order of the reduction; the input's place in it is unused.
  EndList<kMaxDirectGpuRanks> to;
  std::byte* input;
  std::byte* output;  ///< Null if there is none.
  int bytes;
  int inputPlace;
  bool finishes;

  ScratchCopy scratchCopy;
};

/// The data warps that share a step.
struct WorkerWarps {
  int warp;
  int warps;
};

/// `kInFlight` is how many 16-byte loads each thread keeps outstanding.
template <Protocol kProtocol, int kInFlight>
class Mover {
 public:
  BRAID_DEVICE Mover(WorkerWarps workers, const Reduction& how, AbortCheck& abortCheck)
      : workers_(workers), how_(how), abortCheck_(abortCheck) {}

  template <int kCapacity>
  BRAID_DEVICE void spread(const EndList<kCapacity>& list) const {
    forEachRun(list, workers_.warp, [&](const End& end, int tile) { spreadRun<kInFlight>(end, tile); });
  }

  template <int kCapacity>
  BRAID_DEVICE void collect(const EndList<kCapacity>& list) const {
    // From the other end of the crew, so that the same warps do not get the odd runs of every move.
    forEachRun(list, workers_.warps - 1 - workers_.warp,
               [&](const End& end, int tile) { collectTiles<kInFlight>(end, tile); });
  }

  BRAID_DEVICE void combine(const StagedCombine& move) const {
    const int sources = move.from.count;
    if (sources == 0) return;
    if (sources == 1) return forward<kInFlight>(move);
    withElement(how_.dataType(), [&]<class Element>(Element) {
      if constexpr (std::is_same_v<typename Element::Wide, float> && sizeof(typename Element::Stored) > 1) {
        if (how_.fold == Fold::sum && sources == 2) return sumFew<Element, 2>(move);
        if (how_.fold == Fold::sum && sources <= 4) return sumFew<Element, 4>(move);
      }
      reduceAny<Element>(move);
    });
  }

 private:
  using Format = SlotFormat<kProtocol>;
  static constexpr int kPackBytes = Format::kPackBytes;
  /// More sources than this take a second pass, which keeps the tree pairwise up to twice as many.
  static constexpr int kWidest = 8;
  static_assert(2 * kWidest >= kMaxDirectGpuRanks);

  static constexpr BRAID_PORTABLE int tilesAtOnce(int sources) { return std::max(kInFlight / sources, 1); }

  /// Deals runs of tiles from all pieces to the warps, so that small pieces move side by side.
  template <int kCapacity, class Copy>
  BRAID_DEVICE void forEachRun(const EndList<kCapacity>& list, int firstRun, Copy copy) const {
    const int count = list.count;
    const int runs = static_cast<int>(ceilDiv<uint32_t>(list.longest, kInFlight * Format::kTilePayload));
    if (count == 0 || runs == 0) return;
    int piece = 0;
    for (int run = firstRun;; run += workers_.warps) {
      for (; run >= runs; run -= runs) ++piece;
      if (piece >= count) return;
      const End end = list.ends[piece];
      const int first = run * kInFlight;
      if (first * Format::kTilePayload < static_cast<int>(end.bytes)) copy(end, first);
    }
  }

  template <size_t kTiles>
  BRAID_DEVICE void scale(std::array<Pack, kTiles>& packs) const {
    if (how_.factor == Factor::none) return;
#pragma unroll
    for (Pack& pack : packs) pack = scaled(pack, how_);
  }

  template <size_t kTiles>
  static BRAID_DEVICE void send(const End& end, int bytes, int tile, const std::array<Pack, kTiles>& packs) {
    if constexpr (kProtocol == Protocol::ll128) __syncwarp();
#pragma unroll
    for (int i = 0; i < int{kTiles}; ++i) {
      if (Format::hasLine(tile + i, bytes)) Format::store(end, tile + i, packs[i]);
    }
  }

  /// Fills `packs[tile][source]` from the sources that `wanted` accepts. Returns false if the rank has stopped.
  template <size_t kTiles, size_t kSources, class Wanted>
  BRAID_DEVICE bool receive(const End* ends, Wanted wanted, int bytes, int tile,
                            std::array<std::array<Pack, kSources>, kTiles>& packs) const {
    const auto forEachLine = [&](auto visit) {
#pragma unroll
      for (int source = 0; source < int{kSources}; ++source) {
#pragma unroll
        for (int i = 0; i < int{kTiles}; ++i) {
          if (wanted(source) && Format::hasLine(tile + i, bytes)) visit(packs[i][source], ends[source], tile + i);
        }
      }
    };
    if constexpr (kProtocol == Protocol::ll128) __syncwarp();
    const bool arrived = Format::await(abortCheck_, LineWait::kAnySender, [&] {
      bool full = true;
      forEachLine([](Pack& line, const End& end, int at) { line = Format::load(end.slot, at); });
      forEachLine([&](const Pack& line, const End& end, int) { full &= Format::isFull(line, end.sequence); });
      return full;
    });
#pragma unroll
    for (auto& row : packs) {
#pragma unroll
      for (Pack& line : row) line = Format::packIn(line);
    }
    return arrived;
  }

  template <size_t kTiles>
  BRAID_DEVICE bool receiveOne(const End& end, int bytes, int tile, std::array<Pack, kTiles>& packs) const {
    std::array<std::array<Pack, 1>, kTiles> received{};
    const bool arrived = receive(&end, [](int) { return true; }, bytes, tile, received);
#pragma unroll
    for (size_t i = 0; i < kTiles; ++i) packs[i] = received[i][0];
    return arrived;
  }

  template <size_t kTiles>
  static BRAID_DEVICE void deliver(const StagedCombine& move, int tile, const std::array<Pack, kTiles>& packs) {
#pragma unroll 1
    for (int i = 0; i < move.to.count; ++i) send(End{move.to.ends[i]}, move.bytes, tile, packs);
    if (move.output != nullptr) writeRun<kProtocol>(move.output, move.bytes, tile, packs);
  }

  template <int kTiles>
  BRAID_DEVICE void spreadRun(const End& end, int tile) const {
    auto packs = readRun<kProtocol, kTiles>(end.user, end.bytes, tile);
    scale(packs);
    send(end, end.bytes, tile, packs);
  }

  template <int kTiles>
  BRAID_DEVICE void collectTiles(const End& end, int tile) const {
    std::array<Pack, kTiles> packs;
    if (receiveOne(end, end.bytes, tile, packs)) writeRun<kProtocol>(end.user, end.bytes, tile, packs);
  }

  /// A combine with one source, which passes on its bits unchanged.
  template <int kTiles>
  BRAID_DEVICE void forward(const StagedCombine& move) const {
    for (int tile = workers_.warp * kTiles; tile * Format::kTilePayload < move.bytes; tile += workers_.warps * kTiles) {
      std::array<Pack, kTiles> packs;
      if (move.inputPlace == 0) {
        packs = readRun<kProtocol, kTiles>(move.input, move.bytes, tile);
        scale(packs);
      } else if (!receiveOne(End{move.from.ends[0]}, move.bytes, tile, packs)) {
        return;
      }
      deliver(move, tile, packs);
    }
  }

  /// Receives the sources from `first` on, with the input in its place among them.
  template <size_t kTiles, size_t kSources>
  BRAID_DEVICE bool gather(const StagedCombine& move, int first, int tile,
                           std::array<std::array<Pack, kSources>, kTiles>& packs) const {
    const int sources = move.from.count - first;
    const int inputPlace = move.inputPlace - first;
    const bool hasInput = inputPlace >= 0 && inputPlace < int{kSources};
    const auto readOwn = [&] { return readRun<kProtocol, kTiles>(move.input, hasInput ? move.bytes : 0, tile); };
    const auto isLink = [&](int source) { return source < sources && source != inputPlace; };
    // Whichever may wait for its loads comes second.
    std::array<Pack, kTiles> own;
    if constexpr (Format::kFlagged) own = readOwn();
    if (!receive(&move.from.ends[first], isLink, move.bytes, tile, packs)) return false;
    if constexpr (!Format::kFlagged) own = readOwn();
    scale(own);
#pragma unroll
    for (int i = 0; i < int{kTiles}; ++i) {
#pragma unroll
      for (int source = 0; source < int{kSources}; ++source) {
        packs[i][source] = select(source == inputPlace, own[i], packs[i][source]);
      }
    }
    return true;
  }

  /// Sums of few sources, the common case, with as many loads in flight as the others have.
  template <class Element, int kSources>
  BRAID_DEVICE void sumFew(const StagedCombine& move) const {
    using Packs = PackMath<Element, kPackBytes>;
    constexpr int kTiles = tilesAtOnce(kSources);
    const auto headroom = Arithmetic<Element>::headroom(how_);
    for (int tile = workers_.warp * kTiles; tile * Format::kTilePayload < move.bytes; tile += workers_.warps * kTiles) {
      std::array<std::array<Pack, kSources>, kTiles> packs{};
      if (!gather(move, 0, tile, packs)) return;
      std::array<Pack, kTiles> sums;
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const int sources = kSources == 2 ? 2 : move.from.count;
        sums[i] = Packs::finish(Packs::template fold<Fold::sum>(packs[i], sources, headroom, how_), move.finishes,
                                headroom, how_);
      }
      deliver(move, tile, sums);
    }
  }

  template <class Element>
  BRAID_DEVICE void reduceAny(const StagedCombine& move) const {
    using Packs = PackMath<Element, kPackBytes>;
    const auto headroom = Arithmetic<Element>::headroom(how_);
    for (int tile = workers_.warp; tile * Format::kTilePayload < move.bytes; tile += workers_.warps) {
      typename Packs::Values total{};
#pragma unroll 1
      for (int first = 0; first < move.from.count; first += kWidest) {
        std::array<std::array<Pack, kWidest>, 1> packs{};
        if (!gather(move, first, tile, packs)) return;
        Packs::foldInto(total, first == 0, packs[0], move.from.count - first, headroom, how_);
      }
      deliver(move, tile, std::array{Packs::finish(total, move.finishes, headroom, how_)});
    }
  }

  WorkerWarps workers_;
  const Reduction& how_;
  AbortCheck& abortCheck_;
};

}  // namespace braid::gpu
