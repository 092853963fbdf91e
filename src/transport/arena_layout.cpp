#include "transport/arena_layout.hpp"

namespace braid {
namespace {

/// A GPU's cache line, and the pair of lines that a CPU fetches together.
constexpr uint32_t kLine = 128;

}  // namespace

Link networkLinkPattern(const RouteCapacity& capacity, bool takesLl) {
  const uint32_t packed = takesLl ? roundUp(capacity.slotPayload[indexOf(Protocol::ll)], kLine) : 0;
  return {.lineStride = kLine + 3 * packed,
          .bulkStride = roundUp(capacity.slotPayload[indexOf(Protocol::simple)], kLine),
          .ll128Offset = kLine + 2 * packed,
          .llOffset = kLine,
          .slots = static_cast<uint8_t>(capacity.networkSlots),
          .isNetwork = true};
}

size_t ArenaLayout::gpuBytesOf(const RouteCapacity& route, int links) {
  size_t slot = size_t{kLine} * links;
  for (size_t protocol = 0; protocol < kProtocolCount; ++protocol) {
    const LineFormat format = gpuFormat(static_cast<Protocol>(protocol));
    slot +=
        size_t{route.slotPayload[protocol]} / format.payload * format.wire * (route.storedOnce[protocol] ? 1 : links);
  }
  return route.channels * (route.slots * slot + size_t{kLine} * links);
}

ArenaLayout::ArenaLayout(const Machine& machine)
    : bytes_(machine.fabric == Fabric::cpu ? kReservedBytes : kReservedGpuBytes) {
  const bool onCpu = machine.fabric == Fabric::cpu;
  std::vector<int32_t> hostSizes(machine.ranks);
  placeOfRank_.reserve(machine.ranks);
  for (int rank = 0; rank < machine.ranks; ++rank)
    placeOfRank_.push_back(hostSizes[machine.hostOfRank.empty() ? 0 : machine.hostOfRank[rank]]++);
  const int neighbours = std::ranges::max(hostSizes) - 1;
  for (size_t index = 0; index < kRouteCount; ++index) {
    const auto route = static_cast<Route>(index);
    const RouteCapacity& capacity = machine.routes[index];
    const auto areaBytes = [&](Protocol protocol) {
      const LineFormat format = onCpu ? cpuFormat(protocol) : gpuFormat(protocol);
      return ceilDiv(capacity.slotPayload[indexOf(protocol)], format.payload) * format.wire;
    };
    RouteLayout& layout = routes_[index];
    Link& pattern = layout.pattern;
    // On a CPU the first LL words share the header's cache line, so the smallest messages cost one miss.
    pattern.llOffset = onCpu ? sizeof(uint64_t) : kLine;
    pattern.ll128Offset = roundUp(pattern.llOffset + areaBytes(Protocol::ll), kLine);
    pattern.lineStride = roundUp(pattern.ll128Offset + areaBytes(Protocol::ll128), kLine);
    pattern.bulkStride = roundUp(areaBytes(Protocol::simple), kLine);
    pattern.slots = static_cast<uint8_t>(capacity.slots);

    const int ports = capacity.ports > 0 ? capacity.ports : Wiring::portCount(route, machine.ranks);
    const int links = portsAreRanks(route) ? neighbours : ports;
    layout.linksPerChannel = links;
    layout.credits = reserve(kLine, capacity.channels, links, false);
    layout.lines = reserve(size_t{pattern.lineStride} * pattern.slots, capacity.channels, links,
                           capacity.storedOnce[indexOf(Protocol::ll)]);
    layout.bulk = reserve(size_t{pattern.bulkStride} * pattern.slots, capacity.channels, links,
                          capacity.storedOnce[indexOf(Protocol::simple)]);
  }
  poolStart_ = reserve(machine.localPool.bytes(), 1, 1, false).start;
}

ArenaLayout::Region ArenaLayout::reserve(size_t bytesPerLink, int channels, int linksPerChannel, bool storedOnce) {
  const Region region{bytes_, bytesPerLink, storedOnce};
  bytes_ += bytesPerLink * channels * (storedOnce ? 1 : linksPerChannel);
  return region;
}

Link ArenaLayout::link(const Terminal& sender, std::byte* senderArena, const Terminal& receiver,
                       std::byte* receiverArena) const {
  const RouteLayout& layout = routes_[indexOf(sender.route)];
  // Where ports are ranks, a rank has no link to itself, so later places move down by one.
  const auto linkIndex = [&](const Terminal& end) {
    return portsAreRanks(end.route) ? placeOfRank_[end.port] - (end.port > end.rank ? 1 : 0) : end.port;
  };
  const auto at = [&](const Region& region, std::byte* arena, const Terminal& end) {
    return arena + region.start + region.bytesPerLink * (end.channel * layout.linksPerChannel + linkIndex(end));
  };
  const auto slots = [&](const Region& region) {
    return region.storedOnce ? senderArena + region.start + region.bytesPerLink * sender.channel
                             : at(region, receiverArena, receiver);
  };
  Link link = layout.pattern;
  link.credit = reinterpret_cast<uint64_t*>(at(layout.credits, senderArena, sender));
  link.lines = slots(layout.lines);
  link.bulk = slots(layout.bulk);
  // Of the links that share one copy of a fan's slots, only the first writes it.
  link.writesLines = !layout.lines.storedOnce || linkIndex(sender) == 0;
  link.writesBulk = !layout.bulk.storedOnce || linkIndex(sender) == 0;
  return link;
}

std::vector<ByteRange> ArenaLayout::credits() const {
  std::vector<ByteRange> ranges;
  for (const RouteLayout& layout : routes_) {
    if (const size_t bytes = layout.lines.start - layout.credits.start) ranges.push_back({layout.credits.start, bytes});
  }
  return ranges;
}

std::vector<ByteRange> ArenaLayout::slotsOfCollectives() const {
  std::vector<ByteRange> ranges;
  for (size_t index = 0; index < kRouteCount; ++index) {
    const size_t start = routes_[index].lines.start;
    const size_t end = index + 1 < kRouteCount ? routes_[index + 1].credits.start : bytes_;
    if (index != indexOf(Route::pair) && end > start) ranges.push_back({start, end - start});
  }
  return ranges;
}

}  // namespace braid
