#include "algorithm/verifier/verifier.hpp"

#include <algorithm>
#include <bit>
#include <bitset>
#include <list>
#include <map>
#include <random>
#include <unordered_map>
#include <utility>

#include "algorithm/buffers.hpp"
#include "algorithm/verifier/happens_before.hpp"
#include "algorithm/verifier/symbolic_lanes.hpp"
#include "base/error.hpp"

namespace braid {
namespace {

using symbolic::Moves;
using symbolic::Operand;

/// The reduction of the input byte at `offset` over the ranks in `from`.
struct Symbol {
  std::bitset<VerifierOptions::kMaxRanks> from;
  uint64_t offset = kNowhere;
  bool finished = false;

  bool operator==(const Symbol&) const = default;
};
using Symbols = std::vector<Symbol>;

/// One rank's buffers for one call, as places in one array so that in-place calls alias.
struct Memory {
  Shape shape;
  bool takesPart = true;
  Symbols cells;
  uint64_t inputStart = 0;
  uint64_t inputBytes = 0;
  uint64_t outputStart = 0;
  uint64_t outputBytes = 0;
  uint64_t scratchStart = 0;
  uint64_t scratchBytes = 0;  ///< For each channel.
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
  memory.scratchBytes = scratchBytesOf(shape);
  memory.cells.resize(memory.scratchStart + shape.channels * memory.scratchBytes);
  for (uint64_t i = 0; i < memory.inputBytes; ++i) {
    memory.cells[memory.inputStart + i].from.set(rank);
    memory.cells[memory.inputStart + i].offset = i;
  }
  return memory;
}

/// What each collective means, stated apart from every algorithm.
Symbol expectedOutput(const Shape& shape, uint64_t offset) {
  const Collective kind = shape.collective;
  const bool takesOwnBlock =
      kind == Collective::reduceScatter || kind == Collective::scatter || kind == Collective::allToAll;
  Symbol symbol{.offset = (takesOwnBlock ? shape.rank * shape.bytes : 0) + offset % shape.bytes,
                .finished = reduces(kind) && shape.ranks > 1};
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
      : wiring_(wiring), calls_(calls), options_(options), memory_(calls.size()), order_(wiring.ranks()) {
    int channels = 0;
    for (size_t call = 0; call < calls.size(); ++call) {
      channels = std::max<int>(channels, calls[call].shape.channels);
      multicastBytes_ = std::max(multicastBytes_, size_t{kMulticastSlots} * wiring.ranks() * calls[call].shape.chunk);
      usesArenas_ |= calls[call].forms.front() == Form::multicastInHosts;
      for (int rank = 0; rank < wiring.ranks(); ++rank) memory_[call].push_back(prepare(calls[call], rank));
    }
    for (int i = 0; i < wiring.ranks() * channels; ++i) workers_.push_back(workerAt(i / channels, i % channels, 0));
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
  struct Cursor {
    symbolic::Lane lane;
    uint64_t next = 0;
    std::optional<Moves> moves;  ///< The next step's, once they have been computed.
  };

  /// One channel of one rank. Its lanes all finish a call before any starts the next.
  struct Worker {
    int rank;
    int channel;
    size_t call;
    std::vector<Cursor> cursors;
    size_t lane = 0;  ///< The lane that is being advanced.
  };

  struct Fifo {
    std::list<std::pair<size_t, Symbols>> slots;  ///< Each with the call that filled it.
    uint64_t freed = 0;
    /// For each direction: the call and the lane that used the link last, and the count of steps at that time.
    std::array<std::tuple<size_t, size_t, uint64_t>, 2> lastUse{{{SIZE_MAX, 0, 0}, {SIZE_MAX, 0, 0}}};
  };

  struct Access {
    int rank;
    uint64_t begin;
    uint64_t end;
    const symbolic::Move* move;
    bool writes;
  };

  [[noreturn]] void flaw(const Worker& worker, std::string_view what) const {
    const Shape& shape = calls_[worker.call].shape;
    fail(ncclInternalError, "{}: call {} ({} by {}), rank {} of {}, channel {}, lane {}, step {}", what, worker.call,
         nameOf(shape.collective), nameOf(shape.algorithm), worker.rank, shape.ranks, worker.channel, worker.lane,
         worker.cursors.empty() ? 0 : worker.cursors[worker.lane].next);
  }

  [[nodiscard]] Worker workerAt(int rank, int channel, size_t call) const {
    Worker worker{rank, channel, call};
    if (call == calls_.size()) return worker;
    const Memory& memory = memory_[call][rank];
    if (!memory.takesPart || channel >= memory.shape.channels) return worker;
    const symbolic::Site site{memory.shape, wiring_.topo(rank, channel), channel,
                              static_cast<int64_t>(memory.outputStart - memory.inputStart)};
    const std::vector<Form>& forms = calls_[call].forms;
    for (auto& lane : lanesOf(forms[rank % forms.size()], site, options_)) worker.cursors.push_back({std::move(lane)});
    return worker;
  }

  /// Runs one step of one of the worker's lanes, or goes on to its next call. Returns false if it can do neither.
  bool advance(Worker& worker, uint64_t firstLane) {
    if (worker.call == calls_.size()) return false;
    bool finished = true;
    for (size_t i = 0; i < worker.cursors.size(); ++i) {
      worker.lane = (firstLane / 2 + i) % worker.cursors.size();
      auto& [lane, next, moves] = worker.cursors[worker.lane];
      if (next == lane.steps) continue;
      finished = false;
      if (!moves) moves = lane.movesAt(next);
      if ((lane.follows >= 0 && worker.cursors[lane.follows].next <= next) || !isReady(worker, *moves)) continue;
      if (next == 0 && !mayBegin(worker, lane.exchange)) continue;
      if (std::ranges::count(lane.drainsAt, next) > 0 && !hasDrained(worker)) continue;
      if (lane.wait) {
        const symbolic::HappensBefore::StepId step{worker.call, worker.rank, worker.channel,
                                                   static_cast<int>(worker.lane), next};
        if (!order_.mayBegin(step, *lane.wait)) continue;
        order_.begin(step, *lane.wait);
      }
      execute(worker, *moves);
      moves.reset();
      ++next;
      return true;
    }
    if (finished) worker = workerAt(worker.rank, worker.channel, worker.call + 1);
    return finished;
  }

  /// Whether the worker's rank has ended all earlier exchanges of its call.
  [[nodiscard]] bool mayBegin(const Worker& worker, int exchange) const {
    const auto isEarlier = [&](const Cursor& each) {
      return each.lane.exchange < exchange && each.next < each.lane.steps;
    };
    return exchange == 0 || std::ranges::none_of(workers_, [&](const Worker& other) {
             return other.rank == worker.rank &&
                    (other.call < worker.call ||
                     (other.call == worker.call && std::ranges::any_of(other.cursors, isEarlier)));
           });
  }

  bool hasDrained(const Worker& worker) {
    const ChannelTopology topo = wiring_.topo(worker.rank, worker.channel);
    for (int place = 0; place < calls_[worker.call].shape.rails; ++place) {
      for (const Route route : {Route::inward, Route::outward}) {
        const Operand slot{Operand::Kind::slot, worker.rank, static_cast<uint64_t>(place), route};
        if (place != topo.place && !linkOf(worker, slot, Direction::out).slots.empty()) return false;
      }
    }
    return true;
  }

  /// In a job with Form::multicastInHosts, the payloads of those routes' links lie in the receiver's arena, so that the
  /// two forms' use of an area can collide. Empty for any other link.
  std::span<Symbol> areaOfSlot(const Worker& worker, const Operand& slot, Direction direction, uint64_t sequence) {
    if (!usesArenas_ || (slot.route != Route::inward && slot.route != Route::outward)) return {};
    const Terminal near{worker.rank, worker.channel, slot.route, static_cast<int>(slot.offset)};
    const Terminal receiver = direction == Direction::in ? near : wiring_.farEnd(near, direction).value_or(near);
    const MulticastAreas areas = symbolic::symbolicAreas(slot.route, options_.slotsPerLink);
    return arenaAt(receiver.rank, areas.offsetOf(worker.channel, receiver.port, static_cast<int64_t>(sequence)));
  }

  std::span<Symbol> arenaAt(int rank, uint64_t offset) {
    return arenas_.try_emplace({rank, offset}, multicastBytes_).first->second;
  }

  Fifo& linkOf(const Worker& worker, const Operand& slot, Direction direction) {
    const Terminal near{worker.rank, worker.channel, slot.route, static_cast<int>(slot.offset)};
    const bool exists = near.port >= 0 && near.port < Wiring::portCount(near.route, wiring_.ranks());
    const auto far = exists ? wiring_.farEnd(near, direction) : std::nullopt;
    if (!far) flaw(worker, "a move names a port with no link");
    const Terminal& receiver = direction == Direction::in ? near : *far;
    return links_[(uint64_t(receiver.rank) << 40) | (uint64_t(receiver.port) << 20) |
                  (uint64_t(receiver.channel) << 8) | indexOf(receiver.route)];
  }

  bool isReady(const Worker& worker, const Moves& moves) {
    const auto isBlocked = [&](const std::vector<Operand>& operands, Direction direction, size_t blockedAt) {
      return std::ranges::any_of(operands, [&](const Operand& each) {
        return each.kind == Operand::Kind::slot && linkOf(worker, each, direction).slots.size() == blockedAt;
      });
    };
    return std::ranges::none_of(moves, [&](const symbolic::Move& move) {
      return isBlocked(move.from, Direction::in, 0) || isBlocked(move.to, Direction::out, options_.slotsPerLink);
    });
  }

  void execute(const Worker& worker, const Moves& moves) {
    ++steps_;
    accesses_.clear();
    std::vector<Symbols> fanned;
    for (const symbolic::Move& move : moves) {
      const Symbols result = reduce(worker, move);
      for (const Operand& to : move.to) {
        if (to.kind != Operand::Kind::slot) {
          std::ranges::copy(result, access(worker, move, to, true).begin());
          continue;
        }
        if (result.size() > calls_[worker.call].shape.chunk) flaw(worker, "a slot overflows");
        Fifo& link = use(worker, to, Direction::out);
        if (const auto area = areaOfSlot(worker, to, Direction::out, link.freed + link.slots.size()); !area.empty())
          std::ranges::copy(result, area.begin());
        link.slots.emplace_back(worker.call, result);
        if (to.route == Route::fan) fanned.push_back(result);
      }
    }
    if (!fanned.empty() && std::ranges::count(fanned, fanned.front()) != wiring_.ranks() - 1)
      flaw(worker, "a fan does not give every peer the same piece");
    for (const Access& write : accesses_) {
      const auto races = [&](const Access& other) {
        return write.rank == other.rank && write.move != other.move &&
               std::max(write.begin, other.begin) < std::min(write.end, other.end);
      };
      if (write.writes && std::ranges::any_of(accesses_, races)) flaw(worker, "two moves of a step race on a buffer");
    }
  }

  void add(const Worker& worker, Symbols& sum, const Symbols& terms) const {
    const Shape& shape = calls_[worker.call].shape;
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i].offset != sum[i].offset) flaw(worker, "unrelated elements are combined");
      if ((terms[i].from & sum[i].from).any()) flaw(worker, "a contribution is counted twice");
      if (terms[i].finished || sum[i].finished) flaw(worker, "a finished result is combined further");
      if (i == 0 && isExact(shape.algorithm) && !areSiblings(terms[i], sum[i], shape.ranks))
        flaw(worker, "a sum leaves the pairwise tree");
      sum[i].from |= terms[i].from;
    }
  }

