#include "base/log.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <mutex>

#include "base/descriptor.hpp"
#include "base/system.hpp"

namespace braid::log {
namespace {

struct Sink {
  std::mutex mutex;
  std::string path;
  Descriptor file;
};

Sink& sink() {
  static auto& instance = *new Sink;  // Never destroyed: clients call us from their static destructors.
  return instance;
}

std::atomic<Level> currentLevel{Level::none};
std::atomic<Subsystems> infoSubsystems{0};

template <class T>
struct Named {
  std::string_view name;
  T value;
};

template <class T, size_t N>
T lookUp(const std::array<Named<T>, N>& table, std::string_view name) {
  std::vector<std::string> names;
  for (const auto& row : table) {
    if (equalsIgnoringCase(row.name, name)) return row.value;
    names.emplace_back(row.name);
  }
  fail(ncclInvalidArgument, "'{}' is none of {}", name, join(names, ", "));
}

std::string expandPath(std::string_view pattern) {
  std::string path;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view pair = pattern.substr(i, 2);
    if (pair == "%h") {
      path += hostName();
    } else if (pair == "%p") {
      path += text("{}", getpid());
    } else {
      path += pattern[i];
      if (pair != "%%") continue;
    }
    ++i;
  }
  return path;
}

}  // namespace

Level parseLevel(std::string_view value) {
  using Row = Named<Level>;
  constexpr std::array kLevels{Row{"NONE", Level::none},       Row{"OFF", Level::none},   Row{"0", Level::none},
                               Row{"VERSION", Level::version}, Row{"ERROR", Level::warn}, Row{"WARN", Level::warn},
                               Row{"WARNING", Level::warn},    Row{"INFO", Level::info},  Row{"ABORT", Level::info},
                               Row{"TRACE", Level::trace}};
  return lookUp(kLevels, value);
}

Subsystems parseSubsystems(std::string_view list) {
  using Row = Named<Subsystems>;
  // NCCL's other subsystems are accepted and select nothing.
  constexpr std::array kSubsystems{Row{"ALL", ~0U},        Row{"INIT", kInit},
                                   Row{"COLL", kColl},     Row{"P2P", kP2p},
                                   Row{"SHM", kShm},       Row{"GRAPH", kGraph},
                                   Row{"TUNING", kTuning}, Row{"ENV", kEnv},
                                   Row{"ALLOC", kAlloc},   Row{"BOOTSTRAP", kBootstrap},
                                   Row{"REG", kReg},       Row{"DESTROY", kInit},
                                   Row{"CALL", kColl},     Row{"NET", 0},
                                   Row{"PROXY", 0},        Row{"NVLS", 0},
                                   Row{"PROFILE", 0},      Row{"RAS", 0},
                                   Row{"ALLOC_HOST", 0}};
  const bool inverted = list.starts_with('^');
  Subsystems named = 0;
  for (const auto name : split(list.substr(inverted ? 1 : 0), ',')) named |= lookUp(kSubsystems, name);
  return inverted ? ~named : named;
}

void configure(const Options& options) {
  const std::string path = options.level == Level::none ? "" : expandPath(options.file);
  const std::scoped_lock lock(sink().mutex);
  if (path != sink().path) {
    // Appending lets ranks share a file, and never destroys an earlier log.
    sink().file = path.empty() ? Descriptor()
                               : Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666),
                                            text("open NCCL_DEBUG_FILE '{}'", path));
    sink().path = path;
  }
  currentLevel.store(options.level, std::memory_order_relaxed);
  infoSubsystems.store(options.level >= Level::info ? options.subsystems : 0, std::memory_order_relaxed);
}

bool enabled(Level level) { return currentLevel.load(std::memory_order_relaxed) >= level; }

bool enabled(Subsystems subsystems) { return (infoSubsystems.load(std::memory_order_relaxed) & subsystems) != 0; }

void write(Level level, std::string_view line) {
  // People's scripts look for NCCL's two tags.
  const std::string whole =
      text("{}:{}:{} NCCL {} {}\n", hostName(), getpid(), gettid(), level == Level::warn ? "WARN" : "INFO", line);
  const std::scoped_lock lock(sink().mutex);
  // One write keeps lines of different ranks whole. A log that cannot be written must not fail the job.
  [[maybe_unused]] const ssize_t written =
      ::write(sink().file ? sink().file.get() : STDOUT_FILENO, whole.data(), whole.size());
}

}  // namespace braid::log
