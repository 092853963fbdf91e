// The cost model's part for links that cross a wire, where a call is a pipeline: while one slot travels, the channel
// fills the next, and the other channels use the wire. So a long call takes as long as the slowest of these, and not
// their sum:
//
//   channels   a channel's own work: a fixed cost for each step, and moving the step's bytes
//   wire       the bytes over the bandwidth of the interconnect, or of the network
//   proxy      what the proxy's thread spends on each slot that crosses the network
//   window     a link passes only its slots in each round trip, from filling a slot to the return of its credit
//
// Times are in microseconds, and are totals for the call unless they say "each".
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "base/portable.hpp"

namespace braid {

/// What takes most of a call's time.
enum class Limit : uint8_t { latency, channels, interconnect, network, proxy, window };

constexpr std::string_view nameOf(Limit limit) {
  return std::array{"latency", "channels", "interconnect", "network", "proxy", "window"}[indexOf(limit)];
}

struct Prediction {
  double microseconds = 0;
  Limit limit = Limit::latency;

  void raiseTo(const Prediction& other) {
    if (other.microseconds > microseconds) *this = other;
  }
};

struct Pipeline {
  double steps = 1;     ///< In which a channel moves data.
  double slots = 1;     ///< That a link passes. A ring has fewer than steps, since its round's last step sends none.
  double eachStep = 0;  ///< A step's fixed cost.
  double moving = 0;    ///< What a channel alone needs for its bytes.
  double eachHop = 0;   ///< The mean latency from a rank's store to its peer's next one.
  double eachBlockingHop = 0;  ///< That of the hop which a step waits for: a peer's slot, or else a credit.
  double lag = 1;              ///< How many steps may pass meanwhile; see Shape::lag.
  double eachFarHop = 0;       ///< The latency of a hop over the network; 0 if there is none.
  double networkSlots = 1;     ///< In a network link.
  /// If positive, a step's fixed cost passes while the step before it moves its bytes, all but this much.
  double eachExposedStep = 0;
  Prediction wire;  ///< The tightest of the bounds that all channels share.

  /// The time from the first step's start to the last one's arrival, at one rank.
  [[nodiscard]] Prediction predict() const {
    const double work = eachStep + moving / steps;
    Prediction slowest{wire.microseconds + eachStep + eachHop, wire.limit};
    const double inTurn = eachExposedStep > 0 ? std::max(eachStep, eachExposedStep + moving / steps) : work;
    slowest.raiseTo({steps * inTurn + eachHop, Limit::channels});
    slowest.raiseTo({slots * (eachBlockingHop + work) / lag, Limit::window});
    // A round trip is the sender's step, a hop, the receiver's step and the credit's hop.
    if (eachFarHop > 0) slowest.raiseTo({slots * 2 * (eachFarHop + work) / networkSlots, Limit::window});
    return slowest;
  }
};

}  // namespace braid
