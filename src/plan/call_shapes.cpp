// The cost model's choice of how many channels a call uses, and of the chunks and rounds into which it is cut.
#include <algorithm>
#include <cmath>

#include "plan/cost_model.hpp"
#include "plan/fabric_constants.hpp"
#include "plan/kernel_choice.hpp"

namespace braid {
namespace {

/// A smaller call on CPUs gains nothing from using all of a topology's rings.
constexpr uint64_t kBytesForAllRings = 64 * kKiB;

/// The slots of all the ranks on a GPU stay in its L2 if they leave half of it to the users' buffers.
constexpr uint64_t kCachedSlotBytes = 24 * kMiB;

/// Between ranks that share their memory a deeper pipeline (Shape::lag) gains nothing, however many slots a link has.
constexpr int kLongestLag = 2;
/// A chunk is halved no further than this, where a step's fixed cost outweighs its bytes.
constexpr uint32_t kSmallestHalvedChunk = 8 * kKiB;

/// Chunks are whole vectors, and whole cache lines once that costs little balance.
uint64_t alignChunk(uint64_t bytes) { return roundUp<uint64_t>(bytes, bytes > kKiB ? 128 : 16); }

}  // namespace

/// On a network each channel adds messages, so that fewer are often faster.
int CostModel::fastestChannels(Collective kind, uint64_t bytes, Choice choice, int limit) const {
  const auto timeOn = [&](int channels) {
    choice.channels = static_cast<uint8_t>(std::min(channels, limit));
    return microseconds(kind, bytes, withChunks(kind, bytes, choice));
  };
  int best = 1;
  double least = timeOn(best);
  for (int channels = 2; channels < 2 * limit; channels *= 2) {
    if (const double time = timeOn(channels); time < least) {
      least = time;
      best = channels;
    }
  }
  return best;
}

Choice CostModel::withChannels(Collective kind, uint64_t bytes, Choice choice, int limit) const {
  const Profile& round = profile(kind, choice);
  limit = std::min(limit, round.channels);
  const double traffic = static_cast<double>(bytes) * touched(round.busiest, choice.protocol);
  double worthwhile = std::ceil(traffic / constants_->bytesPerChannel[indexOf(choice.protocol)]);
  if (machine_.fabric != Fabric::cpu && commSize_.hosts > 1) worthwhile = fastestChannels(kind, bytes, choice, limit);
  // A whole multiple of the topology's rings loads them all alike.
  const bool followsRings =
      (machine_.hasKnownWires() ? patternOf(choice.algorithm) != TrafficPattern::allPairs
                                : !isDirect(choice.algorithm) && !usesScratch(choice.algorithm)) &&
      !isTransfer(kind);
  if (followsRings && (machine_.fabric == Fabric::cpu ? bytes >= kBytesForAllRings : worthwhile > 1)) {
    worthwhile = std::ceil(worthwhile / machine_.channelMultiple) * machine_.channelMultiple;
  }
  const int least = isTransfer(kind) ? 1 : machine_.minChannels;
  choice.channels = static_cast<uint8_t>(std::clamp<double>(worthwhile, least, std::max(least, limit)));
  return withChunks(kind, bytes, choice);
}

Choice CostModel::withChunks(Collective kind, uint64_t bytes, Choice choice) const {
  choice.halvings = 0;
  if (!machine_.isWired() || choice.protocol != Protocol::simple || usesScratch(choice.algorithm)) return choice;
  Choice best = choice;
  double least = HUGE_VAL;
  const uint32_t slot = profile(kind, choice).slotPayload[indexOf(Protocol::simple)];
  for (; choice.halvings == 0 || slot >> choice.halvings >= kSmallestHalvedChunk; ++choice.halvings) {
    if (const double time = microseconds(kind, bytes, choice); time < least) {
      least = time;
      best = choice;
    }
  }
  return best;
}

Shape CostModel::cutIntoColumns(Collective kind, uint64_t bytes, const Choice& choice, uint8_t widening) const {
  const Profile& round = profile(kind, choice);
  const auto userBytes = [&](size_t room) { return room / widening / Column::kAlignment * Column::kAlignment; };
  const uint64_t widest = userBytes(machine_.scratchBytes() / Column::paddedRows(machine_.ranks));
  Shape shape = outline(kind, choice.algorithm);
  shape.bytes = bytes;
  shape.rounds = std::max<uint64_t>(ceilDiv(bytes, widest * choice.channels), 1);
  shape.chunk = static_cast<uint32_t>(userBytes(round.slotPayload[indexOf(choice.protocol)]));
  shape.channels = choice.channels;
  shape.lag = static_cast<uint8_t>(std::min(round.slots / 2, kLongestLag));
  shape.widening = widening;
  return shape;
}

uint32_t CostModel::chunksInPooledSlot(const Shape& shape, const Choice& choice) const {
  if (routeOf(choice.algorithm) != Route::pair || choice.protocol != Protocol::simple) return 0;
  const Profile& round = profile(shape.collective, choice);
  const bool leavesHost = round.rankAway > 0;
  const uint32_t chunks = machine_.pooledSlotBytes(choice.distance, leavesHost) / shape.chunk;
  // A grant comes with the first credit, so up to two fillings of the link go by in its own slots. A send borrows only
  // if more than as much again is left after those.
  return chunks > 1 && shape.rounds > 4U * (leavesHost ? round.networkSlots : round.slots) ? chunks : 0;
}

Shape CostModel::cut(Collective kind, uint64_t bytes, const Choice& choice, uint8_t widening) const {
  if (hasColumns(choice.algorithm, kind)) return cutIntoColumns(kind, bytes, choice, widening);
  const Profile& round = profile(kind, choice);
  uint64_t capacity = round.slotPayload[indexOf(choice.protocol)];
  if (choice.halvings > 0) capacity = (capacity >> choice.halvings) / kSimpleTilePayload * kSimpleTilePayload;
  if (widening > 1) capacity = capacity / widening / 16 * 16;
  // In a direct all-reduce of two hops every rank fills slots for every other. On a shared GPU those stay in L2 only if
  // each is used in part.
  if (machine_.fabric == Fabric::sharedGpu && !machine_.hasLongHops() && machine_.launching != Launching::timeSliced &&
      isDirect(choice.algorithm) && round.hops.all > 1 && kind == Collective::allReduce &&
      choice.protocol == Protocol::simple) {
    const uint64_t slots = uint64_t{choice.channels} * round.slots * machine_.ranks * machine_.ranks;
    capacity = std::min(capacity, std::max<uint64_t>(kCachedSlotBytes / slots / (4 * kKiB), 1) * 4 * kKiB);
  }
  const uint64_t covered = bytes * round.blocks;
  const uint64_t chunksPerRound = uint64_t{choice.channels} * round.parts;
  // An empty send still takes a slot, so that its receive can be checked against it.
  const uint64_t share = std::max<uint64_t>(chunksPerRound == 1 ? covered : ceilDiv(covered, chunksPerRound), 1);
  Shape shape = outline(kind, choice.algorithm);
  uint64_t chunk = std::min(alignChunk(share), capacity);
  if (share > capacity) {
    chunk = std::min(alignChunk(ceilDiv(share, ceilDiv(share, capacity))), capacity);
    shape.rounds = ceilDiv(share, chunk);
  }
  shape.bytes = bytes;
  shape.chunk = static_cast<uint32_t>(chunk);
  shape.channels = choice.channels;
  const int lag = machine_.isWired() ? round.slots / 2 : std::min(round.slots / 2, kLongestLag);
  shape.lag = static_cast<uint8_t>(std::min<uint64_t>(lag, shape.rounds));
  shape.usesPool = chunksInPooledSlot(shape, choice) > 0 ? 1 : 0;
  shape.widening = widening;
  return shape;
}

}  // namespace braid
