#include "algorithm/verifier.hpp"

#include <algorithm>
#include <bit>
#include <bitset>
#include <random>
#include <unordered_map>
#include <utility>

#include "algorithm/buffers.hpp"
#include "base/error.hpp"

namespace braid {
namespace {

/// The reduction of the input byte at `offset` over the ranks in `from`.
struct Symbol {
  std::bitset<VerifierOptions::kMaxRanks> from;
  uint64_t offset = kNowhere;
  bool finished = false;

  bool operator==(const Symbol&) const = default;
};
using Symbols = std::vector<Symbol>;

struct Range {
  uint64_t begin;
  uint64_t end;
  int move;
  bool written;
};

/// One rank's buffers for one call, as places in one array so that in-place calls alias.
struct Memory {
  Shape shape;
  bool takesPart = true;
  Symbols cells;
  uint64_t inputStart = 0;
  uint64_t inputBytes = 0;
  uint64_t outputStart = 0;
  uint64_t outputBytes = 0;
  uint64_t scratchStart = 0;  ///< A chunk for each channel.
};

Memory prepare(const SymbolicCall& call, int rank) {
  Memory memory{.shape = call.shape};
  Shape& shape = memory.shape;
  shape.rank = rank;
  if (isTransfer(shape.collective) && rank != call.sender) {
    memory.takesPart = rank == shape.root;
    shape.collective = Collective::receive;
    shape.root = call.sender;
  }
  if (!memory.takesPart) return memory;
  const Blocks blocks = blocksOf(shape.collective, shape.ranks, rank == shape.root);
  memory.inputBytes = blocks.input * shape.bytes;
  memory.outputBytes = blocks.output * shape.bytes;
  if (!call.inPlace || blocks.input == 0 || blocks.output == 0) {
    memory.outputStart = memory.inputBytes;
  } else if (blocks.input != blocks.output) {
    (blocks.input < blocks.output ? memory.inputStart : memory.outputStart) = rank * shape.bytes;
  }
  memory.scratchStart = std::max(memory.inputStart + memory.inputBytes, memory.outputStart + memory.outputBytes);
  memory.cells.resize(memory.scratchStart + (usesScratch(shape.algorithm) ? shape.channels * shape.chunk : 0));
  for (uint64_t i = 0; i < memory.inputBytes; ++i) {
    memory.cells[memory.inputStart + i].from.set(rank);
    memory.cells[memory.inputStart + i].offset = i;
  }
  return memory;
}

Symbol expectedOutput(const Shape& shape, uint64_t offset) {
  const Collective kind = shape.collective;
  const bool takesOwnBlock =
      kind == Collective::reduceScatter || kind == Collective::scatter || kind == Collective::allToAll;
  Symbol symbol{.offset = (takesOwnBlock ? shape.rank * shape.bytes : 0) + offset % shape.bytes,
                .finished = reduces(kind)};
  if (reduces(kind)) {
    symbol.from = ~symbol.from >> (symbol.from.size() - shape.ranks);
  } else {
    const bool fromRoot = kind == Collective::broadcast || kind == Collective::scatter || kind == Collective::receive;
    symbol.from.set(fromRoot ? shape.root : offset / shape.bytes);
  }
  return symbol;
}

/// Whether the two sets of ranks are sibling subtrees of the pairwise tree.
bool areSiblings(const Symbol& one, const Symbol& other, int ranks) {
  const auto both = one.from | other.from;
  int first = 0;
  while (first < ranks && !both[first]) ++first;
  const auto half = static_cast<int>((one.from[first] ? one : other).from.count());
  if (!std::has_single_bit(unsigned(half)) || first % (2 * half) != 0) return false;
  const auto run = [&](int count) { return ~decltype(both)() >> (both.size() - count) << first; };
  return (one.from == run(half) || other.from == run(half)) && both == run(std::min(2 * half, ranks - first));
}

class Simulation {
 public:
  Simulation(const Wiring& wiring, const std::vector<SymbolicCall>& calls, const VerifierOptions& options)
      : wiring_(wiring), calls_(calls), options_(options), memory_(calls.size()) {
    int channels = 0;
    for (size_t call = 0; call < calls.size(); ++call) {
      channels = std::max<int>(channels, calls[call].shape.channels);
      for (int rank = 0; rank < wiring.ranks(); ++rank) memory_[call].push_back(prepare(calls[call], rank));
    }
    for (int rank = 0; rank < wiring.ranks(); ++rank) {
      for (int channel = 0; channel < channels; ++channel) workers_.push_back({.rank = rank, .channel = channel});
    }
  }

