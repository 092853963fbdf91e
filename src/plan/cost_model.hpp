// Predicts how long a call takes, from its algorithm's steps and the fabric's constants.
#pragma once

#include "algorithm/algorithms.hpp"
#include "plan/machine.hpp"

namespace braid {

struct Choice {
  Algorithm algorithm = Algorithm::oneShot;
  Protocol protocol = Protocol::simple;
  uint8_t channels = 1;
};

class CostModel {
 public:
  explicit CostModel(const Machine& machine);

  /// How many channels, up to `limit`, are worth using.
  [[nodiscard]] Choice withChannels(Collective kind, uint64_t bytes, Choice choice, int limit) const;
  /// Cuts a block into the fewest rounds that fit the slots, with even chunks. Rank and root are left at zero.
  [[nodiscard]] Shape cut(Collective kind, uint64_t bytes, const Choice& choice) const;
  [[nodiscard]] double microseconds(Collective kind, uint64_t bytes, const Choice& choice) const;

 private:
  /// Bytes that a rank moves for each byte of the block.
  struct Traffic {
    double user = 0;
    double received = 0;
    double sent = 0;
    PerProtocol<double> stored{};  ///< `sent`, less what a shared fan saves.
  };

  /// What one round of an algorithm's steps amounts to.
  struct Profile {
    Traffic busiest;
    Traffic mean;
    int busySteps = 0;
    int parts = 1;
    int hops = 0;
    int slots = 0;
    PerProtocol<uint32_t> slotPayload{};
  };

  [[nodiscard]] Profile measure(Algorithm algorithm, Collective kind) const;
  [[nodiscard]] const Profile& profile(Algorithm algorithm, Collective kind) const {
    return profiles_[indexOf(algorithm)][indexOf(kind)];
  }
  [[nodiscard]] double touched(const Traffic& traffic, Protocol protocol) const;

  Machine machine_;
  std::array<std::array<Profile, indexOf(Collective::receive) + 1>, kAlgorithmCount> profiles_{};
};

}  // namespace braid
