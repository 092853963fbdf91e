// Run-length encoding of zeros, for the blocks of the control ring's all-gathers. Most of a block's bytes are the
// unused ends of fixed fields, such as names and lists of addresses, and every rank receives every block.
#pragma once

#include <algorithm>
#include <cstring>

#include "base/error.hpp"
#include "bootstrap/control_message.hpp"

namespace braid {

/// An encoded block is a sequence of these, each followed by its literal bytes.
struct ZeroRun {
  uint16_t zeros;
  uint16_t literals;
};

inline Bytes encodeZeroRuns(std::span<const std::byte> block) {
  constexpr int kShortestRun = 4 * sizeof(ZeroRun);  // A shorter one saves less than it costs to decode.
  Bytes encoded;
  while (!block.empty()) {
    const auto part = block.first(std::min<size_t>(block.size(), UINT16_MAX));
    const auto start = std::ranges::find_if(part, [](std::byte each) { return each != std::byte{0}; });
    const auto end = std::search_n(start, part.end(), kShortestRun, std::byte{0});
    const ZeroRun run{static_cast<uint16_t>(start - part.begin()), static_cast<uint16_t>(end - start)};
    const auto head = std::as_bytes(std::span(&run, 1));
    encoded.insert(encoded.end(), head.begin(), head.end());
    encoded.insert(encoded.end(), start, end);
    block = block.subspan(end - part.begin());
  }
  return encoded;
}

/// Returns the block's size. The block is whole in `room` only if it fits, so an empty `room` just measures it.
inline size_t decodeZeroRuns(std::span<const std::byte> encoded, std::span<std::byte> room) {
  size_t size = 0;
  while (!encoded.empty()) {
    ZeroRun run{};
    if (encoded.size() >= sizeof run) std::memcpy(&run, encoded.data(), sizeof run);
    if (encoded.size() < sizeof run + run.literals) fail(ncclInternalError, "a gathered block is cut short");
    if (size + run.zeros + run.literals <= room.size()) {
      std::ranges::copy(encoded.subspan(sizeof run, run.literals),
                        std::fill_n(room.subspan(size).begin(), run.zeros, std::byte{0}));
    }
    size += run.zeros + run.literals;
    encoded = encoded.subspan(sizeof run + run.literals);
  }
  return size;
}

}  // namespace braid
