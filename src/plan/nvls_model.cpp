#include "plan/nvls_model.hpp"

#include "algorithm/algorithms.hpp"
#include "plan/fabric_constants.hpp"

namespace braid {
namespace {

struct NvlsConstants {
  double efficiency;  ///< The share of the links' bandwidth that multicast traffic attains.
  int channels;
};

/// NCCL's maintainers give 480 bus GB/s as the peak of an all-reduce on 8 H100s, whose links carry 370
/// (github.com/NVIDIA/nccl-tests/issues/212). That is 309 GB/s on each GPU's links. The channel count is NCCL 2.30's
/// (src/transport/nvls.cc).
constexpr NvlsConstants kHopperNvls{.efficiency = 0.83, .channels = 16};
/// Both are NCCL 2.30's (src/graph/tuning.cc and src/transport/nvls.cc).
constexpr NvlsConstants kBlackwellNvls{.efficiency = 0.74, .channels = 24};

/// A smaller round would be mostly fences.
constexpr uint64_t kSmallestNvlsRound = 64 * kKiB;
/// With this many rounds, the three moves overlap for most of a call.
constexpr uint64_t kPipelinedNvlsRounds = 8;
constexpr uint64_t kNvlsTileBytes = 512;

const NvlsConstants& nvlsConstantsOf(const Machine& machine) {
  return machine.interconnect.multicastSm >= 100 ? kBlackwellNvls : kHopperNvls;
}

}  // namespace

int nvlsRanksOfHost(const Machine& machine) {
  if (!machine.has(Route::inward)) return 0;
  std::vector<int> sizes(std::ranges::max(machine.hostOfRank) + 1);
  for (const int host : machine.hostOfRank) ++sizes[host];
  const bool areAlike = std::ranges::count(sizes, sizes.front()) == std::ssize(sizes);
  return areAlike && sizes.front() <= kMaxDomainRanks ? sizes.front() : 0;
}

double nvlsEfficiency(const Machine& machine) { return nvlsConstantsOf(machine).efficiency; }

bool hasNvls(const Machine& machine) {
  return machine.interconnect.multicastSm > 0 && machine.fabric == Fabric::nvlink && machine.uniform &&
         machine.launching == Launching::alone && machine.ranks > 1 &&
         (machine.network == Network::none ? machine.ranks <= kMaxNvlsRanks : nvlsRanksOfHost(machine) > 0);
}

bool suitsNvls(const Signature& call) {
  if (!multicastServes(call.collective) || call.root != 0 || call.isConfigured()) return false;
  const ncclDataType_t type = call.dataType();
  return !reduces(call.collective) ||
         (call.op == Operator::sum && (type == ncclFloat32 || type == ncclFloat16 || type == ncclBfloat16));
}

std::string_view algorithmNameOf(const Task& task) {
  return task.kernel == Kernel::nvls ? "NVLS" : nameOf(task.shape.algorithm);
}

NvlsModel::NvlsModel(const Machine& machine)
    : ranks_(machine.ranks),
      fewestChannels_(machine.minChannels),
      mostChannels_(
          machine.network != Network::none
              ? machine.routes[indexOf(Route::inward)].channels
              : std::max(std::min(nvlsConstantsOf(machine).channels, machine.maxChannels), machine.minChannels)),
      linkBandwidth_(nvlsConstantsOf(machine).efficiency * machine.interconnect.directBandwidth),
      channelBandwidth_(withOverrides(kFabricConstants[indexOf(machine.fabric)], machine.costModel)
                            .channelBandwidth[indexOf(Protocol::simple)]) {}

Shape NvlsModel::cut(Collective kind, uint64_t bytes) const {
  const Algorithm algorithm = multicastAlgorithmOf(kind);
  const auto ranks = static_cast<uint64_t>(ranks_);
  const uint64_t eachOwns = ceilDiv<uint64_t>(bytes, partsPerRound(algorithm, kind, {ranks_}));
  const auto channels =
      std::clamp<uint64_t>(ceilDiv(eachOwns * ranks, kSmallestNvlsRound), fewestChannels_, mostChannels_);
  const uint64_t share = std::max<uint64_t>(ceilDiv(eachOwns, channels), 1);
  const uint64_t wanted = std::min(std::max(share / kPipelinedNvlsRounds, kSmallestNvlsRound / ranks), share);
  const uint64_t chunk =
      std::min(roundUp(wanted, kNvlsTileBytes), kSlotBytes / ranks / kNvlsTileBytes * kNvlsTileBytes);
  return {.bytes = bytes,
          .rounds = ceilDiv(share, chunk),
          .chunk = static_cast<uint32_t>(chunk),
          .ranks = ranks_,
          .channels = static_cast<uint8_t>(channels),
          .collective = kind,
          .algorithm = algorithm};
}

Prediction NvlsModel::predict(const Shape& shape) const {
  const MulticastRound round = resolveToMulticast(shape);
  // In thousands of bytes, so that dividing by GB/s gives microseconds.
  const double piece = static_cast<double>(shape.bytes) * round.chunk / round.roundBytes / 1e3;
  const double all = piece * ranks_;
  // The switch reads every piece from a GPU, the GPU's own too, or writes every piece to it. An all-reduce does both,
  // so each direction also carries the rank's piece of the other half.
  const double onLinks = all + (round.sums && round.broadcasts ? piece : 0);
  // The spread and the collect each read and write every piece.
  const double copies = 2.0 * (int{round.sums} + int{round.broadcasts});
  const double copying = copies * all / (shape.channels * channelBandwidth_);
  Prediction moving{onLinks / linkBandwidth_, Limit::interconnect};
  moving.raiseTo({copying, Limit::channels});
  // Nothing hides the first round's spread or the last one's collect.
  const double waiting = kNvlsLatency + copying / static_cast<double>(shape.rounds);
  return {waiting + moving.microseconds, waiting > moving.microseconds ? Limit::latency : moving.limit};
}

}  // namespace braid
