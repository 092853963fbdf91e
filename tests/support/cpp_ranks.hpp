// For the tests of braid.hpp, on CPU ranks.
#pragma once

#include <braid.hpp>
#include <thread>

#include "support/job.hpp"

namespace braid::test {

using Ints = std::vector<int>;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using namespace std::chrono_literals;

/// A count far beyond what a link holds.
constexpr size_t kLarge = size_t{1} << 20;

inline Environment longDelay() { return {{"NCCL_AGG_CHANNEL_TIME", "60000000"}}; }

inline void runRanks(int ranks, const std::function<void(Rank&, Communicator&)>& body,
                     const Environment& environment = {}) {
  runJob({.ranks = ranks, .environment = environment}, [&](Rank& rank) {
    Communicator comm(rank.connect());
    body(rank, comm);
  });
}

inline std::string errorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

/// Waits without calling wait(), so the library's own thread must do the work.
inline void poll(const Request& request) {
  while (!request.done()) std::this_thread::sleep_for(200us);
}

}  // namespace braid::test
