// What ranks send each other on their control connections. Encoding and decoding are pure.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace braid {

using Bytes = std::vector<std::byte>;

/// How a rank has stopped taking part. Word of a later kind replaces word of an earlier one.
enum class DepartureKind : uint8_t {
  none,
  revoked,  ///< It makes no more calls, but still takes part in set-up.
  silent,   ///< Its host has stopped answering.
  died,
  left,
};

constexpr bool isGone(DepartureKind absence) { return absence > DepartureKind::revoked; }

struct Departure {
  uint64_t finishedGathers = 0;  ///< Known only of a rank that left.
  int32_t rank = 0;
  uint32_t absence = 0;

  [[nodiscard]] DepartureKind how() const { return static_cast<DepartureKind>(absence); }
};

struct ControlMessage {
  enum class Kind : uint8_t {
    block,       ///< `origin`'s share of all-gather `number`.
    failure,     ///< `number` is the result code, and the body the cause.
    departures,  ///< The body is an array of Departure.
    notice,      ///< For all ranks. `number` tells it from other notices.
    answer,      ///< To notice `number`.
  };
  static constexpr size_t kMaxBodyBytes = size_t{64} * 1024;

  Kind kind = Kind::block;
  uint8_t topic = 0;  ///< Of a notice; the ring's user gives it a meaning.
  int origin = 0;
  uint64_t number = 0;
  Bytes body;

  void appendTo(Bytes& frames) const;
  [[nodiscard]] std::vector<Departure> departures() const;
};

/// Takes the first message off `rest`, if all of it is there. Throws if it is not one that a job of this size can send.
std::optional<ControlMessage> decodeControl(std::span<const std::byte>& rest, int ranks);

}  // namespace braid
