// A CPU rank's executor and device. The calling thread moves the data, and a call has ended when run() returns.
//
// A cursor holds the position of a queue of tasks on one channel: the next step of each lane. The thread goes round all
// cursors and tries each lane's next step, which never waits (stepper.hpp). So the calls of a group cannot block each
// other, even across communicators, except where one has to wait for another's data (phases.hpp). When a whole pass
// moves nothing, the thread idles (idler.hpp). Small lone calls skip the cursors (short_calls.hpp).
//
// With network links, the calling thread normally also drives the proxy, so that a slot goes to its socket without a
// change of thread. Under BRAID_ALWAYS_PROXY the proxy's thread does that work, as it does for a GPU.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "algorithm/algorithms.hpp"
#include "executor/cpu/cpu_windows.hpp"
#include "executor/cpu/idler.hpp"
#include "executor/cpu/phases.hpp"
#include "executor/cpu/short_calls.hpp"
#include "executor/cpu/stepper.hpp"

#include "protocol/tagged_digest.hpp"

namespace braid::cpu {
namespace {

class CpuExecutor : public Executor, public P2pEngine {
 public:
  CpuExecutor(Connections connections, const Settings& settings)
      : connections_(std::move(connections)),
        driven_(settings.network.alwaysProxies ? nullptr : connections_.proxy.get()),
        ends_(connections_, settings.firstSequence, status_, driven_),
        doorbell_(connections_.transports.empty() ? reinterpret_cast<std::byte*>(&privateDoorbell_)
                                                  : connections_.transports.front()->arena()),
        windows_(std::make_shared<CpuWindows>(connections_, settings, status_, ends_)) {
    for (int channel = 0; channel < connections_.machine.maxChannels; ++channel) {
      topos_.push_back(connections_.wiring.topo(connections_.rank, channel));
    }
    cursors_.reserve(topos_.size());
    if (!connections_.proxy) return;
    Proxy::Hooks hooks{.delivered = [this] { doorbell_.ring(); }};
    if (driven_ == nullptr) hooks.kernelsRun = [this] { return isInCall_.load(std::memory_order_acquire); };
    connections_.proxy->start(std::move(hooks));
  }
  CpuExecutor(const CpuExecutor&) = delete;
  CpuExecutor& operator=(const CpuExecutor&) = delete;
  ~CpuExecutor() override {
    windows_->close();
    if (connections_.proxy) connections_.proxy->close();
  }

  [[nodiscard]] const std::shared_ptr<CpuWindows>& windows() const { return windows_; }

  bool run(const Task& task, cudaStream_t /*stream*/) override {
    if (shortCalls_.takes(task.shape) && !singleCopy_.covers(task)) {
      // The member is not read back, since one wide load of its two fresh words would stall until they are stored.
      const CallDigest call = callDigest_.then(task.hash);
      callDigest_ = call;
      status_.logCall(call.calls, task.signature);
      return shortCalls_.run({.task = &task, .number = call.calls, .digest = call.digest});
    }
    CpuExecutor* self = this;
    beginCalls(nullptr);
    addCursors({&task, 1}, gaveUp_, cursors_);
    singleCopy_.beginCall(task);
    finishCalls({&self, 1}, {&self, connections_.proxy ? 1U : 0U});
    singleCopy_.endCall();
    return !gaveUp_;
  }

  void runGroup(std::span<Batch> batches) override {
    std::vector<CpuExecutor*> owners;
    std::vector<CpuExecutor*> networked;
    for (Batch& batch : batches) {
      auto* owner = owners.emplace_back(static_cast<CpuExecutor*>(batch.executor));
      if (owner->connections_.proxy) networked.push_back(owner);
      batch.hasBegun = true;
      owner->beginCalls(&batch.schedule);
      owner->beginPhase();
      owner->addQueues(batch.schedule.transfers, owner->transferCursors_);
    }
    finishCalls(owners, networked);
    for (size_t i = 0; i < batches.size(); ++i) {
      batches[i].gaveUp = owners[i]->gaveUp_;
      if (batches[i].gaveUp) continue;
      for (const LocalCopy& copy : batches[i].schedule.copies) std::memmove(copy.to, copy.from, copy.bytes);
    }
  }