  Symbols reduce(const Worker& worker, const symbolic::Move& move) {
    const Shape& shape = calls_[worker.call].shape;
    std::vector<Symbols> sums;
    sums.reserve(move.from.size());
    for (const Operand& from : move.from) sums.push_back(read(worker, move, from));
    // Executors combine a move's sources as one pairwise tree.
    for (size_t distance = 1; distance < sums.size(); distance *= 2) {
      for (size_t left = 0; left + distance < sums.size(); left += 2 * distance)
        add(worker, sums[left], sums[left + distance]);
    }
    Symbols result = sums.empty() ? Symbols(move.bytes) : std::move(sums.front());
    // A single rank's average is its input, whether a move finishes it or merely copies it.
    for (size_t i = 0; move.finishes && shape.ranks > 1 && i < result.size(); ++i) {
      if (std::exchange(result[i].finished, true)) flaw(worker, "a result is finished twice");
    }
    return result;
  }

  Symbols read(const Worker& worker, const symbolic::Move& move, const Operand& from) {
    if (from.kind != Operand::Kind::slot) {
      const std::span<Symbol> cells = access(worker, move, from, false);
      return {cells.begin(), cells.end()};
    }
    Fifo& link = use(worker, from, Direction::in);
    auto [call, symbols] = std::move(link.slots.front());
    link.slots.pop_front();
    const std::span<Symbol> area = areaOfSlot(worker, from, Direction::in, link.freed++);
    if (!area.empty() && !std::ranges::equal(symbols, area.first(symbols.size())))
      flaw(worker, "a slot is overwritten");
    if (call != worker.call) flaw(worker, "a slot of another call arrives");
    if (symbols.size() < move.bytes) flaw(worker, "a move reads more than was sent");
    symbols.resize(move.bytes);
    return symbols;
  }

