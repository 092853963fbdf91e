// Sizes the channels and slots of GPU ranks whose links cross a wire: NVLink, PCIe or a network.
//
// A link's window is the bytes of all its slots. A wire stays busy only if the windows of the links that share it hold
// its bandwidth times a round trip, so they get twice that. A rank's memory is bounded, so if the routes together ask
// for more, those that are furthest above their share of it get smaller slots.
#pragma once

#include "base/settings.hpp"
#include "plan/machine.hpp"

namespace braid {

/// What a GPU rank may hold for a communicator, on one host and with a network.
constexpr size_t kMostBytesOnOneHost = 128 * kMiB;
constexpr size_t kMostBytesWithNetwork = 256 * kMiB;

/// As many channels, and so thread blocks, as it takes to fill the machine's wires.
int channelsForWires(const Machine& machine);

/// Resizes the routes that the machine has, which must have its final channel counts.
void fitWindowsToWires(Machine& machine, const Settings& settings);

/// Removes each pool whose slots would not hold two of any link's own.
void dropUselessPools(Machine& machine);

/// The most GPU and pinned memory that any rank holds for the communicator: slots, scratch, staging buffer and tables.
size_t bytesHeldByRank(const Machine& machine);

}  // namespace braid