  Status& status() override { return status_; }
  PeerStatus peerStatus() override { return ends_.peerStatus(); }
  void wake() override { doorbell_.ring(); }
  void refusePuts() override { windows_->withdrawAll(); }
  [[nodiscard]] std::vector<PeerTraffic> traffic() const override { return ends_.traffic(); }
  [[nodiscard]] bool mayBeWaiting() const override { return ends_.isWaiting.load(std::memory_order_relaxed); }

 private:
  /// Some of the executors in the current call or group.
  using Owners = std::span<CpuExecutor* const>;

  /// A position in a queue of tasks that run one after another on one channel.
  struct Cursor {
    Cursor(std::span<const Task> queue, bool* flag, int channel, const CallDigest& before)
        : tasks(queue), gaveUp(flag), context{.channel = channel}, callDigest(before) {}

    std::span<const Task> tasks;
    bool* gaveUp;
    Context context;
    CallDigest callDigest;  ///< Counts the collectives up to and including the current task.
    uint64_t steps = 0;
    int lanes = 0;
    std::array<uint64_t, kMaxLanes> next{};  ///< The index of each lane's next step.
    std::array<Step, kMaxLanes> pending;     ///< That step itself, since a blocked one is tried many times.
  };

  void start(const Task& task) override {
    addCursors({&task, 1}, p2pGaveUp_, p2pCursors_);
    for (Cursor& cursor : p2pCursors_) {
      cursor.context.mayStall = false;
      cursor.context.digest |= kTaggedMark;
    }
    p2pIdler_.reset();
  }

  bool advance() override {
    CpuExecutor* self = this;
    const Owners networked(&self, connections_.proxy ? 1 : 0);
    enter(networked);
    bool progressed = false;
    for (Cursor& cursor : p2pCursors_) progressed |= !cursor.tasks.empty() && advance(cursor, p2pIdler_.isLong());
    progressed |= retireTransfers();
    setWaiting({&self, 1}, !p2pCursors_.empty());
    pace(p2pIdler_, progressed, networked);
    if (p2pCursors_.empty()) leave(networked);
    return !p2pGaveUp_ && loadAcquire(status_.abort) == 0;
  }

  /// Drops the cursors that have run all their steps, and returns whether there were any. A send stays in flight until
  /// it has left the process, as flush() says, but holds up neither the caller nor the other messages.
  bool retireTransfers() {
    const auto hasRun = [](const Cursor& cursor) { return cursor.tasks.empty(); };
    if (std::ranges::none_of(p2pCursors_, hasRun)) return false;
    const auto backlogged = driven_ == nullptr || driven_->flush() ? std::vector<int>() : driven_->backloggedPeers();
    const size_t retired = std::erase_if(p2pCursors_, [&](const Cursor& cursor) {
      if (!hasRun(cursor)) return false;
      const Task* task = cursor.context.task;
      if (task == nullptr || task->shape.collective != Collective::send) return true;
      const int peer = task->shape.root;
      if (std::ranges::count(backlogged, peer) == 0 || peerStatus().hasDeparted(peer)) return true;
      const Link awaited{.sequence = retiredTransfers_, .peer = static_cast<int16_t>(peer)};
      if (p2pIdler_.isLong()) peerStatus().noteWait(awaited, true, 0);
      return false;
    });
    retiredTransfers_ += retired;
    return retired > 0;
  }

  [[nodiscard]] bool isInFlight(const Task& task) const override {
    return std::ranges::any_of(p2pCursors_, [&](const Cursor& cursor) { return cursor.context.task == &task; });
  }

  bool hasSendFrom(int peer) override {
    if (driven_ != nullptr && driven_->carries(peer)) driven_->drive();
    return ends_.hasArrival(Route::pair, peer);
  }

  bool isAwaited() override {
    if (driven_ != nullptr) driven_->drive();
    for (size_t index = 0; index < kRouteCount; ++index) {
      const auto route = static_cast<Route>(index);
      if (route == Route::pair || connections_.machine.routes[index].channels == 0) continue;
      if (ends_.hasArrival(route, -1)) return true;
    }
    return false;
  }

