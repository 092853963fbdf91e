// The calling thread advances every lane of every call in turn, so the calls of a group cannot block each other.
#include <cstring>

#include "algorithm/algorithms.hpp"
#include "executor/cpu/idler.hpp"
#include "executor/cpu/stepper.hpp"

namespace braid::cpu {
namespace {

class CpuExecutor : public Executor {
 public:
  CpuExecutor(Connections connections, const Settings& settings)
      : connections_(std::move(connections)),
        stepper_(connections_, settings.firstSequence, status_),
        doorbell_(connections_.transports.empty() ? reinterpret_cast<std::byte*>(&unheardBell_)
                                                  : connections_.transports.front()->arena()) {
    for (int channel = 0; channel < connections_.machine.maxChannels; ++channel) {
      seats_.push_back(connections_.wiring.seat(connections_.rank, channel));
    }
    strands_.reserve(seats_.size());
  }

  bool run(const Task& task, cudaStream_t /*stream*/) override {
    bool gaveUp = false;
    strands_.clear();
    addStrands({&task, 1}, gaveUp, strands_);
    finishStrands(true);
    return !gaveUp;
  }

  void runGroup(std::span<Batch> batches) override {
    strands_.clear();
    for (Batch& batch : batches) {
      auto& owner = static_cast<CpuExecutor&>(*batch.executor);
      owner.addStrands(batch.schedule.collectives, batch.gaveUp, strands_);
      for (std::span<const Task> rest = batch.schedule.transfers; !rest.empty();) {
        const size_t length = queueLength(rest);
        owner.addStrands(rest.first(length), batch.gaveUp, strands_);
        rest = rest.subspan(length);
      }
      for (const LocalCopy& copy : batch.schedule.copies) std::memmove(copy.to, copy.from, copy.bytes);
    }
    finishStrands(batches.size() == 1);
  }

  Status& status() override { return status_; }
  void wake() override { doorbell_.ring(); }
  void drain() override {}  // Every call has ended by its return.

 private:
  /// Tasks that run one after another on one channel.
  struct Strand {
    Strand(CpuExecutor* executor, std::span<const Task> queue, bool* flag, const Stepper::Context& start)
        : owner(executor), tasks(queue), gaveUp(flag), context(start) {}

    CpuExecutor* owner;
    std::span<const Task> tasks;
    bool* gaveUp;
    Stepper::Context context;
    uint64_t steps = 0;
    int lanes = 0;
    std::array<uint64_t, kMaxLanes> next{};
    std::array<Step, kMaxLanes> pending;  ///< Kept, since a blocked step is tried many times.
  };

  void addStrands(std::span<const Task> tasks, bool& gaveUp, std::vector<Strand>& strands) {
    int channels = 0;
    for (const Task& task : tasks) channels = std::max(channels, task.firstChannel + task.shape.channels);
    const bool numbered = channels > 0 && !isTransfer(tasks.front().shape.collective);
    for (int channel = 0; channel < channels; ++channel) {
      begin(strands.emplace_back(this, tasks, &gaveUp,
                                 Stepper::Context{.channel = channel, .number = numbered ? calls_ + 1 : 0}));
    }
    if (numbered) calls_ += tasks.size();
  }

  static void skipTask(Strand& strand) {
    strand.tasks = strand.tasks.subspan(1);
    if (strand.context.number != 0) ++strand.context.number;
  }

  /// Moves on to the first remaining task that uses the strand's channel.
  void begin(Strand& strand) {
    Stepper::Context& context = strand.context;
    for (; !strand.tasks.empty(); skipTask(strand)) {
      const Task& task = strand.tasks.front();
      const int channel = context.channel - task.firstChannel;
      if (channel < 0 || channel >= task.shape.channels) continue;
      if (channel == 0 && context.number != 0) status_.logCall(context.number, task.signature);
      context.task = &task;
      context.digest = context.number != 0 ? callDigest(task.hash, context.number) : task.shape.bytes;
      strand.steps = stepCount(task.shape);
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
        Step(stepAt(task.shape, seats_[channel], {channel - task.firstChannel, lane, strand.next[lane]}));
  }

  /// Tries one step in each lane. Returns whether anything changed.
  bool advance(Strand& strand, bool thorough) {
    bool progressed = false;
    bool finished = true;
    for (int lane = 0; lane < strand.lanes; ++lane) {
      uint64_t& index = strand.next[lane];
      if (index == strand.steps) continue;
      const Stepper::Outcome outcome = stepper_.attempt(strand.pending[lane], strand.context, thorough);
      if (outcome == Stepper::Outcome::done) {
        ++index;
        if (index < strand.steps) prepare(strand, lane);
      }
      progressed |= outcome == Stepper::Outcome::done;
      finished &= index == strand.steps;
      *strand.gaveUp |= outcome == Stepper::Outcome::faulted;
    }
    if (finished) {
      skipTask(strand);
      begin(strand);
    } else if (loadAcquire(status_.abort) != 0) {
      *strand.gaveUp = true;
    }
    return progressed || *strand.gaveUp;
  }

  void finishStrands(bool oneCommunicator) {
    Idler idler(doorbell_, connections_.crowded, oneCommunicator);
    for (bool unfinished = true; unfinished;) {
      unfinished = false;
      bool progressed = false;
      for (Strand& strand : strands_) {
        if (strand.tasks.empty() || *strand.gaveUp) continue;
        progressed |= strand.owner->advance(strand, idler.isLong());
        unfinished |= !strand.tasks.empty();
      }
      if (progressed) {
        idler.reset();
      } else if (unfinished) {
        idler.idle();
      }
    }
  }

  Status status_;
  Connections connections_;
  Stepper stepper_;
  uint32_t unheardBell_ = 0;  ///< A lone rank has no arena.
  Doorbell doorbell_;
  std::vector<Seat> seats_;
  std::vector<Strand> strands_;
  uint64_t calls_ = 0;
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

  void noteJob(std::span<const GpuUse> /*peers*/) const override {}  // Cores need no sharing out.
  [[nodiscard]] Fabric fabricTo(const DeviceFacts& /*peer*/) const override { return Fabric::cpu; }

  [[nodiscard]] std::vector<std::unique_ptr<Transport>> transports(const Settings& /*settings*/,
                                                                   std::vector<DeviceFacts> /*peers*/) const override {
    std::vector<std::unique_ptr<Transport>> all;
    all.push_back(makeSharedMemoryTransport());
    return all;
  }

  [[nodiscard]] std::unique_ptr<Executor> makeExecutor(Connections connections,
                                                       const Settings& settings) const override {
    return std::make_unique<CpuExecutor>(std::move(connections), settings);
  }
};

}  // namespace
}  // namespace braid::cpu

std::unique_ptr<braid::Device> braid::openCpu() { return std::make_unique<cpu::Cpu>(); }
