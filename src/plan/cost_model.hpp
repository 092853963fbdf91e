// Predicts how long a call takes, from its algorithm's steps and the fabric's constants.
#pragma once

#include <memory>

#include "algorithm/algorithms.hpp"
#include "algorithm/wiring.hpp"
#include "plan/machine.hpp"

namespace braid {

struct FabricConstants;

struct Choice {
  Algorithm algorithm = Algorithm::oneShot;
  Protocol protocol = Protocol::simple;
  uint8_t channels = 1;
  bool isAlone = true;  ///< Whether no other call runs beside it.
  uint8_t crowd = 1;    ///< How many such calls are likely to share the memory at once.
};

/// Whether the machine has the links that the algorithm needs, and any use for it.
bool canRun(const Machine& machine, Algorithm algorithm);

class CostModel {
 public:
  /// Throws if the machine's overrides are malformed.
  explicit CostModel(const Machine& machine);

  /// For a fit, which tries many constants on one machine.
  void setConstants(const FabricConstants& constants);

  /// How many channels, up to `limit`, are worth using.
  [[nodiscard]] Choice withChannels(Collective kind, uint64_t bytes, Choice choice, int limit) const;
  /// Cuts a block into the fewest rounds that fit the slots, with even chunks. Rank and root are left at zero.
  [[nodiscard]] Shape cut(Collective kind, uint64_t bytes, const Choice& choice, uint8_t widening = 1) const;
  [[nodiscard]] double microseconds(Collective kind, uint64_t bytes, const Choice& choice) const;

 private:
  /// Bytes that a rank moves for each byte of the block.
  struct Traffic {
    double user = 0;
    double received = 0;
    double sent = 0;
    PerProtocol<double> stored{};  ///< `sent`, less what a shared fan saves.
    double sentAway = 0;           ///< The part of `sent` that leaves the host.
    double receivedFromAway = 0;
    double messages = 0;  ///< Slots that leave the host in a round.
  };

  /// What one round of an algorithm's steps amounts to.
  struct Profile {
    Traffic busiest;
    Traffic mean;
    double rankAway = 0;  ///< The most that a rank moves to and from other hosts.
    double hostAway = 0;  ///< The most that a host moves in one direction.
    double messages = 0;
    int busySteps = 0;
    int parts = 1;
    int blocks = 1;
    Hops hops{};
    int slots = 0;
    PerProtocol<uint32_t> slotPayload{};
  };

  /// Of a call's time, in microseconds.
  struct Parts {
    double start;
    double step;  ///< For each.
    double latency;
    double moving;
    double messages = 0;
  };

  [[nodiscard]] Parts insideHosts(const Profile& round, const Shape& shape, const Choice& choice) const;
  void addNetwork(const Profile& round, const Shape& shape, const Choice& choice, Parts& parts) const;
  /// Of starting the call and taking its steps.
  [[nodiscard]] double overhead(const Profile& round, const Shape& shape, const Choice& choice,
                                const Parts& parts) const;
  [[nodiscard]] Profile measure(const Wiring& wiring, Algorithm algorithm, Collective kind) const;
  /// A call of one round on one channel, with no size yet.
  [[nodiscard]] Shape outline(Collective kind, Algorithm algorithm) const;
  /// Also narrows the profile's slots to those that the rank uses.
  Traffic walk(const Wiring& wiring, const Shape& shape, Profile& profile) const;
  [[nodiscard]] int fastestChannels(Collective kind, uint64_t bytes, Choice choice, int limit) const;
  [[nodiscard]] double movingInsideHosts(const Profile& round, double size, const Choice& choice) const;
  [[nodiscard]] double movingInSharedMemory(const Profile& round, const Shape& shape, const Choice& choice) const;
  /// Whether a GPU runs the call in the Direct or the Ring kernel.
  [[nodiscard]] bool runsLean(const Choice& choice) const;
  [[nodiscard]] double movingBetweenHosts(const Profile& round, double size, const Choice& choice) const;
  [[nodiscard]] const Profile& profile(Algorithm algorithm, Collective kind) const {
    return profiles_[indexOf(algorithm)][indexOf(kind)];
  }
  [[nodiscard]] double touched(const Traffic& traffic, Protocol protocol) const;

  Machine machine_;
  std::shared_ptr<const FabricConstants> constants_;  ///< A pointer, so that new numbers recompile few files.
  CommSize commSize_;
  std::vector<std::vector<int32_t>> sampledHosts_;  ///< Some ranks of some hosts, which stand for all.
  std::array<std::array<Profile, indexOf(Collective::receive) + 1>, kAlgorithmCount> profiles_{};
};

}  // namespace braid