  void beginCalls(Schedule* group) {
    cursors_.clear();
    transferCursors_.clear();
    gaveUp_ = false;
    phases_.reset(group);
  }

  /// Returns false if the group has no more collectives.
  bool beginPhase() {
    const Phases::Work work = phases_.next();
    if (work.isEmpty()) return false;
    cursors_.clear();
    addCursors(work.collectives, gaveUp_, cursors_);
    addQueues(work.transfers, cursors_);
    return true;
  }

  void addQueues(std::span<const Task> transfers, std::vector<Cursor>& cursors) {
    forEachQueue(transfers, [&](std::span<const Task> queue) { addCursors(queue, gaveUp_, cursors); });
  }

  static bool isNumbered(const Task& task) { return !isTransfer(task.shape.collective) && !task.continuesCall; }

  /// Adds a cursor for each channel that the tasks use.
  void addCursors(std::span<const Task> tasks, bool& gaveUp, std::vector<Cursor>& cursors) {
    int channels = 0;
    for (const Task& task : tasks) channels = std::max(channels, task.firstChannel + task.shape.channels);
    for (int channel = 0; channel < channels; ++channel) {
      begin(cursors.emplace_back(tasks, &gaveUp, channel, callDigest_));
    }
    if (tasks.empty() || !isNumbered(tasks.front())) return;
    for (const Task& task : tasks) callDigest_ = callDigest_.then(task.hash);
  }

  /// Moves on to the first remaining task that has steps on the cursor's channel.
  void begin(Cursor& cursor) {
    Context& context = cursor.context;
    for (; !cursor.tasks.empty(); cursor.tasks = cursor.tasks.subspan(1)) {
      const Task& task = cursor.tasks.front();
      const bool numbered = isNumbered(task);
      if (numbered) cursor.callDigest = cursor.callDigest.then(task.hash);
      const int channel = context.channel - task.firstChannel;
      if (channel < 0 || channel >= task.shape.channels) continue;
      if (channel == 0 && numbered) status_.logCall(cursor.callDigest.calls, task.signature);
      cursor.steps = stepCount(task.shape);
      if (cursor.steps == 0) continue;
      context.task = &task;
      const bool isCollective = numbered || task.continuesCall;
      context.number = isCollective ? cursor.callDigest.calls : 0;
      context.digest = isCollective ? cursor.callDigest.digest : task.shape.bytes;
      cursor.lanes = laneCount(task.shape.algorithm);
      cursor.next = {};
      for (int lane = 0; lane < cursor.lanes; ++lane) prepare(cursor, lane);
      return;
    }
  }

  void prepare(Cursor& cursor, int lane) const {
    const Task& task = cursor.tasks.front();
    const int channel = cursor.context.channel;
    // The step is built in place: a copy would stall on the stores of its small fields.
    new (&cursor.pending[lane])
        Step(stepAt(task.shape, topos_[channel], {channel - task.firstChannel, lane, cursor.next[lane]}));
  }

  /// Tries one step in each lane. Returns whether anything changed.
  bool advance(Cursor& cursor, bool thorough) {
    bool progressed = false;
    bool finished = true;
    for (int lane = 0; lane < cursor.lanes; ++lane) {
      uint64_t& index = cursor.next[lane];
      if (index == cursor.steps) continue;
      const Outcome outcome =
          attemptStep(cursor.pending[lane], cursor.context, thorough, ends_, workspace_, singleCopy_);
      if (outcome == Outcome::done) {
        ++index;
        if (index < cursor.steps) prepare(cursor, lane);
      }
      progressed |= outcome == Outcome::done;
      finished &= index == cursor.steps;
      *cursor.gaveUp |= outcome == Outcome::faulted;
    }
    if (finished) {
      cursor.tasks = cursor.tasks.subspan(1);
      begin(cursor);
    } else if (loadAcquire(status_.abort) != 0) {
      *cursor.gaveUp = true;
    }
    return progressed || *cursor.gaveUp;
  }

