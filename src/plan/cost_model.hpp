// Predicts how long a call takes, from its algorithm's steps and the fabric's constants (fabric_constants.hpp). It
// names no algorithm. At init it walks one round of each on a few sample ranks, and keeps a profile of the bytes that
// they move. A prediction is then the sum of four parts:
//
//   overhead   the kernel's start, and a fixed cost for each step
//   latency    the hops that the first byte takes, and the time that a chain or tree needs to fill
//   messages   what the processors spend on each slot that crosses a network
//   moving     the bytes over the tightest bandwidth: a channel's, the memory's, the interconnect's or the network's
//
// That sum suits ranks that share their memory, which all parts contend for. Across wires the parts of a long call
// overlap, and a link's window can bound it: see pipeline.hpp.
//
// cost_profiles.cpp makes the profiles, call_shapes.cpp cuts calls into chunks, and cost_model.cpp predicts.
#pragma once

#include <memory>

#include "algorithm/algorithms.hpp"
#include "algorithm/wiring.hpp"
#include "plan/machine.hpp"
#include "plan/pipeline.hpp"

namespace braid {

struct FabricConstants;

struct Choice {
  Algorithm algorithm{};
  Protocol protocol = Protocol::simple;
  uint8_t channels = 1;
  bool isAlone = true;                 ///< Whether no other call runs beside it.
  uint8_t concurrent = 1;              ///< How many such calls of a group are likely to share the memory's bandwidth.
  uint8_t halvings = 0;                ///< How often the largest chunk that fits a slot is halved.
  Distance distance = Distance::host;  ///< Of a send's two ranks.
  bool usesSwitch = false;             ///< Whether the moves within a host are NVLS's (algorithm/multicast_hosts.hpp).
};

/// Whether the machine has the links that the algorithm needs, and any use for it.
bool canRun(const Machine& machine, Algorithm algorithm);

class CostModel {
 public:
  /// Throws if the machine's overrides are malformed.
  explicit CostModel(const Machine& machine);

  /// What a prediction counts for the launch, which the tasks of one queue share.
  [[nodiscard]] double launchMicroseconds() const;
  /// For a fit, which tries many constants on one machine.
  void setConstants(const FabricConstants& constants);

  /// How many channels, up to `limit`, are worth using, and then withChunks().
  [[nodiscard]] Choice withChannels(Collective kind, uint64_t bytes, Choice choice, int limit) const;
  /// How much of each slot is worth using. Across wires, smaller chunks fill a pipeline sooner, and cost more steps.
  [[nodiscard]] Choice withChunks(Collective kind, uint64_t bytes, Choice choice) const;
  /// How many channels have the links that the choice needs.
  [[nodiscard]] int channelsFor(Collective kind, const Choice& choice) const { return profile(kind, choice).channels; }
  /// Cuts a block into the fewest rounds that fit the slots, with even chunks. Rank and root are left at zero.
  [[nodiscard]] Shape cut(Collective kind, uint64_t bytes, const Choice& choice, uint8_t widening = 1) const;
  [[nodiscard]] double microseconds(Collective kind, uint64_t bytes, const Choice& choice) const;
  /// For a call that cut() has shaped.
  [[nodiscard]] Prediction predict(Shape shape, const Choice& choice) const;

 private:
  /// Bytes that a rank moves for each byte of the block.
  struct Traffic {
    double user = 0;  ///< Read from and written to the user's buffers.
    double received = 0;
    double sent = 0;
    PerProtocol<double> stored{};  ///< `sent`, counting once what a fan stores once for all peers.
    double sentAway = 0;           ///< The part of `sent` that leaves the host.
    double receivedFromAway = 0;
    double messages = 0;   ///< Slots that leave the host in a round.
    double stepsAway = 0;  ///< The steps of a round that use a network link.
  };

