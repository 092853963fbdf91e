#include "comm/communicator.hpp"

#include "algorithm/buffers.hpp"
#include "base/log.hpp"
#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"
#include "comm/connect.hpp"

namespace braid {
namespace {

std::unique_ptr<Device> openDevice(const Placement& placement, const Settings& settings) {
  const DeviceChoice choice = placement.choice == DeviceChoice::automatic ? settings.device : placement.choice;
  if (choice == DeviceChoice::cpu) return openCpu();
  const std::string obstacle = whyNoGpu();
  if (obstacle.empty()) return openGpu(placement.gpu ? *placement.gpu : currentGpu());
  if (choice == DeviceChoice::gpu) fail(ncclUnhandledCudaError, "a GPU was asked for, but {}", obstacle);
  log::info(log::kInit, "running on CPUs, since {}", obstacle);
  return openCpu();
}

}  // namespace

std::shared_ptr<Communicator> Communicator::create(const UniqueId& id, int rank, int ranks,
                                                   const Placement& placement) {
  try {
    raiseOpenFileLimit();
    Settings settings = loadSettings();
    logSettings();
    auto device = openDevice(placement, settings);
    auto communicator = std::make_shared<Communicator>(id, rank, ranks, std::move(settings), std::move(device));
    communicator->ring_ = std::make_unique<ControlRing>(id, rank, ranks, communicator->health_);
    communicator->self_ = communicator;
    return communicator;
  } catch (const std::exception&) {
    callOffMeeting(id, rank, ranks, currentError());
    throw;
  }
}

Communicator::Communicator(const UniqueId& id, int rank, int ranks, Settings settings, std::unique_ptr<Device> device)
    : id_(id), rank_(rank), ranks_(ranks), settings_(std::move(settings)), device_(std::move(device)), health_(rank) {}

void Communicator::rejectHandle(ncclComm_t handle) {
  fail(ncclInvalidArgument, "the communicator is {}", handle == nullptr ? "NULL" : "destroyed, or not one of Braid's");
}

void Communicator::init() {
  const auto lock = use();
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
  const Patience patience(Seconds(settings_.initTimeout), &health_.failure());
  const Patience patienceWithPeers(Seconds(settings_.initTimeout), &health_.failureOrDeparture());
  health_.announceOn(ring_.get());
  ring_->join(patience);

  DescriptorExchange exchange(id_.secret, rank_);
  const auto ranks = ring_->allGather(RankFacts::ofThisRank(device_->facts(), exchange.address(), settings_), patience);
  health_.learnRanks(ranks);
  checkAgreement(ranks);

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
  if (const int sharers = mostRanksOnAGpu(ranks); machine.fabric != Fabric::cpu && sharers > 1) {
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

void Communicator::abort() { health_.stop({ncclInvalidUsage, "the communicator was aborted"}); }

void Communicator::close() {
  if (magic_.exchange(0, std::memory_order_relaxed) != kMagic) return;
  const std::shared_ptr<Communicator> lastOwner = std::move(self_);
  const std::scoped_lock lock(inUse_);
  if (executor_ && health_.error() == nullptr) executor_->drain();
  health_.tick();
  health_.stop({ncclInvalidUsage, "the communicator was destroyed"});
  health_.announceOn(nullptr);
  ring_.reset();
  health_.watch(nullptr);
  executor_.reset();
}

std::unique_lock<std::mutex> Communicator::use() {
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
  if (!isReady()) fail(ncclInvalidUsage, "the communicator's init has not finished");
  Batch batch{.executor = executor_.get(), .schedule = planner_->schedule(calls)};
  if (log::enabled(log::kColl | log::kTuning)) {
    for (const Task& task : batch.schedule.collectives) logTask(task);
    for (const Task& task : batch.schedule.transfers) logTask(task);
  }
  return batch;
}

}  // namespace braid