  Fifo& use(const Worker& worker, const Operand& slot, Direction direction) {
    Fifo& link = linkOf(worker, slot, direction);
    const auto [call, lane, step] = std::exchange(link.lastUse[indexOf(direction)], {worker.call, worker.lane, steps_});
    const auto exchangeOf = [&](size_t which) { return worker.cursors[which].lane.exchange; };
    if (call == worker.call && lane != worker.lane && exchangeOf(lane) >= exchangeOf(worker.lane))
      flaw(worker, "two lanes share a link");
    if (step == steps_) flaw(worker, "a step uses a link twice");
    return link;
  }

  /// The cells of a buffer that a move reads or writes.
  std::span<Symbol> access(const Worker& worker, const symbolic::Move& move, const Operand& operand, bool writes) {
    if (move.bytes == 0) return {};
    if (operand.kind == Operand::Kind::arena) return arenaAt(operand.rank, operand.offset).first(move.bytes);
    const std::span<Symbol> cells = operand.kind == Operand::Kind::multicast ? inMulticastSlots(worker, move, operand)
                                                                             : inBuffers(worker, move, operand, writes);
    const auto isOrdered = [&](const Symbol& cell) { return order_.access(&cell, writes); };
    if (worker.cursors[worker.lane].lane.wait && !std::ranges::all_of(cells, isOrdered))
      flaw(worker, "two lanes race on memory");
    return cells;
  }