  /// Returns whether the lone call still has loans out.
  bool settleLoans(bool thorough) {
    const Outcome outcome = singleCopy_.settle({.number = callDigest_.calls}, thorough);
    gaveUp_ = outcome == Outcome::faulted || (outcome == Outcome::blocked && loadAcquire(status_.abort) != 0);
    return outcome != Outcome::done;
  }

  /// Tries each cursor of this executor's call or group once. Returns whether any work is left.
  bool advanceCalls(bool thorough, bool& progressed) {
    bool collectivesRun = false;
    for (Cursor& cursor : cursors_) {
      if (cursor.tasks.empty() || gaveUp_) continue;
      progressed |= advance(cursor, thorough);
      collectivesRun |= !cursor.tasks.empty();
    }
    if (singleCopy_.hasLoansOut() && !gaveUp_) collectivesRun |= settleLoans(thorough);
    if (!collectivesRun && !gaveUp_ && beginPhase()) collectivesRun = progressed = true;
    bool transfersRun = false;
    for (Cursor& cursor : transferCursors_) {
      if (cursor.tasks.empty() || gaveUp_ || (collectivesRun && cursor.tasks.front().waitsForEarlier)) continue;
      progressed |= advance(cursor, thorough);
      transfersRun |= !cursor.tasks.empty();
    }
    return (collectivesRun || transfersRun) && !gaveUp_;
  }

  /// Goes on until the calls of all `owners` have ended or given up. `networked` are those with network links.
  void finishCalls(Owners owners, Owners networked) {
    Idler idler(doorbell_, connections_.crowded, owners.size() == 1);
    enter(networked);
    setWaiting(owners, true);
    for (;;) {
      bool unfinished = false;
      bool progressed = false;
      for (CpuExecutor* owner : owners) unfinished |= owner->advanceCalls(idler.isLong(), progressed);
      if (!unfinished) break;
      pace(idler, progressed, networked);
    }
    setWaiting(owners, false);
    if (networked.empty()) return;
    idler.reset();
    flush(networked);
    leave(networked);
    // If the communicator failed during the flush, what it sent may never have left.
    for (CpuExecutor* owner : networked) owner->gaveUp_ |= owner->isFlushBroken_;
  }

  /// Follows each pass over the cursors. If the pass moved nothing, it drives the proxies, and idles if they are stuck
  /// too.
  static void pace(Idler& idler, bool progressed, Owners networked) {
    for (const CpuExecutor* owner : progressed ? Owners() : networked) {
      progressed |= owner->driven_ != nullptr && owner->driven_->drive();
    }
    if (progressed) return idler.reset();
    for (const CpuExecutor* owner : idler.willSleep() ? networked : Owners()) owner->connections_.proxy->handOver();
    idler.idle();
  }

  /// Waits until all that was sent has left the process, so that a finished send is not lost if the process then exits.
  static void flush(Owners networked) {
    setWaiting(networked, true);
    for (CpuExecutor* owner : networked) {
      if (owner->driven_ == nullptr) continue;
      Idler idler(owner->doorbell_, owner->connections_.crowded, networked.size() == 1);
      while (!owner->driven_->flush() && (!idler.willSleep() || owner->keepsFlushing())) pace(idler, false, networked);
    }
    setWaiting(networked, false);
  }

  static void setWaiting(Owners owners, bool isWaiting) {
    for (CpuExecutor* owner : owners) owner->ends_.isWaiting.store(isWaiting, std::memory_order_relaxed);
  }

  /// Returns whether a lasting flush should go on. It notes the wait in the status page, so that the watchdog reports
  /// and times it like a wait for credits.
  bool keepsFlushing() {
    bool anyPeerRemains = false;
    for (const int peer : driven_->backloggedPeers()) {
      peerStatus().noteWait(Link{.peer = static_cast<int16_t>(peer)}, true, 0);
      anyPeerRemains |= !peerStatus().hasDeparted(peer);
    }
    isFlushBroken_ = loadAcquire(status_.abort) != 0;
    return anyPeerRemains && !isFlushBroken_;
  }

  /// Keeps the proxy's thread polling until leave(), where that thread does the work.
  static void enter(Owners networked) {
    for (CpuExecutor* owner : networked) {
      if (owner->driven_ != nullptr) continue;
      owner->isInCall_.store(true, std::memory_order_release);
      owner->connections_.proxy->wake();
    }
  }

