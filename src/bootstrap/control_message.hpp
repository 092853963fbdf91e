// The messages that ranks send each other on their control connections; control_ring.hpp says when. Encoding and
// decoding do no I/O.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace braid {

using Bytes = std::vector<std::byte>;

/// How a rank has stopped taking part. A report of a kind further down this list replaces one of a kind further up.
enum class DepartureKind : uint8_t {
  none,
  revoked,  ///< The rank makes no more calls, but still takes part in set-up such as a shrink.
  silent,   ///< The rank's host has stopped answering.
  died,     ///< The rank's process has ended without announcing it.
  left,     ///< The rank has destroyed or aborted its communicator, and announced that.
};

constexpr bool isGone(DepartureKind kind) { return kind > DepartureKind::revoked; }

struct Departure {
  uint64_t finishedGathers = 0;  ///< How many all-gathers the rank completed; known only if it left or revoked.
  int16_t rank = 0;
  uint16_t kind = 0;                 ///< A DepartureKind, widened so that the struct has no padding.
  uint32_t finishedForChildren = 0;  ///< Like `finishedGathers`, for the all-gathers of splits and grows.

  [[nodiscard]] DepartureKind how() const { return static_cast<DepartureKind>(kind); }
};

struct ControlMessage {
  enum class Kind : uint8_t {
    blocks,      ///< Contributions to all-gather `number`, of the ranks from `origin` on; see BruckAllGather.
    failure,     ///< `number` is the result code, and the body the cause.
    departures,  ///< The body is an array of Departure.
    notice,      ///< A broadcast to all ranks. `number` is its id.
    answer,      ///< A reply to notice `number`.
  };
  /// The longest body in a job of that size. It has room for all kinds of departure of every rank.
  static constexpr size_t maxBodyBytes(int ranks) {
    return size_t{128} * 1024 + ranks * static_cast<size_t>(DepartureKind::left) * sizeof(Departure);
  }

  Kind kind = Kind::blocks;
  uint8_t topic = 0;  ///< What a notice is about. The ring's user defines the values.
  int origin = 0;
  uint64_t number = 0;
  Bytes body;

  /// Appends the encoded message: a header, then the body.
  void appendTo(Bytes& frames) const;
  [[nodiscard]] std::vector<Departure> departures() const;
};

/// Decodes the first message of `rest` and removes it, if all of it has arrived. Throws if no rank in a job of `ranks`
/// ranks could have sent it.
std::optional<ControlMessage> decodeControl(std::span<const std::byte>& rest, int ranks);

}  // namespace braid
