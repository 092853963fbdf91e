#include "transport/network/plugin/net_plugin.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "base/deadline.hpp"
#include "base/error.hpp"
#include "base/fork.hpp"
#include "base/log.hpp"
#include "base/system.hpp"

namespace braid {
namespace {

using net_abi::Handle;

/// A plugin's result codes say little. It gives the cause in a warning, just before it returns one.
thread_local std::array<char, 512> lastPluginWarning;

void logForPlugin(int level, unsigned long subsystems, const char* /*file*/, int /*line*/, const char* format, ...) {
  constexpr unsigned long kPluginInit = 0x1;
  constexpr unsigned long kPluginEnv = 0x80;
  const bool isWarning = level == net_abi::kLogWarn || level == net_abi::kLogAbort;
  const log::Subsystems topics =
      log::kNet | ((subsystems & kPluginInit) != 0 ? log::kInit : 0) | ((subsystems & kPluginEnv) != 0 ? log::kEnv : 0);
  const bool isShown = isWarning
                           ? log::enabled(log::Level::warn)
                           : log::enabled(topics) && (level <= net_abi::kLogInfo || log::enabled(log::Level::trace));
  if (!isShown && !isWarning) return;
  decltype(lastPluginWarning) line{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(line.data(), line.size(), format, arguments);
  va_end(arguments);
  if (isWarning) lastPluginWarning = line;
  try {
    if (isShown) log::write(isWarning ? log::Level::warn : log::Level::info, trim(line.data()));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): no exception may pass through the plugin.
  }
}

ncclResult_t ignorePluginEvent(void** /*event*/, int /*type*/, void* /*parent*/, int64_t /*plugin*/, void* /*data*/) {
  return ncclSuccess;
}

/// Set just before the plugins' own exit handlers and static destructors run. A call into a plugin would crash after
/// those.
constinit std::atomic<bool> havePluginsEnded{false};

/// Makes the process's exit wait while a thread frees something of a plugin, or starts one that has been started
/// before. The proxy's calls need no PluginUse, since the exit stops the proxy. A user raises the count and then reads
/// havePluginsEnded, and the exit does the reverse; sequential consistency ensures that one of them sees the other.
class PluginUse {
 public:
  PluginUse() { count_.fetch_add(1, std::memory_order_seq_cst); }
  PluginUse(const PluginUse&) = delete;
  PluginUse& operator=(const PluginUse&) = delete;
  ~PluginUse() { count_.fetch_sub(1, std::memory_order_seq_cst); }