  /// What one round of an algorithm's steps amounts to.
  struct Profile {
    Traffic busiest;
    Traffic mean;
    double withinHost = 0;  ///< The most that a rank moves inside its host, in one direction.
    double rankAway = 0;    ///< The most that a rank moves to and from other hosts.
    double oneWayAway = 0;  ///< The most that a rank moves in one direction.
    double hostAway = 0;    ///< The most that a host moves in one direction.
    double messages = 0;    ///< The most slots that a rank sends to other hosts.
    int busySteps = 0;      ///< The steps in which a rank moves data.
    int stepsPerRound = 0;  ///< What each further round adds to a call's steps.
    double stepsAway = 0;   ///< The most that any rank has.
    int parts = 1;          ///< See partsPerRound().
    int blocks = 1;         ///< See blocksCovered().
    Hops hops{};
    Distance distance = Distance::host;
    // The least that any of its routes has.
    int channels = kMaxChannels;
    int slots = 64;
    int networkSlots = 64;
    PerProtocol<uint32_t> slotPayload{};
  };

  /// A call as it would run.
  struct Candidate {
    const Profile& round;
    Shape shape;
    Choice choice;
    Kernel kernel;
    /// Whether the constants of the Direct and Ring kernels apply. Where ranks may share a launch, or are time-sliced,
    /// the model assumes the slower Collective kernel.
    bool isSpecialised;
    double size;  ///< The block's bytes, scaled so that dividing by GB/s gives microseconds.
  };

  /// The parts of a call's time, in microseconds.
  struct Parts {
    double start;
    double step;  ///< What each step costs.
    double latency;
    double moving;
    double messages = 0;
    Limit limit = Limit::channels;  ///< What sets `moving`.
  };

  [[nodiscard]] Shape cutIntoColumns(Collective kind, uint64_t bytes, const Choice& choice, uint8_t widening) const;
  /// A profile counts one piece for each exchange of a column. This adds the further pieces of a given call.
  static Profile withPieces(Profile round, const Shape& shape);
  /// The profile of the same steps with multicast operands within each host.
  [[nodiscard]] Profile throughSwitch(Profile round, Collective kind) const;
  /// How many of a send's chunks fit a slot of the pool, or 0 if it is too short to gain by that.
  [[nodiscard]] uint32_t chunksInPooledSlot(const Shape& shape, const Choice& choice) const;
  [[nodiscard]] Prediction asSum(const Candidate& call) const;
  [[nodiscard]] Prediction asPipeline(const Candidate& call) const;
  [[nodiscard]] Parts insideHosts(const Candidate& call) const;
  void addNetwork(const Candidate& call, Parts& parts) const;
  /// Returns what crossing the network adds to a hop.
  double addNetwork(const Candidate& call, Pipeline& pipeline) const;
  [[nodiscard]] double overhead(const Candidate& call, const Parts& parts) const;
  [[nodiscard]] Profile measure(const Wiring& wiring, Algorithm algorithm, Collective kind, Distance distance) const;
  /// A call of one round on one channel, with no size yet.
  [[nodiscard]] Shape outline(Collective kind, Algorithm algorithm) const;
  /// Counts what one rank moves in a round. It also narrows the profile's slots to those that the rank uses.
  Traffic walk(const Wiring& wiring, const Shape& shape, Profile& profile) const;
  [[nodiscard]] int fastestChannels(Collective kind, uint64_t bytes, Choice choice, int limit) const;
  [[nodiscard]] double movingOnChannels(const Candidate& call) const;
  [[nodiscard]] double movingOverInterconnect(const Candidate& call) const;
  [[nodiscard]] double movingThroughPinnedMemory(const Candidate& call) const;
  [[nodiscard]] double proxyMessages(const Candidate& call) const;
  [[nodiscard]] double movingInSharedMemory(const Candidate& call) const;
  [[nodiscard]] double movingBetweenHosts(const Candidate& call) const;
  [[nodiscard]] const Profile& profile(Collective kind, const Choice& choice) const {
    return profiles_[indexOf(choice.algorithm)]
                    [isTransfer(kind) ? kCollectiveCount + indexOf(choice.distance) : indexOf(kind)];
  }
  /// All the bytes that the rank reads and writes, flags included.
  [[nodiscard]] double touched(const Traffic& traffic, Protocol protocol) const;

  Machine machine_;
  std::shared_ptr<const FabricConstants> constants_;  ///< A pointer, so that new numbers recompile few files.
  CommSize commSize_;
  std::vector<std::vector<int32_t>> sampledHosts_;  ///< Some ranks of some hosts, which stand for all.
  /// By algorithm: for each collective, and then for sends and receives at each Distance.
  std::array<std::array<Profile, kCollectiveCount + kDistances.size()>, kAlgorithmCount> profiles_{};
};

}  // namespace braid
