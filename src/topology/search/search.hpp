// Finds the rings or trees with the most total bandwidth that overload no edge. search.cpp explains the method.
#pragma once

#include "topology/search/channels.hpp"

namespace braid::topology {

/// The most channels that a graph file may hold.
constexpr size_t kMaxGraphChannels = 64;

/// The answer is always the same for the same machine. `effort` scales the work that the search may do. If no channel
/// can join all GPUs, the answer is one channel in GPU order at a token speed. With no GPUs, it is empty.
ChannelSet searchChannels(const LoadModel& model, double effort = 1);

}  // namespace braid::topology