  /// The wait is bounded because a plugin may itself call exit().
  static void endPlugins() {
    havePluginsEnded.store(true, std::memory_order_seq_cst);
    for (const Deadline wait(Seconds(2)); processLocal<Users>().count.load(std::memory_order_seq_cst) > 0;) {
      if (wait.expired()) return;
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

 private:
  struct Users {
    std::atomic<int> count{0};
  };

  std::atomic<int>& count_ = processLocal<Users>().count;
};

/// What has become of one plugin in this process.
struct PluginRecord {
  bool isInitialised = false;
  bool hasStarted = false;  ///< Whether it has also had devices that Braid can use.
  /// Why its first start failed. A plugin may not survive a second try, so there is at most one: by the first GPU rank,
  /// if the first try had no CUDA context.
  std::optional<Error> failure;
  std::shared_ptr<const GpuDirect> gpu;  ///< That of the last GPU rank to start it.
};

struct PluginInits {
  /// Plugins expect one init or finalize at a time.
  std::mutex mutex;
  std::map<const void*, PluginRecord> records;  ///< By table.
};

template <int kVersion>
class PluginOfVersion : public NetPlugin {
 public:
  explicit PluginOfVersion(const net_abi::Table<kVersion>& table) : table_(table) {}
  PluginOfVersion(const PluginOfVersion&) = delete;
  PluginOfVersion& operator=(const PluginOfVersion&) = delete;

  ~PluginOfVersion() override {
    if constexpr (kHasContexts) {
      const PluginUse use;
      const auto context = havePluginsEnded.load(std::memory_order_seq_cst) ? nullptr : PluginOfVersion::enter();
      const std::scoped_lock lock(processLocal<PluginInits>().mutex);
      if (isStarted_) release(table_.finalize, context_);
    }
  }

  [[nodiscard]] std::string name() const override { return table_.name != nullptr ? table_.name : ""; }
  [[nodiscard]] std::string description() const override { return text("{} (ABI v{})", name(), kVersion); }
  [[nodiscard]] const std::vector<Nic>& nics() const override { return nics_; }

  void start(const Client& client) override {
    config_.trafficClass = client.trafficClass;
    gpu_ = client.gpu;
    auto& [mutex, records] = processLocal<PluginInits>();
    const std::scoped_lock lock(mutex);
    PluginRecord& record = records[&table_];
    if (record.failure && (record.gpu || !gpu_)) throw Error(*record.failure);
    if (gpu_) record.gpu = gpu_;
    // The proxy's thread will not have the caller's CUDA context. A plugin that cannot do without it must fail now,
    // while it can still be passed over, and so it starts on a new thread.
    std::packaged_task<void()> task([&] { startWith(record, client.id); });
    startThread("braid-plugin", [&] { task(); }).join();
    try {
      task.get_future().get();
    } catch (const Error& error) {
      if (!record.hasStarted) record.failure = error;
      throw;
    }
    record.failure.reset();
    record.hasStarted = true;
  }

  [[nodiscard]] std::shared_ptr<void> enter() const override {
    if (gpu_) return gpu_->enter();
    auto& [mutex, records] = processLocal<PluginInits>();
    const std::scoped_lock lock(mutex);
    const auto& lender = records[&table_].gpu;
    return lender ? lender->enter() : nullptr;
  }

  Listener* listen(int nic, Handle& handle) override {
    void* listener = nullptr;
    if constexpr (kHasContexts) {
      call("listen", table_.listen, context_, nic, &handle, &listener);
    } else {
      call("listen", table_.listen, nic, &handle, &listener);
    }
    return static_cast<Listener*>(listener);
  }

  Connection* connect(int nic, Handle& handle) override {
    void* connection = nullptr;
    void* noOffload = nullptr;
    if constexpr (kHasContexts) {
      call("connect", table_.connect, context_, nic, &handle, &connection, &noOffload);
    } else if constexpr (kVersion == 10) {
      call("connect", table_.connect, nic, &config_, &handle, &connection, &noOffload);
    } else {
      call("connect", table_.connect, nic, &handle, &connection, &noOffload);
    }
    return static_cast<Connection*>(connection);
  }

  Connection* accept(Listener* listener) override {
    void* connection = nullptr;
    void* noOffload = nullptr;
    call("accept a connection", table_.accept, listener, &connection, &noOffload);
    return static_cast<Connection*>(connection);
  }

  Registration* registerMemory(Connection* connection, std::span<std::byte> memory, bool isOnGpu,
                               const Descriptor& dmaBuf) override {
    void* made = nullptr;
    const int kind = isOnGpu ? net_abi::kCudaPointer : net_abi::kHostPointer;
    const char* action = isOnGpu ? "register GPU memory" : "register host memory (see ulimit -l)";
    if (dmaBuf) {
      call(action, table_.regMrDmaBuf, connection, memory.data(), memory.size(), kind, 0, dmaBuf.get(), &made);
    } else {
      call(action, table_.regMr, connection, memory.data(), memory.size(), kind, &made);
    }
    return static_cast<Registration*>(made);
  }

  Request* send(Connection* connection, std::span<std::byte> message, Registration* memory) override {
    void* request = nullptr;
    const auto bytes = static_cast<Size>(message.size());
    if constexpr (kVersion >= 10) {
      call("send", table_.isend, connection, message.data(), bytes, kTag, memory, nullptr, &request);
    } else {
      call("send", table_.isend, connection, message.data(), bytes, kTag, memory, &request);
    }
    return static_cast<Request*>(request);
  }

  Request* receive(Connection* connection, std::span<std::byte> room, Registration* memory) override {
    void* request = nullptr;
    void* data = room.data();
    auto bytes = static_cast<Size>(room.size());
    int tag = kTag;
    void* registration = memory;
    if constexpr (kVersion >= 10) {
      void* noEvent = nullptr;
      call("receive", table_.irecv, connection, 1, &data, &bytes, &tag, &registration, &noEvent, &request);
    } else {
      call("receive", table_.irecv, connection, 1, &data, &bytes, &tag, &registration, &request);
    }
    return static_cast<Request*>(request);
  }

  Request* flush(Connection* connection, std::span<std::byte> message, Registration* memory) override {
    void* request = nullptr;
    void* data = message.data();
    auto bytes = static_cast<int>(message.size());
    void* registration = memory;
    call("flush GPU memory", table_.iflush, connection, 1, &data, &bytes, &registration, &request);
    return static_cast<Request*>(request);
  }

  std::optional<size_t> test(Request* request) override {
    int isDone = 0;
    int bytes = 0;
    call("finish a transfer", table_.test, request, &isDone, &bytes);
    return isDone != 0 ? std::optional<size_t>(bytes) : std::nullopt;
  }

  void deregister(Connection* connection, Registration* memory) override {
    release(table_.deregMr, connection, memory);
  }
  void closeListener(Listener* listener) override { release(table_.closeListen, listener); }
  void closeConnection(Connection* connection, bool sends) override {
    release(sends ? table_.closeSend : table_.closeRecv, connection);
  }

 private:
  using Size = typename net_abi::Table<kVersion>::Size;
  static constexpr bool kHasContexts = kVersion >= 11;
  /// Tags tell apart the buffers of one receive, and Braid's receives have one buffer each.
  static constexpr int kTag = 0;

  /// `action` completes "cannot ...".
  template <class... Parameters>
  void call(const char* action, ncclResult_t (*function)(Parameters...),
            std::type_identity_t<Parameters>... arguments) const {
    if (havePluginsEnded.load(std::memory_order_seq_cst)) {
      fail(ncclSystemError, "the network plugin has shut down, since the process is exiting");
    }
    if (function == nullptr) fail(ncclSystemError, "the network plugin {} has no function to {}", name(), action);
    lastPluginWarning[0] = '\0';
    const ncclResult_t result = function(arguments...);
    if (result == ncclSuccess) return;
    const std::string_view warning = trim(lastPluginWarning.data());
    fail(errorCode(result), "the network plugin {} cannot {}: {}", name(), action,
         warning.empty() ? text("it returned error {}", static_cast<int>(result)) : std::string(warning));
  }

  template <class... Parameters>
  static void release(ncclResult_t (*function)(Parameters...), std::type_identity_t<Parameters>... arguments) {
    const PluginUse use;
    if (function != nullptr && !havePluginsEnded.load(std::memory_order_seq_cst)) function(arguments...);
  }

  void startWith(PluginRecord& record, uint64_t id) {
    const PluginUse use;
    const auto context = record.gpu ? record.gpu->enter() : nullptr;
    if (!record.isInitialised || kHasContexts) init(id);
    isStarted_ = true;
    // Exit handlers run in reverse order, so this one comes before any that the plugin's init has registered.
    if (!std::exchange(record.isInitialised, true)) std::ignore = std::atexit(PluginUse::endPlugins);
    listNics();
  }

  void init([[maybe_unused]] uint64_t id) {
    if constexpr (kHasContexts) {
      call("start", table_.init, &context_, id, &config_, logForPlugin, ignorePluginEvent);
    } else if constexpr (kVersion == 10) {
      call("start", table_.init, logForPlugin, ignorePluginEvent);
    } else {
      call("start", table_.init, logForPlugin);
    }
  }

  void listNics() {
    int count = 0;
    call("count its devices", table_.devices, &count);
    if (count <= 0) fail(ncclSystemError, "the network plugin {} has no device", name());
    for (int index = 0; index < count; ++index) nics_.push_back(readNic(index));
  }

  [[nodiscard]] Nic readNic(int index) const {
    net_abi::Properties<kVersion> given{};
    call("describe a device", table_.getProperties, index, &given);
    if (given.offload != net_abi::kNoOffload || (given.pointers & net_abi::kHostPointer) == 0) {
      fail(
          ncclSystemError, "the network plugin {} {}, which Braid does not support", name(),
          given.offload != net_abi::kNoOffload ? "needs code of its own in the GPU's kernels" : "takes no host memory");
    }
    Nic nic{.name = given.name != nullptr ? given.name : "net",
            .pciPath = given.pciPath != nullptr ? given.pciPath : "",
            .guid = given.guid,
            .megabits = given.megabits,
            .port = given.port,
            .takesGpuMemory = (given.pointers & net_abi::kCudaPointer) != 0,
            .takesDmaBuf = (given.pointers & net_abi::kDmaBuf) != 0 && table_.regMrDmaBuf != nullptr,
            .maxMessage = INT_MAX};
    if constexpr (kVersion >= 9) {
      if (given.maxP2pBytes > 0) nic.maxMessage = std::min(nic.maxMessage, given.maxP2pBytes);
    }
    if (std::ranges::count(nics_, nic.name, &Nic::name) > 0) nic.name += text("/{}", index);
    return nic;
  }

  const net_abi::Table<kVersion>& table_;
  net_abi::Config config_{};
  std::shared_ptr<const GpuDirect> gpu_;
  void* context_ = nullptr;
  bool isStarted_ = false;
  std::vector<Nic> nics_;
};

template <int kVersion>
std::unique_ptr<NetPlugin> newestPluginIn(void* library) {
  if (const void* table = dlsym(library, text("ncclNetPlugin_v{}", kVersion).c_str())) {
    return std::make_unique<PluginOfVersion<kVersion>>(*static_cast<const net_abi::Table<kVersion>*>(table));
  }
  if constexpr (kVersion > net_abi::kOldestVersion) return newestPluginIn<kVersion - 1>(library);
  return nullptr;
}

}  // namespace

std::unique_ptr<NetPlugin> NetPlugin::in(void* library) { return newestPluginIn<net_abi::kNewestVersion>(library); }

}  // namespace braid
