#include "executor/cpu/short_calls.hpp"

#include "executor/cpu/idler.hpp"

namespace braid::cpu {

/// Polls `holds` for a few microseconds at most, and checks for no fault.
template <class Condition>
bool ShortCalls::holdsSoon(Condition holds) const {
  constexpr int kPolls = 100;
  for (int polls = 1; !holds(); ++polls) {
    if (isCrowded_ || polls == kPolls) return false;
    relax();
  }
  return true;
}

bool ShortCalls::hasRoom(const Ports& ports) {
  bool all = true;
  ends_.forEach(ports, 0, Direction::out, [&](Link& link, int) { all &= ends_.hasRoom(link); });
  return all;
}

/// Reads every link without branching, so that their cache misses overlap.
template <Protocol kProtocol, class Sizes>
bool ShortCalls::haveArrived(const Ports& ports, uint64_t digest, Sizes bytesOf) {
  bool all = true;
  ends_.forEach(ports, 0, Direction::in, [&](const Link& link, int i) {
    all &= loadAcquire(*link.header()) == headerWord(link.sequence, digest);
    all &= linesHaveArrived(link, kProtocol, bytesOf(i));
  });
  return all;
}

/// The slow wait, with all checks. Returns false on an abort or a fault.
[[gnu::noinline]] bool ShortCalls::await(const Step& step, const Context& context) {
  ends_.isWaiting.store(true, std::memory_order_relaxed);
  for (Idler idler(doorbell_, isCrowded_, true);; idler.idle()) {
    const Outcome outcome = ends_.check(step, context, idler.isLong());
    if (outcome == Outcome::blocked && loadAcquire(status_.abort) == 0) continue;
    ends_.isWaiting.store(false, std::memory_order_relaxed);
    return outcome == Outcome::done;
  }
}

/// Updates the credits without reading them. A peer that has sent data for this call has ended all earlier calls on the
/// channel, and so has freed their slots. Knowing that spares both ranks a cache miss on the credit.
void ShortCalls::inferCredits(const Ports& ports) {
  ends_.forEach(ports, 0, Direction::out, [](Link& link, int) { link.creditSeen = link.sequence - 1; });
}

/// Takes over the cache lines that another call of this size would write, which the reader has held since the slot's
/// last use. That was measured to pay only for a few lines, and only for one where the sender runs ahead of its reader.
template <Protocol kProtocol>
void ShortCalls::prefetchNextSlots(const Ports& ports, uint32_t bytes, bool runsAhead) {
  constexpr LineFormat kFormat = cpuFormat(kProtocol);
  // LL's first words share the header's line.
  constexpr uint32_t kBesideHeader = kProtocol == Protocol::ll ? kCacheLine - sizeof(uint64_t) : 0;
  const uint32_t filled = ceilDiv(bytes, kFormat.payload) * kFormat.wire;
  if (filled > kBesideHeader + (runsAhead ? 0 : 4 * kCacheLine)) return;
  ends_.forEach(ports, 0, Direction::out, [&](const Link& link, int) {
    if (!link.hasRoom()) return;
    prefetchToWrite(link.slotLines());
    for (uint32_t at = kBesideHeader; at < filled; at += kCacheLine) prefetchToWrite(link.area(kProtocol) + at);
  });
}

template <Protocol kProtocol>
bool ShortCalls::runRound(const Step& round, const Context& context) {
  const Pieces& spread = round.spread;
  const Combine& combine = round.combine;
  const Pieces& collect = round.collect;
  const uint64_t digest = context.digest;
  Moves<true, kProtocol> moves(ends_, workspace_, *context.task, context);

  if (!holdsSoon([&] { return hasRoom(spread.ports); }) && !await({.spread = spread}, context)) return false;
  moves.spread(spread);

  const auto canCombine = [&] {
    return haveArrived<kProtocol>(combine.from, digest, [&](int) { return combine.bytes; }) && hasRoom(combine.to);
  };
  if (!holdsSoon(canCombine) && !await({.combine = combine}, context)) return false;
  moves.combine(combine);

  const auto canCollect = [&] {
    return haveArrived<kProtocol>(collect.ports, digest, [&](int i) { return collect.bytesOf(i); });
  };
  if (!holdsSoon(canCollect) && !await({.collect = collect}, context)) return false;
  moves.collect(collect);

  if (std::max(combine.from.count, collect.ports.count) == context.task->shape.ranks) {
    inferCredits(spread.ports);
    inferCredits(combine.to);
  }
  if (context.task->shape.ranks == 2) {
    const bool runsAhead = hasRoot(context.task->shape.collective);
    prefetchNextSlots<kProtocol>(spread.ports, spread.bytes, runsAhead);
    prefetchNextSlots<kProtocol>(combine.to, combine.bytes, runsAhead);
  }
  return true;
}

/// With the collective as a constant, the round's moves stay in registers, and the moves that it lacks cost nothing.
template <Protocol kProtocol, class Rounds, Collective kKind>
[[gnu::flatten]] bool ShortCalls::runAs(const Context& context) {
  const Shape& given = context.task->shape;
  const Shape shape{.bytes = given.bytes,
                    .chunk = given.chunk,
                    .rank = given.rank,
                    .ranks = given.ranks,
                    .root = given.root,
                    .collective = kKind};
  return runRound<kProtocol>(Rounds::round(shape, 0, 0), context);
}

/// The commonest calls get code of their own.
template <Protocol kProtocol>
bool ShortCalls::runUnder(const Context& context) {
  using enum Collective;
  const Shape& shape = context.task->shape;
  const bool isOneShot = shape.algorithm == OneShot::kId;
  if (shape.collective == allReduce)
    return isOneShot ? runAs<kProtocol, OneShot, allReduce>(context) : runAs<kProtocol, TwoShot, allReduce>(context);
  if (shape.collective == allGather) return runAs<kProtocol, OneShot, allGather>(context);
  if (shape.collective == reduceScatter) return runAs<kProtocol, OneShot, reduceScatter>(context);
  if (shape.collective == broadcast && isOneShot) return runAs<kProtocol, OneShot, broadcast>(context);
  return runRound<kProtocol>(firstRound(shape), context);
}

bool ShortCalls::run(const Context& context) {
  if (context.task->protocol == Protocol::ll) return runUnder<Protocol::ll>(context);
  if (context.task->protocol == Protocol::ll128) return runUnder<Protocol::ll128>(context);
  return runUnder<Protocol::simple>(context);
}

}  // namespace braid::cpu