  void run() {
    std::mt19937_64 random(options_.seed);
    while (!workers_.empty()) {
      std::ranges::shuffle(workers_, random);
      bool progressed = false;
      for (Worker& worker : workers_) {
        // Uneven bursts let some lanes run as far ahead as their links allow.
        for (uint64_t burst = 1 + random() % 8; burst > 0 && advance(worker, random()); --burst) progressed = true;
      }
      if (!progressed) flaw(workers_.front(), "deadlock");
      std::erase_if(workers_, [&](const Worker& worker) { return worker.call == calls_.size(); });
    }
    checkResults();
  }

 private:
  /// One channel of one rank. Its lanes all finish a call before any starts the next.
  struct Worker {
    int rank;
    int channel;
    size_t call = 0;
    int lane = 0;
    std::array<uint64_t, kMaxLanes> next{};
  };

  struct Slot {
    size_t call;
    Symbols symbols;
  };

  struct Link {
    std::vector<Slot> slots;
    /// For each direction: the call and the lane that used it last.
    std::array<std::pair<size_t, int>, 2> user{{{SIZE_MAX, 0}, {SIZE_MAX, 0}}};
  };

  [[noreturn]] void flaw(const Worker& worker, std::string_view what) const {
    const Shape& shape = calls_[worker.call].shape;
    fail(ncclInternalError, "{}: call {} ({} by {}), rank {} of {}, channel {}, lane {}, step {}", what, worker.call,
         nameOf(shape.collective), nameOf(shape.algorithm), worker.rank, shape.ranks, worker.channel, worker.lane,
         worker.next[worker.lane]);
  }

  bool advance(Worker& worker, uint64_t firstLane) {
    if (worker.call == calls_.size()) return false;
    const Memory& memory = memory_[worker.call][worker.rank];
    const bool idle = !memory.takesPart || worker.channel >= memory.shape.channels;
    const int lanes = laneCount(memory.shape.algorithm);
    bool finished = true;
    for (int i = 0; i < lanes && !idle; ++i) {
      worker.lane = static_cast<int>((firstLane % lanes + i) % lanes);
      uint64_t& index = worker.next[worker.lane];
      if (index == stepCount(memory.shape)) continue;
      finished = false;
      const Step step = options_.stepAt(memory.shape, wiring_.topo(worker.rank, worker.channel),
                                        {worker.channel, worker.lane, index});
      if (!isReady(worker, step)) continue;
      execute(worker, step);
      ++index;
      return true;
    }
    if (finished) worker = {.rank = worker.rank, .channel = worker.channel, .call = worker.call + 1};
    return finished;
  }

  /// Null for the rank's own port.
  Link* link(const Worker& worker, const Ports& ports, int i, Direction direction) {
    if (isOwnPort(ports, i, worker.rank)) return nullptr;
    const Terminal near{worker.rank, worker.channel, ports.route, ports.first + i};
    const bool exists = near.port >= 0 && near.port < Wiring::portCount(near.route, wiring_.ranks());
    const auto far = exists ? wiring_.farEnd(near, direction) : std::nullopt;
    if (!far) flaw(worker, "a move names a port with no link");
    const Terminal& receiver = direction == Direction::in ? near : *far;
    const uint64_t key = (uint64_t(receiver.rank) << 40) | (uint64_t(receiver.port) << 20) |
                         (uint64_t(receiver.channel) << 8) | indexOf(receiver.route);
    Link& found = links_[key];
    auto& user = found.user[indexOf(direction)];
    if (user.first == worker.call && user.second != worker.lane) flaw(worker, "two lanes share a link");
    user = {worker.call, worker.lane};
    return &found;
  }

