#include "simulated/driver/queues.hpp"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <thread>

#include "base/system.hpp"
#include "base/text.hpp"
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
    lastChange = Clock::now();
    news.notify_one();
  }

  [[noreturn]] void run() {
    std::unique_lock lock(lasting<std::recursive_mutex>());
    for (Clock::time_point lastProgress;;) {
      hasNews = false;
      const Clock::time_point began = Clock::now();
      bool hasProgressed = advanceQueues();
      if (hasProgressed) lastChange = began;
      lock.unlock();
      hasProgressed |= advanceKernels();
      lock.lock();
      const Clock::time_point now = Clock::now();
      if (hasProgressed) lastProgress = now;
      if (!busy.empty() && now - lastChange > patience()) declareDeadlock();
      if (hasProgressed || hasNews) continue;
      // Nothing tells this thread of other processes' stores. The longer it has waited, the more seldom it looks.
      using std::chrono::microseconds;
      const auto nap = std::clamp<Clock::duration>(std::max((now - lastProgress) / 4, 4 * (now - began)),
                                                   microseconds(50), microseconds(3000));
      busy.empty() ? news.wait(lock) : (void)news.wait_for(lock, nap);
    }
  }

  /// One process cannot see what the others' kernels wait for, so only time tells it of a deadlock.
  void declareDeadlock() {
    if (!deadlock.empty()) return;
    deadlock = "a deadlock, of";
    for (const Queue* queue : busy) {
      const std::optional<device::Launch>& first = queue->work_.front().kernel;
      deadlock += text(" {} on GPU {} with {} more behind it;", first ? first->kernel->name : "a wait or a graph",
                       queue->context_->ordinal, queue->work_.size() - 1);
    }
    progress.notify_all();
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
    progress.wait(lasting<std::recursive_mutex>(), [&] { return isDone() || !deadlock.empty(); });
    require(isDone(), deadlock.c_str(), CUDA_ERROR_LAUNCH_TIMEOUT);
  }

  [[nodiscard]] bool hasWorkOf(const Context& context) const {
    return std::ranges::count(busy, &context, &Queue::context_) > 0;
  }

  std::vector<Queue*> busy;
  std::vector<Running> running;  ///< Only the engine's thread uses it.
  std::condition_variable_any news;
  std::condition_variable_any progress;
  std::string deadlock;          ///< Once it is set, all waits for unfinished work are refused.
  Clock::time_point lastChange;  ///< When work last came or ended. A kernel that only spins still runs.
  bool hasNews = false;
  bool hasStarted = false;
};

void Queue::submit(Work work) {
  // Copies and the like on an idle stream need no other thread.
  if (isEmpty() && !work.kernel && work.mayEndInCaller && work.tryToEnd()) return;
  if (!runsKernels()) return;
  constexpr size_t kShortQueue = 100;
  if (work_.size() >= kShortQueue && hasFault("short-queues"))
    lasting<Engine>().await([this] { return work_.size() < kShortQueue; });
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
