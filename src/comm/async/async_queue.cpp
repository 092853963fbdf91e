#include "comm/async/async_queue.hpp"

#include "base/system.hpp"

namespace braid {

AsyncQueue::AsyncQueue(Communicator& communicator)
    : communicator_(communicator),
      executor_(*communicator.dispatcher().parts.executor),
      p2pEngine_(*communicator.dispatcher().parts.p2pEngine) {}

bool AsyncQueue::wait(const Request& request, Until deadline) {
  if (request.hasEnded()) return true;
  Lock lock(mutex_);
  const bool mayTakeTurns = !deadline || hasBriefTurns();
  ++waiters_;
  if (!mayTakeTurns) rouse();
  while (!request.hasEnded() && (!deadline || Clock::now() < *deadline)) {
    if (mayTakeTurns && !inTurn_ && !stopped_) {
      turn(lock);
    } else if (deadline) {
      ended_.wait_until(lock, *deadline);
    } else {
      ended_.wait(lock);
    }
  }
  --waiters_;
  if (hasWork()) {
    rouse();
    ended_.notify_all();  // Another waiter may take over.
  }
  return request.hasEnded();
}

void AsyncQueue::requireOpen() const {
  if (stopped_) fail(ncclInvalidUsage, "the communicator was finalized");
}

void AsyncQueue::rouse() {
  if (!thread_.joinable() && !stopped_) thread_ = startThread("braid-async", [this] { serve(); });
  roused_.notify_one();
}

void AsyncQueue::stop() {
  Lock lock(mutex_);
  if (!std::exchange(stopped_, true)) executor_.wake();
  roused_.notify_one();
  ended_.wait(lock, [&] { return !inTurn_; });
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

void AsyncQueue::serve() {
  Lock lock(mutex_);
  while (!stopped_) {
    if (inTurn_ || !hasWork()) {
      roused_.wait(lock);
    } else if (const Clock::duration pause = turn(lock); pause > Clock::duration::zero() && !stopped_) {
      roused_.wait_for(lock, pause);
    }
  }
}

Clock::duration AsyncQueue::turn(Lock& lock) {
  inTurn_ = true;
  const Clock::duration pause = takeTurn(lock);
  inTurn_ = false;
  if (stopped_) ended_.notify_all();
  return pause;
}

}  // namespace braid
