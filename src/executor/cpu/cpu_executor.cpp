// The calling thread advances every lane of every call in turn, so the calls of a group cannot block each other.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "algorithm/algorithms.hpp"
#include "executor/cpu/idler.hpp"
#include "executor/cpu/short_calls.hpp"
#include "executor/cpu/stepper.hpp"
#include "plan/fusion.hpp"

namespace braid::cpu {
namespace {

class CpuExecutor : public Executor, public P2pEngine {
 public:
  CpuExecutor(Connections connections, const Settings& settings)
      : connections_(std::move(connections)),
        driven_(settings.network.alwaysProxies ? nullptr : connections_.proxy.get()),
        ends_(connections_, settings.firstSequence, status_, driven_),
        doorbell_(connections_.transports.empty() ? reinterpret_cast<std::byte*>(&unheardBell_)
                                                  : connections_.transports.front()->arena()) {
    for (int channel = 0; channel < connections_.machine.maxChannels; ++channel) {
      topos_.push_back(connections_.wiring.topo(connections_.rank, channel));
    }
    strands_.reserve(topos_.size());
    if (!connections_.proxy) return;
    Proxy::Hooks hooks{.delivered = [this] { doorbell_.ring(); }};
    if (driven_ == nullptr) hooks.kernelsRun = [this] { return isInCall_.load(std::memory_order_acquire); };
    connections_.proxy->start(std::move(hooks));
  }
  CpuExecutor(const CpuExecutor&) = delete;
  CpuExecutor& operator=(const CpuExecutor&) = delete;
  ~CpuExecutor() override {
    if (connections_.proxy) connections_.proxy->close();
  }

  bool run(const Task& task, cudaStream_t /*stream*/) override {
    if (shortCalls_.takes(task.shape)) {
      history_ = history_.then(task.hash);
      status_.logCall(history_.calls, task.signature);
      return shortCalls_.run({.task = &task, .number = history_.calls, .digest = history_.digest});
    }
    bool gaveUp = false;
    CpuExecutor* self = this;
    strands_.clear();
    addStrands({&task, 1}, gaveUp, strands_);
    finishStrands(true, {&self, connections_.proxy ? 1U : 0U});
    return !gaveUp;
  }

  void runGroup(std::span<Batch> batches) override {
    strands_.clear();
    std::vector<CpuExecutor*> networked;
    for (Batch& batch : batches) {
      auto& owner = static_cast<CpuExecutor&>(*batch.executor);
      if (owner.connections_.proxy) networked.push_back(&owner);
      owner.stage(batch.schedule);
      owner.addStrands(batch.schedule.collectives, batch.gaveUp, strands_);
      for (std::span<const Task> rest = batch.schedule.transfers; !rest.empty();) {
        const size_t length = queueLength(rest);
        owner.addStrands(rest.first(length), batch.gaveUp, strands_);
        rest = rest.subspan(length);
      }
    }
    finishStrands(batches.size() == 1, networked);
    for (const Batch& batch : batches) {
      if (batch.gaveUp) continue;
      for (const LocalCopy& copy : batch.schedule.copies) std::memmove(copy.to, copy.from, copy.bytes);
    }
  }

  Status& status() override { return status_; }
  void wake() override { doorbell_.ring(); }
  [[nodiscard]] std::vector<PeerTraffic> traffic() const override { return ends_.traffic(); }

 private:
  using Owners = std::span<CpuExecutor* const>;

  /// Tasks that run one after another on one channel.
  struct Strand {
    Strand(CpuExecutor* executor, std::span<const Task> queue, bool* flag, int channel, const CallDigest& before)
        : owner(executor), tasks(queue), gaveUp(flag), context{.channel = channel}, history(before) {}

    CpuExecutor* owner;
    std::span<const Task> tasks;
    bool* gaveUp;
    Context context;
    CallDigest history;
    uint64_t steps = 0;
    int lanes = 0;
    std::array<uint64_t, kMaxLanes> next{};
    std::array<Step, kMaxLanes> pending;  ///< Kept, since a blocked step is tried many times.
  };

  void start(const Task& task) override {
    addStrands({&task, 1}, p2pGaveUp_, carried_);
    for (Strand& strand : carried_) strand.context.mayStall = false;
    p2pIdler_.reset();
  }

