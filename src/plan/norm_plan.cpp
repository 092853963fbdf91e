#include "plan/norm_plan.hpp"

#include <numeric>

#include "algorithm/algorithms.hpp"
#include "base/error.hpp"
#include "plan/enabled_algorithms.hpp"
#include "plan/kernel_choice.hpp"

namespace braid {

namespace {

/// How the Norm kernel would run a call.
struct NormRounds {
  Algorithm algorithm;
  Protocol protocol;
  uint64_t rows = 0;  ///< In a round; 0 if no whole rows fit the slots.
};

NormRounds fitRows(NormRounds rounds, uint64_t wanted, const RmsNorm& norm, const Machine& machine) {
  const bool isOneShot = rounds.algorithm == Algorithm::oneShot;
  const auto payloadOf = [&](Route route) {
    return machine.routes[indexOf(route)].slotPayload[indexOf(rounds.protocol)];
  };
  const uint64_t piece = std::min({payloadOf(Route::fan), payloadOf(isOneShot ? Route::fan : Route::mesh),
                                   kSumWarps * tilePayloadOf(rounds.protocol)});
  const int pieces = isOneShot ? 1 : machine.ranks;
  // Pieces are whole vectors.
  const uint64_t multiple = pieces / std::gcd(pieces, norm.vectors());
  const uint64_t most = std::min<uint64_t>(piece * pieces / norm.rowBytes(), kMostNormRows);
  rounds.rows = std::min(roundUp(wanted, multiple), most / multiple * multiple);
  return rounds;
}

}  // namespace

void requireExactAlgorithm(const EnabledAlgorithms& enabled) {
  if (!enabled.exact[indexOf(Collective::allReduce)].empty()) return;
  fail(ncclInvalidUsage,
       "an all-reduce with RMSNorm needs an exact algorithm, and these ranks have the links for none; "
       "BRAID_DETERMINISTIC=1 adds them");
}

void planNorm(Task& task, const RmsNorm& norm, const Machine& machine, const EnabledAlgorithms& enabled) {
  // The kernel cannot serve several ranks in one launch, wait between launches as time-sliced ranks do, or use a proxy.
  if (machine.fabric == Fabric::cpu || machine.network != Network::none || machine.launching != Launching::alone ||
      machine.ranks == 1 || machine.ranks > kMaxSumRanks || !isDirect(task.shape.algorithm)) {
    return;
  }
  const auto has = [](const auto& list, auto value) { return std::ranges::count(list, value) > 0; };
  const std::vector<Algorithm>& algorithms = enabled.exact[indexOf(Collective::allReduce)];
  const std::vector<Protocol>& protocols = enabled.protocols[indexOf(Collective::allReduce)];
  // Without LL128, only calls that were planned for LL are fused. Larger ones are faster under Simple, with NormRows.
  if (!has(protocols, Protocol::ll128) && task.protocol != Protocol::ll) return;
  const Protocol protocol = has(protocols, Protocol::ll128) ? Protocol::ll128 : Protocol::ll;

  const auto channels =
      static_cast<uint64_t>(std::min({machine.maxChannels, machine.routes[indexOf(Route::fan)].channels,
                                      machine.routes[indexOf(Route::mesh)].channels}));
  const uint64_t tokens = task.signature.count / norm.hidden;
  const uint64_t wanted = ceilDiv(tokens, channels);
  // OneShot has the fewer hops, and wins while a block sends no more than this. Two ranks save no bytes by TwoShot.
  constexpr uint64_t kMostOneShotBytes = 32 * kKiB;
  const bool prefersOneShot = machine.ranks == 2 || wanted * norm.rowBytes() * (machine.ranks - 1) <= kMostOneShotBytes;
  NormRounds best{};
  for (const bool isOneShot : {prefersOneShot, !prefersOneShot}) {
    const Algorithm algorithm = isOneShot ? Algorithm::oneShot : Algorithm::twoShot;
    if (best.rows == 0 && has(algorithms, algorithm)) best = fitRows({algorithm, protocol}, wanted, norm, machine);
  }
  if (best.rows == 0) return;

  const uint64_t rounds = ceilDiv(tokens, best.rows);
  Shape& shape = task.shape;
  shape.algorithm = best.algorithm;
  shape.chunk =
      static_cast<uint32_t>(best.rows * norm.rowBytes() / (best.algorithm == Algorithm::oneShot ? 1 : machine.ranks));
  shape.channels = static_cast<uint8_t>(std::min(rounds, channels));
  shape.rounds = ceilDiv<uint64_t>(rounds, shape.channels);
  shape.lag = 1;
  task.protocol = protocol;
  task.kernel = Kernel::norm;
  task.seeksZeroCopy = false;
}

}  // namespace braid
