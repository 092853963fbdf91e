#include "comm/health/tracer.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <climits>
#include <cstdlib>
#include <map>

#include "algorithm/algorithms.hpp"
#include "algorithm/buffers.hpp"
#include "base/deadline.hpp"
#include "base/system.hpp"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace braid {

/// A file in Chrome's Trace Event Format, which all ranks may share under flock(). Each write replaces the closing
/// bracket and ends with a new one, so that the file is always valid JSON.
class Timeline {
 public:
  /// The process's timeline for that path. Timelines are never destroyed, since a GPU stream's callbacks may come after
  /// their communicator's end; they are flushed at exit. The key holds the process id for forked children.
  static Timeline& at(const std::string& path) {
    static auto& mutex = *new std::mutex;
    static auto& all = *new std::map<std::pair<pid_t, std::string>, Timeline>;
    [[maybe_unused]] static const int kRegistered = std::atexit([] {
      const std::unique_lock lock(mutex, std::try_to_lock);
      if (!lock) return;
      for (auto& [key, timeline] : all) {
        if (key.first == getpid()) timeline.flush(kTimeToLock);
      }
    });
    const std::scoped_lock lock(mutex);
    return all.try_emplace({getpid(), path}, path).first->second;
  }

  explicit Timeline(const std::string& path) {
    const Descriptor file = openChecked(path);
    std::array<char, PATH_MAX> absolute{};
    path_ = realpath(path.c_str(), absolute.data()) != nullptr ? absolute.data() : path;
  }

  void add(std::string_view event) {
    std::unique_lock lock(mutex_);
    (pending_ += ",\n") += event;
    const bool isFull = pending_.size() > kBufferBytes;
    lock.unlock();
    if (isFull) flush(Seconds(0));
  }

  /// Appends the pending events. A timeline that cannot be written must not fail the job, so errors are only logged.
  void flush(Seconds lockWait) noexcept {
    const std::scoped_lock lock(mutex_);
    if (pending_.empty()) return;
    try {
      const Descriptor file = openChecked(path_);
      for (const Deadline wait(lockWait); flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
        if (wait.expired()) return;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      append(file);
    } catch (const std::exception& error) {
      log::warn("{}", error.what());
    }
    pending_.clear();
  }

  static constexpr Seconds kTimeToLock{0.5};

 private:
  static constexpr size_t kBufferBytes = kMiB;
  static constexpr std::string_view kOpening = R"([{"name":"braid_trace","ph":"M","pid":0,"tid":0,"args":{}})";
  static constexpr std::string_view kClosing = "\n]\n";

  static std::string readAt(const Descriptor& file, off_t offset, size_t bytes) {
    std::string found(bytes, '\0');
    found.resize(std::max<ssize_t>(pread(file.get(), found.data(), bytes, offset), 0));
    return found;
  }

  static Descriptor openChecked(const std::string& path) {
    Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666), text("open BRAID_TRACE '{}'", path));
    if (!kOpening.starts_with(readAt(file, 0, kOpening.size()))) {
      fail(ncclInvalidArgument, "BRAID_TRACE '{}' holds something other than a timeline of Braid's", path);
    }
    return file;
  }

  void append(const Descriptor& file) {
    off_t end = lseek(file.get(), 0, SEEK_END);
    const auto closing = static_cast<off_t>(kClosing.size());
    if (end >= closing && readAt(file, end - closing, kClosing.size()) == kClosing) end -= closing;
    const std::string whole = text("{}{}{}", end == 0 ? kOpening : "", pending_, kClosing);
    const bool written = pwrite(file.get(), whole.data(), whole.size(), end) == std::ssize(whole);
    flock(file.get(), LOCK_UN);  // A child forked meanwhile would keep the lock.
    if (!written) fail(ncclSystemError, "cannot write all of BRAID_TRACE '{}'", path_);
  }

  std::string path_;
  std::mutex mutex_;
  std::string pending_;
};