  bool isReady(const Worker& worker, const Step& step) {
    const auto all = [&](const Ports& ports, Direction direction) {
      for (int i = 0; i < ports.count; ++i) {
        const Link* found = link(worker, ports, i, direction);
        const int blockedAt = direction == Direction::in ? 0 : options_.slotsPerLink;
        if (found != nullptr && std::ssize(found->slots) == blockedAt) return false;
      }
      return true;
    };
    return all(step.combine.from, Direction::in) && all(step.collect.ports, Direction::in) &&
           all(step.spread.ports, Direction::out) && all(step.combine.to, Direction::out);
  }

  void checkPorts(const Worker& worker, const Step& step) const {
    const auto overlap = [](const Ports& left, const Ports& right) {
      return left.route == right.route &&
             std::max(left.first, right.first) < std::min(left.first + left.count, right.first + right.count);
    };
    if (overlap(step.spread.ports, step.combine.to) || overlap(step.combine.from, step.collect.ports)) {
      flaw(worker, "a step uses a link twice");
    }
    for (const Ports& ports : {step.spread.ports, step.combine.to}) {
      if (ports.route == Route::fan && ports.count != wiring_.ranks()) flaw(worker, "a fan leaves out a peer");
    }
    if (step.spread.ports.route == Route::fan && step.spread.stride != 0) flaw(worker, "a fan carries unlike pieces");
  }

  void execute(const Worker& worker, const Step& step) {
    checkPorts(worker, step);
    touched_.clear();
    for (int i = 0; i < step.spread.ports.count; ++i) {
      if (Link* to = link(worker, step.spread.ports, i, Direction::out)) {
        push(worker, *to, readInput(worker, step.spread.offsetOf(i), step.spread.bytesOf(i), 0));
      }
    }
    combine(worker, step.combine);
    for (int i = 0; i < step.collect.ports.count; ++i) {
      if (Link* from = link(worker, step.collect.ports, i, Direction::in)) {
        writeOutput(worker, step.collect.offsetOf(i), pop(worker, *from, step.collect.bytesOf(i)), 2);
      }
    }
    for (const Range& write : touched_) {
      if (!write.written) continue;
      for (const Range& other : touched_) {
        if (write.move != other.move && std::max(write.begin, other.begin) < std::min(write.end, other.end)) {
          flaw(worker, "two moves of a step race on a buffer");
        }
      }
    }
  }

  void combine(const Worker& worker, const Combine& move) {
    const Shape& shape = calls_[worker.call].shape;
    Symbols result(move.bytes);
    for (int source = 0; source < move.sources(worker.rank); ++source) {
      const bool isInput = source == move.inputPlace(worker.rank);
      Link* from = isInput ? nullptr : link(worker, move.from, source, Direction::in);
      if (!isInput && from == nullptr) flaw(worker, "a combine names its own port but no input");
      const Symbols terms = isInput
                                ? readInput(worker, move.input, move.bytes, 1, move.scratchCopy == ScratchCopy::load)
                                : pop(worker, *from, move.bytes);
      if (source == 0) result = terms;
      for (size_t i = 0; source > 0 && i < terms.size(); ++i) {
        if (terms[i].offset != result[i].offset) flaw(worker, "unrelated elements are combined");
        if ((terms[i].from & result[i].from).any()) flaw(worker, "a contribution is counted twice");
        if (terms[i].finished || result[i].finished) flaw(worker, "a finished result is combined further");
        if (i == 0 && usesScratch(shape.algorithm) && !areSiblings(terms[i], result[i], shape.ranks)) {
          flaw(worker, "a sum leaves the pairwise tree");
        }
        result[i].from |= terms[i].from;
      }
    }
    for (size_t i = 0; move.finishes && i < result.size(); ++i) {
      if (std::exchange(result[i].finished, true)) flaw(worker, "a result is finished twice");
    }
    if (move.output != kNowhere) writeOutput(worker, move.output, result, 1, move.scratchCopy == ScratchCopy::store);
    for (int i = 0; i < move.to.count; ++i) {
      if (Link* to = link(worker, move.to, i, Direction::out)) push(worker, *to, result);
    }
  }

