// The lock under which threads put calls on a GPU's streams.
#include "executor/cuda/host/enqueue_lock.hpp"

#include <gtest/gtest.h>

#include <future>
#include <thread>

namespace braid::gpu {
namespace {

using namespace std::chrono_literals;

std::future<bool> acquireElsewhere(EnqueueLock& lock) {
  return std::async(std::launch::async, [&] { return lock.acquire().owns_lock(); });
}

TEST(EnqueueLock, MakesASecondThreadWaitForTheFirst) {
  EnqueueLock lock(1h, 1h);
  auto first = lock.acquire();
  ASSERT_TRUE(first.owns_lock());
  auto second = acquireElsewhere(lock);
  EXPECT_EQ(second.wait_for(50ms), std::future_status::timeout);
  first.unlock();
  EXPECT_TRUE(second.get());
}

TEST(EnqueueLock, LetsThreadsPassAHolderThatIsBlocked) {
  EnqueueLock lock(100ms, 1h);
  auto blocked = lock.acquire();
  // Were each of these to wait, they would outlast the test's time limit.
  for (int i = 0; i < 10'000; ++i) ASSERT_FALSE(acquireElsewhere(lock).get());
  blocked.unlock();
  EXPECT_TRUE(acquireElsewhere(lock).get());
}

TEST(EnqueueLock, MakesThreadsWaitAgainAfterThePause) {
  EnqueueLock lock(30ms, 1ms);
  const auto blocked = lock.acquire();
  EXPECT_FALSE(acquireElsewhere(lock).get());
  std::this_thread::sleep_for(5ms);
  const auto start = Clock::now();
  EXPECT_FALSE(acquireElsewhere(lock).get());
  EXPECT_GE(Clock::now() - start, 30ms);
}

}  // namespace
}  // namespace braid::gpu