  bool advance() override {
    CpuExecutor* self = this;
    const Owners networked(&self, connections_.proxy ? 1 : 0);
    enter(networked);
    bool progressed = false;
    for (Strand& strand : carried_) progressed |= advance(strand, p2pIdler_.isLong());
    if (std::erase_if(carried_, [](const Strand& strand) { return strand.tasks.empty(); }) > 0) flush(networked);
    pace(p2pIdler_, progressed, networked);
    if (carried_.empty()) leave(networked);
    return !p2pGaveUp_ && loadAcquire(status_.abort) == 0;
  }

  [[nodiscard]] bool isCarrying(const Task& task) const override {
    return std::ranges::any_of(carried_, [&](const Strand& strand) { return strand.tasks.data() == &task; });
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

  void stage(Schedule& schedule) {
    if (schedule.fused.empty()) return;
    staging_.resize(std::max(staging_.size(), stagingBytes(schedule)));
    stageFused(schedule, staging_.data());
    for (const LocalCopy& copy : schedule.copiesBefore) std::memcpy(copy.to, copy.from, copy.bytes);
  }

  void addStrands(std::span<const Task> tasks, bool& gaveUp, std::vector<Strand>& strands) {
    int channels = 0;
    for (const Task& task : tasks) channels = std::max(channels, task.firstChannel + task.shape.channels);
    for (int channel = 0; channel < channels; ++channel) {
      begin(strands.emplace_back(this, tasks, &gaveUp, channel, history_));
    }
    if (tasks.empty() || isTransfer(tasks.front().shape.collective)) return;
    for (const Task& task : tasks) history_ = history_.then(task.hash);
  }

  /// Moves on to the first remaining task that has steps on the strand's channel.
  void begin(Strand& strand) {
    Context& context = strand.context;
    for (; !strand.tasks.empty(); strand.tasks = strand.tasks.subspan(1)) {
      const Task& task = strand.tasks.front();
      const bool numbered = !isTransfer(task.shape.collective);
      if (numbered) strand.history = strand.history.then(task.hash);
      const int channel = context.channel - task.firstChannel;
      if (channel < 0 || channel >= task.shape.channels) continue;
      if (channel == 0 && numbered) status_.logCall(strand.history.calls, task.signature);
      strand.steps = stepCount(task.shape);
      if (strand.steps == 0) continue;
      context.task = &task;
      context.number = numbered ? strand.history.calls : 0;
      context.digest = numbered ? strand.history.digest : task.shape.bytes;
      strand.lanes = laneCount(task.shape.algorithm);
      strand.next = {};
      for (int lane = 0; lane < strand.lanes; ++lane) prepare(strand, lane);
      return;
    }
  }

  void prepare(Strand& strand, int lane) const {
    const Task& task = strand.tasks.front();
    const int channel = strand.context.channel;
    // Built in place: a copy would wait for the stores of its small fields.
    new (&strand.pending[lane])
        Step(stepAt(task.shape, topos_[channel], {channel - task.firstChannel, lane, strand.next[lane]}));
  }

  /// Tries one step in each lane. Returns whether anything changed.
  bool advance(Strand& strand, bool thorough) {
    bool progressed = false;
    bool finished = true;
    for (int lane = 0; lane < strand.lanes; ++lane) {
      uint64_t& index = strand.next[lane];
      if (index == strand.steps) continue;
      const Outcome outcome = stepper_.attempt(strand.pending[lane], strand.context, thorough);
      if (outcome == Outcome::done) {
        ++index;
        if (index < strand.steps) prepare(strand, lane);
      }
      progressed |= outcome == Outcome::done;
      finished &= index == strand.steps;
      *strand.gaveUp |= outcome == Outcome::faulted;
    }
    if (finished) {
      strand.tasks = strand.tasks.subspan(1);
      begin(strand);
    } else if (loadAcquire(status_.abort) != 0) {
      *strand.gaveUp = true;
    }
    return progressed || *strand.gaveUp;
  }

  void finishStrands(bool oneCommunicator, Owners networked) {
    Idler idler(doorbell_, connections_.crowded, oneCommunicator);
    enter(networked);
    for (;;) {
      bool unfinished = false;
      bool progressed = false;
      for (Strand& strand : strands_) {
        if (strand.tasks.empty() || *strand.gaveUp) continue;
        progressed |= strand.owner->advance(strand, idler.isLong());
        unfinished |= !strand.tasks.empty();
      }
      if (!unfinished) break;
      pace(idler, progressed, networked);
    }
    if (networked.empty()) return;
    idler.reset();
    flush(networked);
    leave(networked);
    // What a failed communicator has sent may never have left.
    for (const Strand& strand : strands_) *strand.gaveUp |= strand.owner->isFlushBroken_;
  }

  /// After a pass over the strands.
  static void pace(Idler& idler, bool progressed, Owners networked) {
    for (const CpuExecutor* owner : progressed ? Owners() : networked) {
      progressed |= owner->driven_ != nullptr && owner->driven_->drive();
    }
    if (progressed) return idler.reset();
    for (const CpuExecutor* owner : idler.isDrowsy() ? networked : Owners()) owner->connections_.proxy->handOver();
    idler.idle();
  }

  /// A finished send must not be lost if the process then exits.
  static void flush(Owners networked) {
    for (CpuExecutor* owner : networked) {
      if (owner->driven_ == nullptr) continue;
      Idler idler(owner->doorbell_, owner->connections_.crowded, networked.size() == 1);
      while (!owner->driven_->flush() && (!idler.isDrowsy() || owner->keepsFlushing())) pace(idler, false, networked);
    }
  }

  /// Tells of the wait, so that it can be reported and timed like one for credits.
  bool keepsFlushing() {
    bool isHeard = false;
    for (const int peer : driven_->backloggedPeers()) {
      status_.noteWait(Link{.peer = static_cast<int16_t>(peer)}, true, 0);
      isHeard |= !status_.hasDeparted(peer);
    }
    isFlushBroken_ = loadAcquire(status_.abort) != 0;
    return isHeard && !isFlushBroken_;
  }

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
  Proxy* driven_;  ///< The proxy, if there is one and callers drive it.
  std::atomic<bool> isInCall_{false};
  bool isFlushBroken_ = false;
  LinkEnds ends_;
  uint32_t unheardBell_ = 0;  ///< A rank that is alone on its host has no arena.
  Doorbell doorbell_;
  Workbench bench_{connections_.machine};
  Stepper stepper_{connections_.machine, ends_, bench_};
  ShortCalls shortCalls_{connections_, ends_, bench_, status_, doorbell_};
  std::vector<ChannelTopology> topos_;
  std::vector<Strand> strands_;
  CallDigest history_;
  std::vector<std::byte> staging_;

  std::vector<Strand> carried_;
  bool p2pGaveUp_ = false;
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

  /// Pages come as links are first used.
  [[nodiscard]] std::shared_ptr<std::byte> slotMemory(size_t bytes, SlotMemory kind) const override {
    if (kind != SlotMemory::host) return nullptr;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) failErrno(text("map {} for the network's slots", formatBytes(bytes)));
    madvise(start, bytes, MADV_NOHUGEPAGE);
    return {static_cast<std::byte*>(start), [bytes](std::byte* block) { munmap(block, bytes); }};
  }

  void noteJob(std::span<const GpuUse> /*peers*/) const override {}  // Cores need no sharing out.
  [[nodiscard]] Fabric fabricTo(const DeviceFacts& /*peer*/) const override { return Fabric::cpu; }

  [[nodiscard]] std::vector<std::unique_ptr<Transport>> transports(const Settings& /*settings*/,
                                                                   std::vector<DeviceFacts> /*peers*/) const override {
    std::vector<std::unique_ptr<Transport>> all;
    all.push_back(makeSharedMemoryTransport());
    return all;
  }

  [[nodiscard]] ExecutorParts makeExecutor(Connections connections, const Settings& settings) const override {
    auto executor = std::make_unique<CpuExecutor>(std::move(connections), settings);
    P2pEngine* engine = executor.get();
    return {.executor = std::move(executor), .p2pEngine = engine};
  }
};

}  // namespace
}  // namespace braid::cpu

std::unique_ptr<braid::Device> braid::openCpu() { return std::make_unique<cpu::Cpu>(); }