  std::span<Symbol> inMulticastSlots(const Worker& worker, const symbolic::Move& move, const Operand& operand) {
    const Shape& shape = calls_[worker.call].shape;
    if (operand.offset + move.bytes > size_t{kMulticastSlots} * shape.ranks * shape.chunk)
      flaw(worker, "a move leaves the multicast slots");
    Symbols& copy = multicastCopies_.try_emplace({operand.rank, worker.channel}, multicastBytes_).first->second;
    return std::span(copy).subspan(operand.offset, move.bytes);
  }

  std::span<Symbol> inBuffers(const Worker& worker, const symbolic::Move& move, const Operand& operand, bool writes) {
    Memory& memory = memory_[worker.call][operand.rank];
    const uint64_t end = operand.offset + move.bytes;
    const bool isOutput = operand.kind == Operand::Kind::output;
    uint64_t start = isOutput ? memory.outputStart : memory.inputStart;
    if (operand.kind == Operand::Kind::scratch) {
      if (end > memory.scratchBytes) flaw(worker, "a move leaves the scratch");
      start = memory.scratchStart + memory.scratchBytes * worker.channel;
    } else if (end > (isOutput ? memory.outputBytes : memory.inputBytes)) {
      flaw(worker, writes ? "a move writes outside the output" : "a move reads outside its buffer");
    }
    accesses_.push_back({operand.rank, start + operand.offset, start + end, &move, writes});
    return std::span(memory.cells).subspan(start + operand.offset, move.bytes);
  }

  void checkResults() const {
    for (size_t call = 0; call < calls_.size(); ++call) {
      for (const Memory& memory : memory_[call]) {
        for (uint64_t offset = 0; offset < memory.outputBytes; ++offset) {
          if (memory.cells[memory.outputStart + offset] == expectedOutput(memory.shape, offset)) continue;
          flaw({memory.shape.rank, 0, call}, text("wrong output at offset {}", offset));
        }
      }
    }
    for (const auto& [key, link] : links_) {
      if (!link.slots.empty()) fail(ncclInternalError, "call {} leaves a slot in a link", link.slots.front().first);
    }
  }

  const Wiring& wiring_;
  const std::vector<SymbolicCall>& calls_;
  const VerifierOptions& options_;
  std::vector<std::vector<Memory>> memory_;
  symbolic::HappensBefore order_;
  size_t multicastBytes_ = 0;
  std::map<std::pair<int, int>, Symbols> multicastCopies_;  ///< By rank and channel. They outlast calls.
  bool usesArenas_ = false;
  std::map<std::pair<int, uint64_t>, Symbols> arenas_;  ///< The areas, by rank and offset.
  std::vector<Worker> workers_;
  std::unordered_map<uint64_t, Fifo> links_;
  uint64_t steps_ = 0;            ///< How many steps have run, on all workers together.
  std::vector<Access> accesses_;  ///< Those of the step that is running.
};

}  // namespace

void verify(const Wiring& wiring, const std::vector<SymbolicCall>& calls, const VerifierOptions& options) {
  if (wiring.ranks() > VerifierOptions::kMaxRanks) {
    fail(ncclInvalidArgument, "the verifier takes at most {} ranks", VerifierOptions::kMaxRanks);
  }
  Simulation(wiring, calls, options).run();
}

}  // namespace braid
