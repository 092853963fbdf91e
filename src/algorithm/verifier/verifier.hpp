// Proves schedules by running them on symbols in place of numbers, for all ranks at once.
#pragma once

#include <functional>
#include <vector>

#include "algorithm/algorithms.hpp"
#include "algorithm/multicast.hpp"
#include "algorithm/resolve.hpp"
#include "algorithm/transfers.hpp"
#include "algorithm/wiring.hpp"

namespace braid {

/// How a rank runs a call. The first three fill the same slots, so the ranks of one call may mix them.
enum class Form : uint8_t {
  steps,             ///< The algorithm's steps, as the CPU executor and the Collective and Ring kernels run them.
  slotRounds,        ///< resolveToSlots(), one round after another, as the Direct kernel runs it.
  slotRoundsAhead,   ///< The same with all rounds sent before the first is received, as in the Fused kernel.
  peerBuffers,       ///< resolveToPeerBuffers().
  multicastSlots,    ///< resolveToMulticast(), through the slots.
  multicastBuffers,  ///< The same, straight between the users' buffers.
  multicastInHosts,  ///< Hierarchical's steps as multicast_hosts.hpp has them. All ranks must take this form.
  transfers          ///< resolveToTransfers(). Each transfer has the shape's chunk and channels.
};

struct SymbolicCall {
  Shape shape;  ///< Its rank is ignored. For a send, rank `sender` sends and rank `shape.root` receives.
  int sender = 0;
  bool inPlace = false;
  std::vector<Form> forms{Form::steps};  ///< The ranks take them in turn.
};

struct VerifierOptions {
  static constexpr int kMaxRanks = 256;

  int slotsPerLink = 2;
  uint64_t seed = 0;  ///< Chooses how the lanes interleave.
  // Tests replace these with broken versions, to show that the verifier notices.
  std::function<Step(const Shape&, const ChannelTopology&, const Position&)> stepAt = braid::stepAt;
  std::function<SlotRound(const Shape&, int64_t)> resolveToSlots = braid::resolveToSlots;
  std::function<std::vector<Exchange>(const Shape&, int64_t)> resolveToTransfers = braid::resolveToTransfers;
  std::function<MulticastWait(MulticastMove)> waitOf = braid::waitOf;
  bool drainsAtStart = true;  ///< This and the next are Form::multicastInHosts's waits for empty links.
  bool drainsAtEnd = true;
};

/// Runs the calls one after another with no barrier between them, a symbol to a byte. Throws an Error that names the
/// flaw unless every output holds each of its contributions exactly once, no move leaves its buffer or races with
/// another, an exact algorithm's sum is the pairwise tree, nothing deadlocks, and all links end empty.
///
/// Each link has one writing and one reading lane, which is checked, so one interleaving that ends shows that all do.
/// The multicast forms of one host have no links, and happens_before.hpp checks their order instead. In that of several
/// hosts, a payload that is overwritten shows only in the interleavings that are tried.
void verify(const Wiring& wiring, const std::vector<SymbolicCall>& calls, const VerifierOptions& options);

}  // namespace braid
