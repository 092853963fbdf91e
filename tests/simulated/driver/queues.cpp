#include "simulated/driver/queues.hpp"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <thread>

#include "base/system.hpp"
#include "simulated/driver/backend.hpp"

namespace braid::simulated {

/// Advances the queues under the driver's lock, and their kernels without it.
struct Engine {
  using Clock = std::chrono::steady_clock;

  struct Running {
    const Context* context;
    std::weak_ptr<device::Execution> grid;
  };

  void add(Queue* queue) {
    if (std::ranges::count(busy, queue) == 0) busy.push_back(queue);
    if (!std::exchange(hasStarted, true)) startThread("simulated-gpu", [this] { run(); }).detach();
    hasNews = true;
    news.notify_one();
  }

  [[noreturn]] void run() {
    std::unique_lock lock(lasting<std::recursive_mutex>());
    for (Clock::time_point lastProgress;;) {
      hasNews = false;
      const Clock::time_point began = Clock::now();
      bool hasProgressed = advanceQueues();
      lock.unlock();
      hasProgressed |= advanceKernels();
      lock.lock();
      const Clock::time_point now = Clock::now();
      if (hasProgressed) lastProgress = now;
      if (hasProgressed || hasNews) continue;
      // Nothing tells this thread of other processes' stores. The longer it has waited, the more seldom it looks.
      using std::chrono::microseconds;
      const auto nap = std::clamp<Clock::duration>(std::max((now - lastProgress) / 4, 4 * (now - began)),
                                                   microseconds(50), microseconds(3000));
      busy.empty() ? news.wait(lock) : (void)news.wait_for(lock, nap);
    }
  }

  bool advanceQueues() {
    bool hasProgressed = false;
    for (Queue* queue : busy) hasProgressed |= queue->advance();
    std::erase_if(busy, [](const Queue* queue) { return queue->isEmpty(); });
    std::erase_if(running, [](const Running& each) { return each.grid.expired(); });
    backend().noteKernelsRun(!running.empty());
    if (hasProgressed) progress.notify_all();
    return hasProgressed;
  }

  /// The kernels of a context share its multiprocessors, and the one that started first is served first.
  bool advanceKernels() {
    std::map<const Context*, int> resident;
    for (const auto& [context, grid] : running) resident[context] += grid.lock()->residentBlocks();
    bool hasProgressed = false;
    for (const auto& [context, weak] : running) {
      device::Execution& grid = *weak.lock();
      const int before = grid.residentBlocks();
      hasProgressed |= grid.advance(context->multiprocessors - resident[context]);
      resident[context] += grid.residentBlocks() - before;
    }
    return hasProgressed;
  }

  template <class IsDone>
  void await(IsDone isDone) {
    progress.wait(lasting<std::recursive_mutex>(), isDone);
  }

  [[nodiscard]] bool hasWorkOf(const Context& context) const {
    return std::ranges::count(busy, &context, &Queue::context_) > 0;
  }

  std::vector<Queue*> busy;
  std::vector<Running> running;  ///< Only the engine's thread uses it.
  std::condition_variable_any news;
  std::condition_variable_any progress;
  bool hasNews = false;
  bool hasStarted = false;
};

void Queue::submit(Work work) {
  // Copies and the like on an idle stream need no other thread.
  if (isEmpty() && !work.kernel && work.mayEndInCaller && work.tryToEnd()) return;
  if (!runsKernels()) return;
  append(std::move(work));
  lasting<Engine>().add(this);
}

void Queue::start(Work& work, const device::Execution* previous) const {
  if (work.grid || !work.kernel) return;
  work.grid = backend().start(*work.kernel, previous);
  lasting<Engine>().running.push_back({context_, work.grid});
}

bool Queue::advance() {
  const uint64_t before = ended_;
  for (; !isEmpty(); work_.pop_front(), ++ended_) {
    Work& first = work_.front();
    if (context_->id != contextId_) continue;
    if (first.kernel) {
      start(first, nullptr);
      first.grid->notePreviousEnded();
    }
    if (!(first.kernel ? first.grid->hasEnded() : first.tryToEnd())) break;
  }
  for (size_t next = 1; next < work_.size(); ++next) {
    const Work& previous = work_[next - 1];
    Work& work = work_[next];
    if (!work.kernel || !work.kernel->usesPdl || !previous.grid || !previous.grid->letsNextStart()) break;
    start(work, previous.grid.get());
  }
  return ended_ != before;
}

void Queue::await() {
  lasting<Engine>().await([this, last = ended_ + work_.size()] { return ended_ >= last; });
}

void awaitContext(const Context& context) {
  auto& engine = lasting<Engine>();
  engine.await([&] { return !engine.hasWorkOf(context); });
}

}  // namespace braid::simulated
