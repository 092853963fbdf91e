// Where NVLS (algorithm/multicast.hpp) can run, how its calls are cut, and how long they take. None of this has been
// measured with Braid's kernel.
#pragma once

#include "algorithm/multicast.hpp"
#include "plan/machine.hpp"
#include "plan/pipeline.hpp"

namespace braid {

/// What the settings say of NVLS for one collective.
enum class NvlsUse : uint8_t {
  never,
  ifFaster,
  named,  ///< NCCL_ALGO lists it among others. It then also takes the sums that would otherwise be exact.
  always  ///< NCCL_ALGO lists nothing else.
};

/// The most ranks of one multicast object: an NVLink domain's.
constexpr int kMaxNvlsRanks = 72;

/// In a job on several hosts (algorithm/multicast_hosts.hpp), the ranks of each. It is 0 unless they suit NVLS.
int nvlsRanksOfHost(const Machine& machine);

/// The share of the links' bandwidth that multicast traffic attains.
double nvlsEfficiency(const Machine& machine);
/// In microseconds: what NCCL 2.30's model gives its own NVLS (src/graph/tuning.cc), which also goes through slots.
constexpr double kNvlsLatency = 25;

/// Whether the machine's hardware has NVLS. A job that then fails to set it up clears Interconnect::multicastSm.
bool hasNvls(const Machine& machine);

/// Whether the switch has the call's operator and type, in 16-byte vectors. Fused and other special all-reduces, which
/// have a `root`, and configured calls are left to their own plans.
bool suitsNvls(const Signature& call);

/// As nameOf() the task's algorithm, unless NVLS runs it.
std::string_view algorithmNameOf(const Task& task);

class NvlsModel {
 public:
  /// A slot has a piece for each rank. Filling one takes several times as long as the fences of a round.
  static constexpr uint32_t kSlotBytes = 256 * kKiB;

  /// The other functions may be called only if hasNvls(). Between hosts, CostModel cuts and predicts.
  explicit NvlsModel(const Machine& machine);

  [[nodiscard]] int mostChannels() const { return mostChannels_; }
  [[nodiscard]] int fewestChannels() const { return fewestChannels_; }
  /// The model for a call that bounds its channels.
  [[nodiscard]] NvlsModel within(int fewest, int most) const {
    NvlsModel bounded = *this;
    bounded.mostChannels_ = std::min(most, mostChannels_);
    bounded.fewestChannels_ = std::min(fewest, bounded.mostChannels_);
    return bounded;
  }
  /// The rank is left at zero.
  [[nodiscard]] Shape cut(Collective kind, uint64_t bytes) const;
  [[nodiscard]] Prediction predict(const Shape& shape) const;

 private:
  int ranks_;
  int fewestChannels_;
  int mostChannels_;
  double linkBandwidth_;  ///< In GB/s, as is the next. What NVLS attains of a GPU's links, in one direction.
  double channelBandwidth_;
};

}  // namespace braid
