#include "executor/cpu/stepper.hpp"

#include "algorithm/algorithms.hpp"
#include "algorithm/staging.hpp"
#include "executor/cpu/lines.hpp"
#include "executor/cpu/staging.hpp"

namespace braid::cpu {
namespace {

constexpr size_t kMaxSources = kMaxDirectCpuRanks;
/// An output this large would only push the slots out of the cache.
constexpr uint64_t kStreamingBytes = kMiB;

/// For a counter with one writer.
void add(uint64_t& counter, uint64_t amount) { storeRelaxed(counter, loadRelaxed(counter) + amount); }

}  // namespace

Stepper::Stepper(const Connections& connections, uint64_t firstSequence, Status& status, Proxy* driven)
    : links_(connections.machine, connections.wiring, connections.rank, connections.arenas, firstSequence,
             connections.proxy.get()),
      driven_(driven),
      status_(status) {
  for (const ArenaPair& pair : connections.arenas) peers_.push_back({Doorbell(pair.peer)});
  size_t largestSlot = 0;
  for (const RouteCapacity& route : connections.machine.routes) {
    unpackedStride_ = std::max<size_t>(
        {unpackedStride_, route.slotPayload[indexOf(Protocol::ll)], route.slotPayload[indexOf(Protocol::ll128)]});
    largestSlot = std::max<size_t>(largestSlot, std::ranges::max(route.slotPayload));
  }
  unpacked_.resize((kMaxSources + 1) * unpackedStride_);
  scaled_.resize(largestSlot);
  const RouteCapacity& cube = connections.machine.routes[indexOf(Route::cube)];
  scratchStride_ = std::ranges::max(cube.slotPayload);
  scratch_ = std::make_unique_for_overwrite<std::byte[]>(scratchStride_ * cube.channels);
}

template <class Visitor>
void Stepper::forEachLink(const Ports& ports, Direction direction, Visitor visit) {
  if (ports.count == 0) return;
  Link* first = &links_.ports(ports.route, context_.channel, direction)[ports.first];
  // Each rank starts at its own neighbour, so that they do not all reach for one peer's cache lines together.
  const int after = context_.task->shape.rank + 1 - ports.first;
  int i = after > 0 && after < ports.count ? after : 0;
  for (int visited = 0; visited < ports.count; ++visited) {
    if (first[i].peer >= 0) visit(first[i], i);
    i = i + 1 == ports.count ? 0 : i + 1;
  }
}

Stepper::Outcome Stepper::attempt(const Step& step, const Context& context, bool thorough) {
  context_ = context;
  thorough_ = thorough;
  outcome_ = Outcome::done;
  forEachLink(step.combine.from, Direction::in, [&](Link& link, int) { awaitSlot(link, step.combine.bytes); });
  forEachLink(step.collect.ports, Direction::in, [&](Link& link, int i) { awaitSlot(link, step.collect.bytesOf(i)); });
  forEachLink(step.spread.ports, Direction::out, [&](Link& link, int) { awaitRoom(link); });
  forEachLink(step.combine.to, Direction::out, [&](Link& link, int) { awaitRoom(link); });
  if (outcome_ != Outcome::done) return outcome_;

  if (isStaged(context.task->shape.algorithm)) {
    if (step.combine.staging != Staging::none) {
      stage(step.combine);
      return Outcome::done;
    }
    std::byte* scratch = &scratch_[context.channel * scratchStride_];
    inScratch_ = {.shape = {.rank = context.task->shape.rank},
                  .input = scratch,
                  .output = scratch,
                  .reduction = partialReduction(context.task->reduction),
                  .protocol = context.task->protocol};
    context_.task = &inScratch_;
  }
  if (step.spread.ports.count > 0) spread(step.spread);
  if (step.combine.sources(context.task->shape.rank) > 0) combine(step.combine);
  if (step.collect.ports.count > 0) collect(step.collect);
  return Outcome::done;
}

bool Stepper::hasArrival(Route route, int port) {
  const std::span<const Link> links = links_.ports(route, 0, Direction::in);
  return std::ranges::any_of(port < 0 ? links : links.subspan(port, 1), [](const Link& link) {
    return link.peer >= 0 && hasArrived(loadAcquire(*link.header()), link.sequence);
  });
}

std::vector<PeerTraffic> Stepper::traffic() const {
  std::vector<PeerTraffic> all(peers_.size());
  std::ranges::transform(peers_, all.begin(), [](const Peer& peer) {
    return PeerTraffic{loadRelaxed(peer.traffic.bytes), loadRelaxed(peer.traffic.creditWaitNanoseconds)};
  });
  return all;
}

void Stepper::awaitRoom(Link& link) {
  if (link.hasRoom()) return;
  const bool left = hasLeft(link);
  link.creditSeen = loadAcquire(*link.credit);
  Peer& peer = peers_[link.peer];
  const bool hasWaited = peer.withoutCreditSince != Clock::time_point{};
  if (link.hasRoom()) {
    if (!hasWaited) return;
    const std::chrono::nanoseconds wait = Clock::now() - std::exchange(peer.withoutCreditSince, {});
    add(peer.traffic.creditWaitNanoseconds, wait.count());
    return;
  }
  if (!hasWaited) peer.withoutCreditSince = Clock::now();
  if (thorough_) status_.noteWait(link, true, context_.number);
  if (left) fault(FaultKind::peerLeft, link, 0);
  if (outcome_ == Outcome::done) outcome_ = Outcome::blocked;
}

void Stepper::awaitSlot(const Link& link, uint32_t bytes) {
  const bool left = hasLeft(link);
  const uint64_t header = loadAcquire(*link.header());
  const bool linesArrived = linesHaveArrived(link, protocolOn(link), bytes);
  const bool agrees = header == headerWord(link.sequence, context_.digest);
  if (agrees && linesArrived) return;
  if (thorough_ && context_.mayStall) status_.noteWait(link, false, context_.number);
  if (!agrees && hasArrived(header, link.sequence)) {
    fault(FaultKind::mismatch, link, header);
  } else if (left) {
    fault(FaultKind::peerLeft, link, header);
  }
  if (outcome_ == Outcome::done) outcome_ = Outcome::blocked;
}

void Stepper::fault(FaultKind kind, const Link& link, uint64_t header) {
  outcome_ = Outcome::faulted;
  if (loadRelaxed(status_.hasFault) != 0) return;
  status_.report({context_.number, headerWord(link.sequence, context_.digest), header, link.peer, kind});
}

void Stepper::stage(const Combine& move) {
  const Task& task = *context_.task;
  std::byte* scratch = &scratch_[context_.channel * scratchStride_];
  const bool loads = move.staging == Staging::load;
  cpu::stage(move.staging, task.reduction, (loads ? task.input : scratch) + move.input,
             (loads ? scratch : task.output) + move.output, move.bytes);
}

void Stepper::spread(const Pieces& move) {
  const bool alike = move.stride == 0;
  const std::byte* common = alike ? readInput(move.offset, move.bytesOf(0)) : nullptr;
  forEachLink(move.ports, Direction::out, [&](Link& link, int i) {
    send(link, alike ? common : readInput(move.offsetOf(i), move.bytesOf(i)), move.bytesOf(i));
  });
  ringAll(move.ports);
}

void Stepper::combine(const Combine& move) {
  const Task& task = *context_.task;
  std::array<const std::byte*, kMaxSources> sources;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  if (move.input != kNowhere) sources[move.inputPlace(task.shape.rank)] = readInput(move.input, move.bytes);
  forEachLink(move.from, Direction::in, [&](Link& link, int i) {
    sources[i] = readSlot(link, protocolOn(link), move.bytes, &unpacked_[i * unpackedStride_]);
  });

  const std::byte* result = sources[0];
  if (const size_t count = move.sources(task.shape.rank); count > 1 && move.bytes > 0) {
    std::byte* place = placeForResult(move);
    code_.reduce(task.reduction, move.finishes, {sources.data(), count}, place, move.bytes);
    result = place;
  }
  forEachLink(move.to, Direction::out, [&](Link& link, int) { send(link, result, move.bytes); });
  ringAll(move.to);
  if (move.output != kNowhere) writeOutput(move.output, result, move.bytes);
  forEachLink(move.from, Direction::in, [&](Link& link, int) { release(link); });
}

/// One of the destinations, by choice one that a peer is waiting for. A socket can read from anywhere.
std::byte* Stepper::placeForResult(const Combine& move) {
  std::byte* place = move.output != kNowhere ? context_.task->output + move.output : nullptr;
  forEachLink(move.to, Direction::out, [&](const Link& link, int) {
    if (protocolOn(link) == Protocol::simple && (!link.isRelayed || place == nullptr)) {
      place = link.area(Protocol::simple);
    }
  });
  return place != nullptr ? place : &unpacked_[kMaxSources * unpackedStride_];
}

void Stepper::collect(const Pieces& move) {
  forEachLink(move.ports, Direction::in, [&](Link& link, int i) {
    const uint32_t bytes = move.bytesOf(i);
    writeOutput(move.offsetOf(i), readSlot(link, protocolOn(link), bytes, unpacked_.data()), bytes);
    release(link);
  });
}

const std::byte* Stepper::readInput(uint64_t offset, uint32_t bytes) {
  const Task& task = *context_.task;
  if (bytes == 0) return nullptr;
  if (task.reduction.factor == Factor::none) return task.input + offset;
  code_.scale(task.reduction, task.input + offset, scaled_.data(), bytes);
  return scaled_.data();
}

void Stepper::writeOutput(uint64_t offset, const std::byte* from, uint32_t bytes) const {
  const Task& task = *context_.task;
  if (bytes == 0 || task.output + offset == from) return;
  if (task.shape.bytes >= kStreamingBytes) {
    copyStreaming(task.output + offset, from, bytes);
  } else {
    std::memcpy(task.output + offset, from, bytes);
  }
}

void Stepper::send(Link& link, const std::byte* payload, uint32_t bytes) {
  const uint64_t header = headerWord(link.sequence, context_.digest);
  if (link.isRelayed && driven_ != nullptr) {
    driven_->send(link, header, {payload, bytes});
  } else if (link.writesLines) {  // The links of a CPU's fan share whole slots, so one of them writes for all.
    link.cleanIfDue();
    fillSlot(link, protocolOn(link), payload, bytes);
    if (link.isRelayed) storeRelaxed(*link.filling(), fillingWord(protocolOn(link), bytes));
    storeRelease(*link.header(), header);
  }
  ++link.sequence;
  add(peers_[link.peer].traffic.bytes, bytes);
}

void Stepper::ringAll(const Ports& ports) {
  forEachLink(ports, Direction::out, [&](const Link& link, int) {
    if (!link.isRelayed) peers_[link.peer].doorbell.ring();
  });
}

void Stepper::release(Link& link) {
  storeRelease(*link.credit, ++link.sequence);
  if (!link.isRelayed) peers_[link.peer].doorbell.ring();
}

}  // namespace braid::cpu