  static void leave(Owners networked) {
    for (CpuExecutor* owner : networked) owner->isInCall_.store(false, std::memory_order_release);
  }

  Status status_;
  Connections connections_;
  Proxy* driven_;                      ///< The proxy, if there is one and callers drive it.
  std::atomic<bool> isInCall_{false};  ///< Stored with release; the proxy's thread loads it with acquire.
  bool isFlushBroken_ = false;
  LinkEnds ends_;
  uint32_t privateDoorbell_ = 0;  ///< The doorbell's word if the rank is alone on its host, and so has no arena.
  Doorbell doorbell_;
  std::shared_ptr<CpuWindows> windows_;
  Workspace workspace_{connections_.machine};
  SingleCopy singleCopy_{connections_, ends_};
  ShortCalls shortCalls_{connections_, ends_, workspace_, status_, doorbell_};
  std::vector<ChannelTopology> topos_;
  CallDigest callDigest_;

  // The state of the current call or group.
  std::vector<Cursor> cursors_;          ///< Of the lone call, or of the group's current phase.
  std::vector<Cursor> transferCursors_;  ///< Of the group's sends and receives.
  Phases phases_;
  bool gaveUp_ = false;

  // The state of the point-to-point engine.
  std::vector<Cursor> p2pCursors_;
  bool p2pGaveUp_ = false;
  uint64_t retiredTransfers_ = 0;  ///< It tells the watchdog one wait for a backlog from the next.
  Idler p2pIdler_{doorbell_, connections_.crowded, true};
};

class Cpu : public Device {
 public:
  [[nodiscard]] int ordinal() const override { return kCpu; }
  [[nodiscard]] DeviceFacts facts() const override { return {}; }

  [[nodiscard]] std::shared_ptr<std::byte> allocate(size_t bytes) const override {
    constexpr std::align_val_t kPage{4096};
    return {static_cast<std::byte*>(operator new(bytes, kPage)),
            [=](std::byte* block) { operator delete(block, kPage); }};
  }

  /// The mapping reserves nothing, so memory is used only by links that carry data.
  [[nodiscard]] std::shared_ptr<std::byte> slotMemory(size_t bytes, SlotMemory kind) const override {
    if (kind != SlotMemory::host) return nullptr;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) failErrno(text("map {} for the network's slots", formatBytes(bytes)));
    madvise(start, bytes, MADV_NOHUGEPAGE);
    return {static_cast<std::byte*>(start), [bytes](std::byte* block) { munmap(block, bytes); }};
  }

  [[nodiscard]] std::shared_ptr<const GpuDirect> gpuDirect() const override { return nullptr; }
  void noteJob(std::span<const GpuUse> /*peers*/) const override {}  // Only GPUs are shared out between jobs.
  [[nodiscard]] Fabric fabricTo(const DeviceFacts& /*peer*/) const override { return Fabric::cpu; }

  [[nodiscard]] std::vector<std::unique_ptr<Transport>> transports(const Settings& /*settings*/,
                                                                   std::vector<DeviceFacts> /*peers*/,
                                                                   HandleKind /*handles*/) const override {
    std::vector<std::unique_ptr<Transport>> all;
    all.push_back(makeSharedMemoryTransport());
    return all;
  }

  [[nodiscard]] std::unique_ptr<NvlsMemory> nvlsMemory(const Connections& /*connections*/) const override {
    return nullptr;
  }

  [[nodiscard]] ExecutorParts makeExecutor(Connections connections, const Settings& settings) const override {
    auto executor = std::make_unique<CpuExecutor>(std::move(connections), settings);
    P2pEngine* engine = executor.get();
    const std::shared_ptr<CpuWindows> windows = executor->windows();
    return {.executor = std::move(executor), .p2pEngine = engine, .registry = windows, .oneSided = windows.get()};
  }
};

}  // namespace
}  // namespace braid::cpu

std::unique_ptr<braid::Device> braid::openCpu() { return std::make_unique<cpu::Cpu>(); }
