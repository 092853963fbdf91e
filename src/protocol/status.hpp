// What a rank's host and its executor tell each other while calls run. For a GPU it lies in mapped host memory, so
// neither side needs a CUDA call, which could block behind a spinning kernel.
#pragma once

#include <array>

#include "bootstrap/limits.hpp"
#include "protocol/link.hpp"

namespace braid {

enum class FaultKind : uint8_t { none, mismatch, peerLeft };

/// Why a wait gave up.
struct Fault {
  uint64_t call = 0;  ///< The collective's number, or 0 for a send or receive.
  uint64_t expectedHeader = 0;
  uint64_t header = 0;
  int32_t peer = 0;
  FaultKind kind = FaultKind::none;
};

struct alignas(16) LoggedCall {
  uint64_t number = 0;  ///< Collectives count from 1 on each communicator, graph replays included.
  Signature signature;
};

struct Status {
  static constexpr size_t kLogSize = 256;

  // The host writes these.
  uint32_t abort = 0;
  std::array<uint32_t, kMaxRanks / 32> departed{};

  // The executor writes these.
  alignas(128) uint32_t hasFault = 0;  ///< Stored with release, after `fault`.
  Fault fault;
  alignas(128) std::array<LoggedCall, kLogSize> log{};

  /// All that a departed rank sent is visible once this is true.
  [[nodiscard]] BRAID_PORTABLE bool hasDeparted(int rank) const {
    return ((loadAcquire(departed[rank / 32]) >> (rank % 32)) & 1) != 0;
  }

  BRAID_PORTABLE void logCall(uint64_t number, const Signature& signature) {
    log[number % kLogSize] = {number, signature};
  }

  BRAID_PORTABLE void report(const Fault& found) {
    fault = found;
    storeRelease(hasFault, 1U);
  }
};

}  // namespace braid
