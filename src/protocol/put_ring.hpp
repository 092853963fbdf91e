// The FIFO in pinned host memory through which a GPU gets the puts that came over TCP. The host posts entries, and the
// rank's next wait for a signal takes them: it copies each to its window, and raises the signals among them in order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace braid {

struct PutRing {
  static constexpr uint32_t kEntries = 64;
  static constexpr uint32_t kEntryBytes = 64 << 10;

  struct Entry {
    std::byte* target = nullptr;
    uint32_t* signal = nullptr;  ///< If set, the counter to add one to after the copy.
    /// A wait whose launch has a higher number fails, since the window was deregistered before it.
    uint64_t lastLaunch = UINT64_MAX;
    uint32_t bytes = 0;
  };

  // Counts of entries, which wrap. Each has one writer, which stores it with release.
  uint32_t accepted = 0;  ///< Those that the host has, also if the ring has no room for them yet.
  uint32_t posted = 0;
  alignas(128) uint32_t taken = 0;  ///< The GPU writes this one.

  alignas(128) std::array<Entry, kEntries> entries{};
  alignas(128) std::array<std::array<std::byte, kEntryBytes>, kEntries> payloads;
};

}  // namespace braid
