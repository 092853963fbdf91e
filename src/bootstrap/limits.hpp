// Limits that the library and the braid command share.
#pragma once

namespace braid {

/// The most ranks in a communicator.
constexpr int kMaxRanks = 1024;

}  // namespace braid
