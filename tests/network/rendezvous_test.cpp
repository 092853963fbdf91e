// The rendezvous at a fixed root, on loopback.
#include "bootstrap/rendezvous.hpp"

#include <gmock/gmock.h>

#include <future>

#include "bootstrap/socket.hpp"

namespace braid {
namespace {

using testing::HasSubstr;

// Whether the abort finds rank 0 still connecting to its root depends on timing, so the test has many rounds.
TEST(Rendezvous, RankZeroThatIsAbortedAtOnceDoesNotPassForDead) {
  const Error abort(ncclInvalidUsage, "the user has aborted");
  // The ranks may also meet before the abort is noticed.
  const auto isRight = testing::AnyOf(HasSubstr(abort.what()), testing::IsEmpty());
  for (int round = 0; round < 50 && !HasFailure(); ++round) {
    const uint16_t unused = Socket::listenOn(IpAddress::loopback(AF_INET).at(0)).address().port();
    const JobIds ids(fixedRoot({"127.0.0.1", unused}, {}, "test"));
    std::array<FirstError, 2> ends;
    const auto errorOf = [&](int rank) -> std::string {
      try {
        checkIn(ids, rank, 2, AddressList::advertising({IpAddress::loopback(AF_INET)}),
                Deadline(Seconds(60), &ends[rank]));
      } catch (const Error& error) {
        return error.what();
      }
      return "";
    };
    auto peer = std::async(std::launch::async, errorOf, 1);
    ends[0].set(abort);
    EXPECT_THAT(errorOf(0), isRight);
    // A root that no peer had reached has ended, and the peer would wait for another.
    if (peer.wait_for(Deadline::kCheckInterval) == std::future_status::timeout) ends[1].set(abort);
    EXPECT_THAT(peer.get(), isRight);
  }
}

}  // namespace
}  // namespace braid
