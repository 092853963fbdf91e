// Runs schedules on symbols in place of numbers, for all ranks at once.
#pragma once

#include <functional>
#include <vector>

#include "algorithm/algorithms.hpp"
#include "algorithm/wiring.hpp"

namespace braid {

struct SymbolicCall {
  Shape shape;  ///< Its rank is ignored. For a send, rank `sender` sends and rank `shape.root` receives.
  int sender = 0;
  bool inPlace = false;
};

struct VerifierOptions {
  static constexpr int kMaxRanks = 256;

  int slotsPerLink = 2;
  uint64_t seed = 0;  ///< Chooses how the lanes interleave.
  std::function<Step(const Shape&, const ChannelTopology&, const Position&)> stepAt = braid::stepAt;
};

/// Runs the calls one after another with no barrier between them, a symbol to a byte. Throws an Error that names the
/// flaw unless every output holds each of its contributions exactly once, no move leaves its buffer or races with
/// another of its step, a staged sum is the pairwise tree, nothing deadlocks, and all links end empty.
///
/// Each link has one writing and one reading lane, which is checked, so one interleaving that ends shows that all do.
void verify(const Wiring& wiring, const std::vector<SymbolicCall>& calls, const VerifierOptions& options);

}  // namespace braid
