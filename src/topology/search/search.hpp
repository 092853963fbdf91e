// Finds the rings or trees that carry the most without overbooking any link.
#pragma once

#include "topology/search/channels.hpp"

namespace braid::topology {

/// The most channels that a graph file may hold.
constexpr size_t kMaxGraphChannels = 64;

/// Always gives the same answer for the same machine. `effort` scales the work that it may do. If no channel can join
/// all GPUs, the answer is their plain order at a token speed; with no GPUs it is empty.
ChannelSet searchChannels(const LoadModel& model, double effort = 1);

}  // namespace braid::topology
