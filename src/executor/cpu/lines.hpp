// How a CPU fills and reads a slot under each protocol. LL and LL128 cut the payload into lines that each carry a flag.
// An LL line is one 8-byte word, so its relaxed store carries payload and flag together. An LL128 line is a cache line,
// whose flag is stored with release after its payload and loaded with acquire. Simple has no flags; the slot's header,
// which the caller stores with release, covers the whole payload.
#pragma once

#include <algorithm>
#include <cstring>

#include "executor/cpu/slot_writer.hpp"
#include "protocol/link.hpp"

namespace braid::cpu {

constexpr LineFormat kLl = cpuFormat(Protocol::ll);
constexpr LineFormat kLl128 = cpuFormat(Protocol::ll128);

inline uint64_t& wordAt(std::byte* area, size_t offset) { return *reinterpret_cast<uint64_t*>(area + offset); }

/// Calls `visit(line, offset, size)` for each line of `bytes` of payload. All but the last have a constant size, which
/// turns their memcpy into moves.
template <LineFormat kFormat, class Visitor>
void forEachLine(std::byte* area, uint32_t bytes, Visitor visit) {
  uint32_t offset = 0;
  for (; offset + kFormat.payload <= bytes; offset += kFormat.payload, area += kFormat.wire) {
    visit(area, offset, kFormat.payload);
  }
  if (offset < bytes) visit(area, offset, bytes - offset);
}

inline void fillSlot(const Link& link, Protocol protocol, const std::byte* payload, uint32_t bytes,
                     SlotWriter& writer) {
  std::byte* area = link.area(protocol);
  const uint64_t sequence = link.sequence;
  if (protocol == Protocol::ll) {
    forEachLine<kLl>(area, bytes, [&](std::byte* line, uint32_t offset, uint32_t size) {
      uint32_t word = 0;
      std::memcpy(&word, payload + offset, size);
      storeRelaxed(wordAt(line, 0), llWord(word, sequence));
    });
  } else if (protocol == Protocol::ll128) {
    forEachLine<kLl128>(area, bytes, [&](std::byte* line, uint32_t offset, uint32_t size) {
      std::memcpy(line, payload + offset, size);
      storeRelease(wordAt(line, kLl128.payload), ll128Flag(sequence));
    });
  } else if (bytes > 0 && area != payload) {
    writer.write(area, payload, bytes);
  }
}

/// Whether every line's flag is set. It reads them all without branching, so that their cache misses overlap.
inline bool linesHaveArrived(const Link& link, Protocol protocol, uint32_t bytes) {
  uint64_t wrong = 0;
  if (protocol == Protocol::ll) {
    forEachLine<kLl>(link.area(protocol), bytes, [&](std::byte* line, uint32_t, uint32_t) {
      wrong |= (loadRelaxed(wordAt(line, 0)) >> 32) ^ llFlag(link.sequence);
    });
  } else if (protocol == Protocol::ll128) {
    forEachLine<kLl128>(link.area(protocol), bytes, [&](std::byte* line, uint32_t, uint32_t) {
      wrong |= loadAcquire(wordAt(line, kLl128.payload)) ^ ll128Flag(link.sequence);
    });
  }
  return wrong == 0;
}

/// The payload of a slot that has arrived: in the slot itself for Simple, else unpacked into `room`.
inline const std::byte* readSlot(const Link& link, Protocol protocol, uint32_t bytes, std::byte* room) {
  std::byte* area = link.area(protocol);
  if (protocol == Protocol::simple) return area;
  if (protocol == Protocol::ll) {
    forEachLine<kLl>(area, bytes, [&](std::byte* line, uint32_t offset, uint32_t size) {
      const auto word = static_cast<uint32_t>(loadRelaxed(wordAt(line, 0)));
      std::memcpy(room + offset, &word, size);
    });
  } else {
    forEachLine<kLl128>(
        area, bytes, [&](std::byte* line, uint32_t offset, uint32_t size) { std::memcpy(room + offset, line, size); });
  }
  return room;
}

}  // namespace braid::cpu
