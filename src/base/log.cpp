#include "base/log.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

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

// Both filters are relaxed: they publish no other data, and a stale value only adds or drops a line.
std::atomic<Level> currentLevel{Level::none};
std::atomic<Subsystems> infoSubsystems{0};

template <class T>
struct Named {
  std::string_view name;
  T value;
};

// Several names share a level, so that the values that people commonly give NCCL_DEBUG all work.
using LevelRow = Named<Level>;
constexpr std::array kLevels{LevelRow{"NONE", Level::none},    LevelRow{"OFF", Level::none},
                             LevelRow{"0", Level::none},       LevelRow{"VERSION", Level::version},
                             LevelRow{"ERROR", Level::warn},   LevelRow{"WARN", Level::warn},
                             LevelRow{"WARNING", Level::warn}, LevelRow{"INFO", Level::info},
                             LevelRow{"ABORT", Level::info},   LevelRow{"TRACE", Level::trace}};

using Row = Named<Subsystems>;
// NCCL's other subsystems are accepted and select nothing.
constexpr std::array kSubsystems{Row{"ALL", ~kSync},     Row{"INIT", kInit},
                                 Row{"COLL", kColl},     Row{"P2P", kP2p},
                                 Row{"SHM", kShm},       Row{"GRAPH", kGraph},
                                 Row{"TUNING", kTuning}, Row{"ENV", kEnv},
                                 Row{"ALLOC", kAlloc},   Row{"BOOTSTRAP", kBootstrap},
                                 Row{"REG", kReg},       Row{"NET", kNet},
                                 Row{"CREDIT", kCredit}, Row{"SYNC", kSync},
                                 Row{"DESTROY", kInit},  Row{"CALL", kColl},
                                 Row{"PROXY", kNet},     Row{"NVLS", 0},
                                 Row{"PROFILE", 0},      Row{"RAS", 0},
                                 Row{"ALLOC_HOST", 0}};

template <class T, size_t N>
std::optional<T> lookUp(const std::array<Named<T>, N>& table, std::string_view name) {
  for (const auto& row : table) {
    if (equalsIgnoringCase(row.name, name)) return row.value;
  }
  return std::nullopt;
}

template <class T, size_t N>
std::string namesIn(const std::array<Named<T>, N>& table) {
  std::vector<std::string> names;
  names.reserve(N);
  for (const auto& row : table) names.emplace_back(row.name);
  return join(names, ", ");
}

void writeLine(int descriptor, Level level, std::string_view line) {
  // Users' scripts search logs for NCCL's two tags, "NCCL WARN" and "NCCL INFO".
  const std::string whole =
      text("{}:{}:{} NCCL {} {}\n", hostName(), getpid(), gettid(), level == Level::warn ? "WARN" : "INFO", line);
  // A single write() keeps the lines of different ranks from interleaving. Its result is ignored, since a log that
  // cannot be written must not fail the job.
  [[maybe_unused]] const ssize_t written = ::write(descriptor, whole.data(), whole.size());
}

}  // namespace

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

Options parseDebug(std::string_view list) {
  if (list.starts_with('^')) return {Level::info, parseSubsystems(list)};
  Options options;
  for (const auto name : split(list, ',')) {
    const auto level = lookUp(kLevels, name);
    const auto subsystem = lookUp(kSubsystems, name);
    if (!level && !subsystem) {
      fail(ncclInvalidArgument, "'{}' is none of {}, and none of the subsystems {}", name, namesIn(kLevels),
           namesIn(kSubsystems));
    }
    options.level = std::max(options.level, level.value_or(Level::info));
    options.subsystems |= subsystem.value_or(0);
  }
  return options;
}

Subsystems parseSubsystems(std::string_view list) {
  const bool inverted = list.starts_with('^');
  Subsystems named = 0;
  for (const auto name : split(list.substr(inverted ? 1 : 0), ',')) {
    const auto subsystem = lookUp(kSubsystems, name);
    if (!subsystem) fail(ncclInvalidArgument, "'{}' is none of {}", name, namesIn(kSubsystems));
    named |= *subsystem;
  }
  return inverted ? ~(named | kSync) : named;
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
  const std::scoped_lock lock(sink().mutex);
  writeLine(sink().file ? sink().file.get() : STDOUT_FILENO, level, line);
}

void alert(std::string_view line) {
  if (enabled(Level::warn)) {
    write(Level::warn, line);
  } else {
    writeLine(STDERR_FILENO, Level::warn, line);
  }
}

}  // namespace braid::log