  void push(const Worker& worker, Link& to, Symbols symbols) const {
    if (symbols.size() > calls_[worker.call].shape.chunk) flaw(worker, "a slot overflows");
    to.slots.push_back({worker.call, std::move(symbols)});
  }

  Symbols pop(const Worker& worker, Link& from, uint32_t bytes) const {
    Slot slot = std::move(from.slots.front());
    from.slots.erase(from.slots.begin());
    if (slot.call != worker.call) flaw(worker, "a slot of another call arrives");
    if (slot.symbols.size() < bytes) flaw(worker, "a move reads more than was sent");
    slot.symbols.resize(bytes);
    return slot.symbols;
  }

  /// Where in the cells a move's bytes start. A staged call reaches the user's buffers only if it `stages`.
  uint64_t locate(const Worker& worker, const Range& range, bool stages) {
    const Memory& memory = memory_[worker.call][worker.rank];
    uint64_t start = range.written ? memory.outputStart : memory.inputStart;
    if (usesScratch(memory.shape.algorithm) && !stages) {
      if (range.end > memory.shape.chunk) flaw(worker, "a move leaves the scratch");
      start = memory.scratchStart + uint64_t{memory.shape.chunk} * worker.channel;
    } else if (range.end > (range.written ? memory.outputBytes : memory.inputBytes)) {
      flaw(worker, range.written ? "a move writes outside the output" : "a move reads outside the input");
    }
    touched_.push_back({start + range.begin, start + range.end, range.move, range.written});
    return start + range.begin;
  }

  Symbols readInput(const Worker& worker, uint64_t offset, uint32_t bytes, int move, bool stages = false) {
    if (bytes == 0) return {};
    const Symbol* first =
        &memory_[worker.call][worker.rank].cells[locate(worker, {offset, offset + bytes, move, false}, stages)];
    return {first, first + bytes};
  }

  void writeOutput(const Worker& worker, uint64_t offset, const Symbols& symbols, int move, bool stages = false) {
    if (symbols.empty()) return;
    const uint64_t begin = locate(worker, {offset, offset + symbols.size(), move, true}, stages);
    std::ranges::copy(symbols, &memory_[worker.call][worker.rank].cells[begin]);
  }

  void checkResults() const {
    for (size_t call = 0; call < calls_.size(); ++call) {
      for (const Memory& memory : memory_[call]) {
        for (uint64_t offset = 0; offset < memory.outputBytes; ++offset) {
          if (memory.cells[memory.outputStart + offset] == expectedOutput(memory.shape, offset)) continue;
          flaw({.rank = memory.shape.rank, .channel = 0, .call = call}, text("wrong output at offset {}", offset));
        }
      }
    }
    for (const auto& [key, link] : links_) {
      if (!link.slots.empty()) fail(ncclInternalError, "call {} leaves a slot in a link", link.slots.front().call);
    }
  }

  const Wiring& wiring_;
  const std::vector<SymbolicCall>& calls_;
  const VerifierOptions& options_;
  std::vector<std::vector<Memory>> memory_;
  std::vector<Worker> workers_;
  std::unordered_map<uint64_t, Link> links_;
  std::vector<Range> touched_;
};

}  // namespace

void verify(const Wiring& wiring, const std::vector<SymbolicCall>& calls, const VerifierOptions& options) {
  if (wiring.ranks() > VerifierOptions::kMaxRanks) {
    fail(ncclInvalidArgument, "the verifier takes at most {} ranks", VerifierOptions::kMaxRanks);
  }
  Simulation(wiring, calls, options).run();
}

}  // namespace braid
