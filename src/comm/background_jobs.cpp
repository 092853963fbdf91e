#include "comm/background_jobs.hpp"

#include "base/system.hpp"

namespace braid {

void BackgroundJobs::start(std::shared_ptr<void> owner, std::function<void()> work) {
  const auto ended = std::make_shared<std::promise<void>>();
  const std::scoped_lock lock(mutex_);
  const auto job = [this, owner = std::move(owner), earlier = last_, work = std::move(work), ended] {
    if (earlier.valid()) earlier.wait();
    try {
      work();
    } catch (const std::exception&) {
      health_.fail(currentError());
      const std::scoped_lock errorLock(mutex_);
      lastError_ = currentError();
    }
    running_.fetch_sub(1, std::memory_order_release);
    ended->set_value();
  };
  lastError_.reset();
  running_.fetch_add(1, std::memory_order_relaxed);
  try {
    startThread("braid-setup", job).detach();
  } catch (const std::exception&) {
    running_.fetch_sub(1, std::memory_order_relaxed);
    health_.fail(currentError());
    throw;
  }
  last_ = ended->get_future();
}

void BackgroundJobs::await() {
  std::unique_lock lock(mutex_);
  const std::shared_future<void> job = last_;
  lock.unlock();
  if (job.valid()) job.wait();
}

std::optional<Error> BackgroundJobs::lastError() {
  const std::scoped_lock lock(mutex_);
  return isBusy() ? std::nullopt : lastError_;
}

}  // namespace braid
