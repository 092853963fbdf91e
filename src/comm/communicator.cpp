#include "comm/communicator.hpp"

#include "algorithm/buffers.hpp"
#include "base/log.hpp"
#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"
#include "comm/connect.hpp"

namespace braid {

std::shared_ptr<Communicator> Communicator::create(const UniqueId& id, int rank, int ranks, const Placement& placement,
                                                   const Config& config) {
  raiseOpenFileLimit();
  Settings settings = loadSettings();
  logSettings();
  if (settings.minChannels == 0) settings.minChannels = config.minChannels;
  if (settings.maxChannels == 0) settings.maxChannels = config.maxChannels;
  Config effective = config;
  effective.blocking = settings.blocking.value_or(config.blocking);
  auto device = openDevice(placement, settings);
  auto communicator =
      std::make_shared<Communicator>(id, rank, ranks, std::move(settings), effective, std::move(device));
  communicator->ring_ = std::make_unique<ControlRing>(id, rank, ranks, communicator->health_);
  communicator->self_ = communicator;
  return communicator;
}

Communicator::Communicator(const UniqueId& id, int rank, int ranks, Settings settings, const Config& config,
                           std::unique_ptr<Device> device)
    : id_(id),
      rank_(rank),
      ranks_(ranks),
      settings_(std::move(settings)),
      config_(config),
      device_(std::move(device)),
      health_(rank) {}

Placement Communicator::placement() const {
  if (deviceOrdinal() == Device::kCpu) return {.choice = DeviceChoice::cpu};
  return {.choice = DeviceChoice::gpu, .gpu = deviceOrdinal()};
}

void Communicator::rejectHandle(ncclComm_t handle) {
  fail(ncclInvalidArgument, "the communicator is {}", handle == nullptr ? "NULL" : "destroyed, or not one of Braid's");
}

void Communicator::init() {
  const auto lock = hold();
  try {
    connect();
    ready_.store(true, std::memory_order_release);
  } catch (const std::exception&) {
    health_.fail(currentError());
    health_.throwIfFailed();
  }
}

void Communicator::withdraw(const Error& cause) const { callOffMeeting(id_, rank_, ranks_, cause); }

void Communicator::connect() {
  const Patience patience(Seconds(settings_.diagnostics.initTimeout), &health_.failure());
  const Patience patienceWithPeers(Seconds(settings_.diagnostics.initTimeout), &health_.failureOrDeparture());
  health_.announceOn(ring_.get());
  ring_->join(patience);

  DescriptorExchange exchange(id_.secret, rank_);
  const auto ranks = ring_->allGather(RankFacts::ofThisRank(device_->facts(), exchange.address(), settings_), patience);
  health_.learnRanks(ranks);
  checkAgreement(ranks);
  checkSharing(gpuUses(ranks), settings_.gpuSharing);
  device_->noteJob(gpuUses(ranks));

  Connections connections =
      Connector{*ring_, exchange, *device_, settings_, ranks, rank_, patience, patienceWithPeers}.connect();
  connections.job = job();
  planner_ = std::make_unique<Planner>(connections.machine, settings_, rank_);
  logPlan(connections.machine, ranks);
  executor_ = device_->makeExecutor(std::move(connections), settings_);
  health_.watch(executor_.get());
  ring_->allGather(std::byte{}, patience);  // No rank may succeed while another can still fail.
  log::info(log::kInit, "rank {} of {} is ready in job {:016x}, on {}", rank_, ranks_, job(),
            deviceOrdinal() == Device::kCpu ? "the CPU" : text("GPU {}", deviceOrdinal()));
}

void Communicator::logPlan(const Machine& machine, std::span<const RankFacts> ranks) const {
  if (rank_ != 0) return;
  if (log::enabled(log::Level::version)) {
    log::write(log::Level::version,
               text("Braid {}, for NCCL {}.{}.{}", BRAID_VERSION, NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
  }
  if (const int sharers = mostSharers(gpuUses(ranks)); sharers > 1) {
    log::info(log::kInit, "up to {} ranks share a GPU", sharers);
  }
  log::info(log::kInit | log::kGraph, "{} ranks on {}, with {} to {} channels", ranks_, nameOf(machine.fabric),
            machine.minChannels, machine.maxChannels);
  for (size_t kind = 0; kind <= kCollectiveCount && log::enabled(log::kInit | log::kTuning); ++kind) {
    const auto collective = static_cast<Collective>(kind);
    log::info(log::kInit | log::kTuning, "{}: {}", nameOf(collective), planner_->describe(collective));
  }
}

void Communicator::logTask(const Task& task) const {
  log::info(log::kColl | log::kTuning, "rank {} {}: {}/{} on {} channels, {} rounds of {}", rank_,
            task.signature.toString(), nameOf(task.shape.algorithm), nameOf(task.protocol), task.shape.channels,
            task.shape.rounds, formatBytes(task.shape.chunk));
}

void Communicator::claimFinalize() {
  if (std::exchange(finalizeClaimed_, true)) fail(ncclInvalidArgument, "the communicator was finalized already");
}

void Communicator::finalize() {
  const auto lock = hold();
  requireOpen();
  finalized_ = true;
  executor_->drain();
}

void Communicator::runInBackground(std::function<void()> work) {
  const auto ended = std::make_shared<std::promise<void>>();
  const auto job = [self = shared_from_this(), earlier = lastJob_, work = std::move(work), ended] {
    if (earlier.valid()) earlier.wait();
    try {
      work();
    } catch (const std::exception&) {
      self->health_.fail(currentError());
    }
    self->backgroundJobs_.fetch_sub(1, std::memory_order_release);
    ended->set_value();
  };
  backgroundJobs_.fetch_add(1, std::memory_order_relaxed);
  try {
    startThread("braid-setup", job).detach();
  } catch (const std::exception&) {
    backgroundJobs_.fetch_sub(1, std::memory_order_relaxed);
    health_.fail(currentError());
    throw;
  }
  lastJob_ = ended->get_future();
}

void Communicator::abort() { health_.stop({ncclInvalidUsage, "the communicator was aborted"}); }

void Communicator::close() {
  if (magic_.exchange(0, std::memory_order_relaxed) != kMagic) return;
  const std::shared_ptr<Communicator> lastOwner = std::move(self_);
  // A non-blocking init that is to be destroyed, not aborted, must end first: the other ranks count on it.
  if (isBusy() && health_.error() == nullptr) lastJob_.wait();
  const std::scoped_lock lock(inUse_);
  if (executor_ && health_.error() == nullptr) executor_->drain();
  health_.tick();
  health_.stop({ncclInvalidUsage, "the communicator was destroyed"});
  health_.announceOn(nullptr);
  ring_.reset();
  health_.watch(nullptr);
  executor_.reset();
}

void Communicator::requireOpen() const {
  if (!isReady()) fail(ncclInvalidUsage, "the communicator's init has not finished");
  if (finalized_) fail(ncclInvalidUsage, "the communicator was finalized");
}

std::unique_lock<std::mutex> Communicator::use() {
  // An abort may free the communicator while this waits.
  const auto keeper = isBusy() ? shared_from_this() : nullptr;
  if (keeper) lastJob_.wait();
  auto lock = hold();
  requireOpen();
  return lock;
}

std::unique_lock<std::mutex> Communicator::hold() {
  std::unique_lock lock(inUse_);
  health_.throwIfFailed();
  return lock;
}

void Communicator::run(const Call& call, cudaStream_t stream) {
  const auto lock = use();
  const Task task = planner_->plan(call);
  if (log::enabled(log::kColl | log::kTuning)) logTask(task);
  if (!executor_->run(task, stream)) health_.throwIfFailed();
}

Batch Communicator::batchOf(std::span<const Call> calls) const {
  Batch batch{.executor = executor_.get(), .schedule = planner_->schedule(calls)};
  if (log::enabled(log::kColl | log::kTuning)) {
    for (const Task& task : batch.schedule.collectives) logTask(task);
    for (const Task& task : batch.schedule.transfers) logTask(task);
  }
  return batch;
}

}  // namespace braid
