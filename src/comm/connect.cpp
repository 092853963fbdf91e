#include "comm/connect.hpp"

#include "base/log.hpp"

namespace braid {
namespace {

using RankSet = std::bitset<kMaxRanks>;

struct Reach {
  RankSet attached;
  Fabric slowest;
};

/// The pairs that are connected so far.
class Pairs {
 public:
  explicit Pairs(int ranks) : connected_(ranks) {
    for (int rank = 0; rank < ranks; ++rank) connected_[rank].set(rank);
  }

  [[nodiscard]] bool has(int left, int right) const { return connected_[left][right]; }

  void addMutual(const std::vector<Reach>& reaches) {
    for (size_t left = 0; left < reaches.size(); ++left) {
      for (size_t right = 0; right < reaches.size(); ++right) {
        if (reaches[left].attached[right] && reaches[right].attached[left]) connected_[left].set(right);
      }
    }
  }

  [[nodiscard]] size_t count() const {
    size_t total = 0;
    for (const RankSet& row : connected_) total += row.count() - 1;
    return total / 2;
  }

  [[nodiscard]] bool isComplete() const { return count() == connected_.size() * (connected_.size() - 1) / 2; }

 private:
  std::vector<RankSet> connected_;
};

}  // namespace

Connections Connector::connect() const {
  const auto count = static_cast<int>(ranks.size());
  Connections result{.machine = sizeMachine(ranks, settings),
                     .wiring = Wiring(count),
                     .rank = rank,
                     .crowded = outnumberCores(ranks),
                     .arenas = std::vector<ArenaPair>(count)};
  Machine& machine = result.machine;
  const size_t bytes = ArenaLayout(machine).bytes();
  std::vector<Address> addresses;
  std::vector<DeviceFacts> devices;
  Fabric slowest = machine.fabric;
  for (const RankFacts& peer : ranks) {
    addresses.push_back(peer.exchange);
    devices.push_back(peer.device);
    slowest = std::max(slowest, device.fabricTo(peer.device));
  }

  result.devices = devices;
  if (count == 1) return result;

  Pairs pairs(count);
  auto candidates = device.transports(settings, devices);
  for (auto& transport : candidates) {
    const bool isLast = &transport == &candidates.back();
    std::vector<std::byte*> attached(count);
    Reach reach{.slowest = std::max(slowest, transport->fabric())};
    const auto attach = [&](int peer, const Descriptor& arena) {
      if (pairs.has(rank, peer)) return;
      try {
        attached[peer] = transport->attach(peer, arena);
        reach.attached.set(peer);
      } catch (const Error& error) {
        if (isLast) fail(error.code(), "cannot reach {}: {}", ranks[peer].describe(peer), error.what());
        log::info(log::kInit | log::kP2p, "rank {} cannot reach rank {} through {}: {}", rank, peer, transport->name(),
                  error.what());
      }
    };
    exchange.run(addresses, transport->create(bytes), attach, patienceWithPeers);
    log::info(log::kAlloc, "rank {} has an arena of {} in {}", rank, formatBytes(bytes), transport->name());

    const std::vector<Reach> reaches = ring.allGather(reach, patience);
    if (pairs.count() > 0) machine.uniform = false;
    pairs.addMutual(reaches);
    for (const Reach& other : reaches) machine.fabric = std::max(machine.fabric, other.slowest);

    std::vector<int> reached;
    for (int peer = 0; peer < count; ++peer) {
      if (attached[peer] == nullptr || !pairs.has(rank, peer)) continue;
      result.arenas[peer] = {transport->arena(), attached[peer]};
      reached.push_back(peer);
    }
    if (!reached.empty()) {
      log::info(log::kInit | log::kP2p | log::kShm, "rank {} reaches {} through {}", rank, formatRanks(reached),
                transport->name());
    }
    result.transports.push_back(std::move(transport));
    if (pairs.isComplete()) break;
  }
  return result;
}

}  // namespace braid