namespace {

#if __has_include(<nvtx3/nvToolsExt.h>)
/// Nsight's tools name their library in this variable.
bool hasProfiler() { return std::getenv("NVTX_INJECTION64_PATH") != nullptr; }
void pushRange(const std::string& name) { nvtxRangePushA(name.c_str()); }
void popRange() { nvtxRangePop(); }
#else
bool hasProfiler() { return false; }
void pushRange(const std::string& /*name*/) {}
void popRange() {}
#endif

/// Reads the system clock, so that hosts share one time axis as far as their clocks are synchronised.
int64_t nanosecondsNow() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string asMicroseconds(int64_t nanoseconds) { return text("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000); }

std::string escapeForJson(std::string_view words) {
  std::string escaped;
  for (const char letter : words) {
    const bool isPlain = letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
    escaped += isPlain ? std::string(1, letter) : text("\\u{:04x}", static_cast<uint8_t>(letter));
  }
  return escaped;
}

/// A process or thread id for the trace viewer. It is a hash of the name, since real ids repeat between hosts.
uint64_t idOf(std::string_view name) { return std::hash<std::string_view>()(name) % INT32_MAX + 1; }

}  // namespace

struct Tracer::Span::Event {
  Timeline* timeline;
  std::string fields;
  /// Released by begin() and acquired by end(), which may run on different threads.
  std::atomic<int64_t> start{0};

  void begin() { start.store(nanosecondsNow(), std::memory_order_release); }

  void end() const {
    const int64_t since = start.load(std::memory_order_acquire);
    timeline->add(text(R"({{"ph":"X","ts":{},"dur":{},{}}})", asMicroseconds(since),
                       asMicroseconds(std::max<int64_t>(nanosecondsNow() - since, 0)), fields));
  }
};

Tracer::Span::Span(const Tracer& tracer, std::span<const Task> collectives, std::span<const Task> transfers,
                   cudaStream_t stream)
    : tracer_(tracer), stream_(stream) {
  constexpr size_t kMostListed = 16;
  std::vector<std::string> calls;
  const Task* first = nullptr;
  uint64_t bytes = 0;
  for (const auto tasks : {collectives, transfers}) {
    for (const Task& task : tasks) {
      if (first == nullptr) first = &task;
      bytes += task.signature.bytes();
      if (calls.size() == kMostListed) continue;
      calls.push_back(text("{} {}/{}", task.signature.toString(), nameOf(task.shape.algorithm), nameOf(task.protocol)));
    }
  }
  const bool isLone = calls.size() == 1 && first != nullptr;
  const std::string name(isLone ? nameOf(first->signature.collective) : "Group");
  if (tracer.timeline_ != nullptr) {
    const bool isCaptured = tracer.streams_ != nullptr && tracer.streams_->isCapturing(stream);
    isOnStream_ = tracer.streams_ != nullptr && !isCaptured;
    event_ = std::make_shared<Event>(tracer.timeline_,
                                     text(R"("name":"{}","cat":"{}",{},"args":{{"bytes":{},"calls":"{}"}})", name,
                                          isCaptured ? "capture" : "call", tracer.track_, bytes, join(calls, "; ")));
    mark([event = event_] { event->begin(); });
  }
  pushRange("nccl" + (isLone ? first->signature.toString() : name));
}

Tracer::Span::~Span() {
  popRange();
  if (!event_) return;
  try {
    mark([event = event_] { event->end(); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the call's own outcome matters more.
  }
}

/// A GPU call is timed by its stream. A CPU call, and the capture of a GPU call into a graph, are timed by the caller.
void Tracer::Span::mark(const std::function<void()>& stamp) const {
  isOnStream_ ? tracer_.streams_->whenReached(stream_, stamp) : stamp();
}

std::unique_ptr<Tracer> Tracer::makeIfWanted(const std::string& file, StreamControl* streams, uint64_t job, int rank) {
  if (file.empty() && !hasProfiler()) return nullptr;
  return std::make_unique<Tracer>(file.empty() ? nullptr : &Timeline::at(log::expandPath(file)), streams, job, rank);
}

Tracer::Tracer(Timeline* timeline, StreamControl* streams, uint64_t job, int rank)
    : timeline_(timeline), streams_(streams) {
  if (timeline == nullptr) return;
  const std::string process = escapeForJson(text("{}:{}", hostName(), getpid()));
  const std::string thread = text("rank {} of job {:016x}", rank, job);
  track_ = text(R"("pid":{},"tid":{})", idOf(process), idOf(thread));
  timeline->add(text(R"({{"ph":"M","name":"process_name",{},"args":{{"name":"{}"}}}})", track_, process));
  timeline->add(text(R"({{"ph":"M","name":"thread_name",{},"args":{{"name":"{}"}}}})", track_, thread));
}

Tracer::~Tracer() { flush(Timeline::kTimeToLock); }

void Tracer::flush(Seconds lockWait) const {
  if (timeline_ != nullptr) timeline_->flush(lockWait);
}

}  // namespace braid
