#include "comm/communicator.hpp"

#include "algorithm/buffers.hpp"
#include "base/log.hpp"
#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"
#include "comm/health/local_processes.hpp"
#include "comm/init/transport_setup.hpp"

namespace braid {
namespace {

/// Whatever is left of an abort by then goes on in the background.
constexpr std::chrono::milliseconds kTimeToAbort{700};

struct LastWord {
  uint64_t processNamespace = 0;
  uint64_t wantsToMeet = 0;
};

/// Another thread may be about to make a call when a communicator is aborted, and cannot know. So the last few stay,
/// emptied, for such a call to be refused by.
void keepForLateCalls(std::shared_ptr<Communicator> aborted) {
  struct Kept {
    std::mutex mutex;
    std::array<std::shared_ptr<Communicator>, 16> latest;
    size_t count = 0;
  };
  static auto& kept = *new Kept;  // Never destroyed: clients abort from their static destructors.
  const std::scoped_lock lock(kept.mutex);
  kept.latest[kept.count++ % kept.latest.size()].swap(aborted);
}

}  // namespace

std::shared_ptr<Communicator> Communicator::create(int rank, int ranks, const Placement& placement,
                                                   const Config& config) {
  raiseOpenFileLimit();
  Settings settings = loadSettings();
  logSettings();
  if (settings.minChannels == 0) settings.minChannels = config.minChannels;
  if (settings.maxChannels == 0) settings.maxChannels = config.maxChannels;
  Config effective = config;
  effective.blocking = settings.blocking.value_or(config.blocking);
  auto device = openDevice(placement, settings);
  auto communicator = std::make_shared<Communicator>(rank, ranks, std::move(settings), effective, std::move(device));
  communicator->self_ = communicator;
  return communicator;
}

Communicator::Communicator(int rank, int ranks, Settings settings, const Config& config, std::unique_ptr<Device> device)
    : rank_(rank),
      ranks_(ranks),
      settings_(std::move(settings)),
      config_(config),
      device_(std::move(device)),
      health_(rank),
      watchdog_(health_, rank, ranks, settings_.diagnostics) {}

Placement Communicator::placement() const {
  if (deviceOrdinal() == Device::kCpu) return {.choice = DeviceChoice::cpu};
  return {.choice = DeviceChoice::gpu, .gpu = deviceOrdinal()};
}

void Communicator::rejectHandle(ncclComm_t handle) {
  fail(ncclInvalidArgument, "the communicator is {}", handle == nullptr ? "NULL" : "destroyed, or not one of Braid's");
}

void Communicator::init(const UniqueId& id, const std::function<void()>& whenMet) {
  std::unique_lock lock(inUse_);
  try {
    health_.throwIfFailed();
    ring_ = std::make_unique<ControlRing>(id, rank_, ranks_, settings_, watchdog_);
  } catch (const std::exception&) {
    lock.unlock();
    health_.stop(currentError());
    cancelRoot(id, rank_, ranks_, currentError());
    throw;
  }
  try {
    connect(id, whenMet);
    ready_.store(true, std::memory_order_release);
  } catch (const std::exception&) {
    health_.fail(currentError());
    health_.throwIfFailed();
  }
}

void Communicator::connect(const UniqueId& id, const std::function<void()>& whenMet) {
  const Deadline deadline = deadlineUntil(health_.failure());
  watchdog_.listenTo(*ring_);
  health_.announceOn(ring_.get());
  ring_->join(deadline);
  if (whenMet) whenMet();
  try {
    link(id, deadline);
  } catch (const Error& error) {
    // A rank that fails closes its sockets a moment before it says why.
    if (error.code() == ncclRemoteError) health_.throwCauseIfOneComes();
    throw;
  }
}

void Communicator::link(const UniqueId& id, const Deadline& deadline) {
  const Deadline deadlineWithPeers = deadlineUntil(health_.failureOrDeparture());
  DescriptorExchange exchange(id.secret, rank_);
  const auto ranks = ring_->allGather(RankFacts::ofThisRank(device_->facts(), exchange.address(), settings_), deadline);
  health_.learnRanks(ranks);
  checkAgreement(ranks);
  checkSharing(gpuUses(ranks), settings_.gpuSharing);
  device_->noteJob(gpuUses(ranks));

  Connections connections =
      TransportSetup{*ring_, exchange, *device_, settings_, ranks, rank_, deadline, deadlineWithPeers}.connect();
  connections.job ^= id.label();
  const uint64_t job = connections.job;
  proxy_ = connections.proxy;
  planner_ = std::make_unique<Planner>(connections.machine, settings_, rank_);
  logPlan(connections.machine, ranks);
  executor_ = device_->makeExecutor(std::move(connections), settings_);
  health_.watch(executor_.get());
  registry_ = executor_->registry();
  tracer_ = Tracer::makeIfWanted(settings_.diagnostics.traceFile, *executor_, job, rank_);
  // This is also a barrier: no rank may succeed while another can still fail.
  const auto lastWords = ring_->allGather(LastWord{processNamespace(), log::enabled(log::kSync) ? 1U : 0U}, deadline);
  Watchdog::Subject subject{executor_.get(), proxy_.get(), tracer_.get(), job, deviceOrdinal()};
  for (int peer = 0; peer < ranks_; ++peer) {
    meetsBeforeCalls_ |= lastWords[peer].wantsToMeet != 0;
    const bool sharesMemory = !proxy_ || !proxy_->carries(peer);
    const uint64_t ids = lastWords[peer].processNamespace;
    if (sharesMemory && ids != 0 && ids == lastWords[rank_].processNamespace)
      subject.processes[peer] = ranks[peer].process;
  }
  watchdog_.attach(std::move(subject));
  log::info(log::kInit, "rank {} of {} is ready in job {:016x}, on {}", rank_, ranks_, job,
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
  if (health_.isRevoked()) fail(ncclInvalidArgument, "a revoked communicator cannot be finalized; destroy it");
  if (std::exchange(finalizeClaimed_, true)) fail(ncclInvalidArgument, "the communicator was finalized already");
}

void Communicator::finalize() {
  if (asyncQueue_) asyncQueue_->close();
  const auto lock = hold();
  requireOpen();
  finalized_ = true;
  executor_->drain();
}

void Communicator::runInBackground(std::function<void()> work) {
  const auto ended = std::make_shared<std::promise<void>>();
  const std::scoped_lock lock(jobsMutex_);
  const auto job = [self = shared_from_this(), earlier = lastJob_, work = std::move(work), ended] {
    if (earlier.valid()) earlier.wait();
    try {
      work();
    } catch (const std::exception&) {
      self->health_.fail(currentError());
      const std::scoped_lock errorLock(self->jobsMutex_);
      self->lastJobError_ = currentError();
    }
    self->backgroundJobs_.fetch_sub(1, std::memory_order_release);
    ended->set_value();
  };
  lastJobError_.reset();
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

void Communicator::awaitBackground() {
  std::unique_lock lock(jobsMutex_);
  const std::shared_future<void> job = lastJob_;
  lock.unlock();
  if (job.valid()) job.wait();
}

std::optional<Error> Communicator::errorOnceUnwell() {
  const auto keeper = shared_from_this();  // An abort may free the communicator while this waits.
  const Error* first = health_.error();
  if (!health_.isRevoked()) return first != nullptr ? std::optional(*first) : std::nullopt;
  const std::scoped_lock lock(jobsMutex_);
  return isBusy() ? std::nullopt : lastJobError_;
}

void Communicator::revoke() {
  requireReady();
  health_.revoke();
}

void Communicator::quiesce() {
  if (asyncQueue_) asyncQueue_->close();
  const auto lock = holdEvenIfFailed();
  executor_->drain();
}

void Communicator::abort() {
  if (getpid() == process_) health_.end({ncclInvalidUsage, "the communicator was aborted"});
}

void Communicator::close() {
  if (getpid() != process_ || closing_.exchange(true, std::memory_order_relaxed)) return;
  const std::shared_ptr<Communicator> lastOwner = std::move(self_);
  if (health_.ending().get() == nullptr) {
    awaitBackground();  // The other ranks count on an init, split or shrink that has begun.
    tearDown();
    return;
  }
  keepForLateCalls(lastOwner);
  // The communicator may be held by a group that still waits on another one.
  const auto ended = std::make_shared<std::promise<void>>();
  const std::future<void> end = ended->get_future();
  try {
    startThread("braid-abort", [self = lastOwner, ended] {
      self->tearDown();
      ended->set_value();
    }).detach();
  } catch (const std::exception&) {
    tearDown();
    return;
  }
  if (end.wait_for(kTimeToAbort) == std::future_status::ready) return;
  magic_.store(0, std::memory_order_relaxed);
  health_.announceAbsence();
}

void Communicator::tearDown() {
  if (asyncQueue_) asyncQueue_->close();
  const std::scoped_lock lock(inUse_);
  if (executor_ && health_.error() == nullptr) executor_->drain();
  health_.error();  // A fault of the last calls must reach the other ranks.
  magic_.store(0, std::memory_order_relaxed);
  watchdog_.takeLeave();
  health_.end({ncclInvalidUsage, "the communicator was destroyed"});
  if (proxy_) proxy_->close();
  health_.announceOn(nullptr);
  ring_.reset();
  watchdog_.detach();
  health_.watch(nullptr);
  tracer_.reset();
  executor_.reset();
  proxy_.reset();
}

void Communicator::requireReady() const {
  if (isReady()) return;
  health_.failure().throwIfSet();
  fail(ncclInvalidUsage, "the communicator's init has not finished");
}

void Communicator::requireOpen() const {
  if (!isReady()) requireReady();
  if (finalized_) fail(ncclInvalidUsage, "the communicator was finalized");
}

std::unique_lock<std::mutex> Communicator::use() {
  // An abort may free the communicator while this waits.
  const auto keeper = isBusy() ? shared_from_this() : nullptr;
  if (keeper) awaitBackground();
  if (asyncQueue_) asyncQueue_->yield();
  auto lock = hold();
  requireOpen();
  return lock;
}

std::unique_lock<std::mutex> Communicator::holdEvenIfFailed() {
  std::unique_lock lock(inUse_);
  health_.ending().throwIfSet();
  return lock;
}

std::unique_lock<std::mutex> Communicator::hold() {
  std::unique_lock lock(inUse_);
  health_.throwIfFailed();
  return lock;
}

void Communicator::run(const Call& call, cudaStream_t stream) {
  const auto lock = use();
  const Task& task = recentPlans_.plan(*planner_, call);
  if (log::enabled(log::kColl | log::kTuning)) logTask(task);
  const bool isCollective = !isTransfer(task.signature.collective);
  enqueuedCollectives_ += isCollective ? 1 : 0;
  const bool isPlain = isCollective && !meetsBeforeCalls_ && !tracer_;
  if (!(isPlain ? executor_->run(task, stream) : runWatched(task, stream))) health_.throwIfFailed();
}

bool Communicator::runWatched(const Task& task, cudaStream_t stream) {
  if (isTransfer(task.signature.collective)) {
    watchdog_.transfers().add({&task, 1});
  } else if (startBarrier(stream)) {
    finishBarrier(task.signature);
  }
  if (!tracer_) return executor_->run(task, stream);
  const Tracer::Span span(*tracer_, {&task, 1}, {}, stream);
  return executor_->run(task, stream);
}

bool Communicator::startBarrier(cudaStream_t stream) {
  if (!meetsBeforeCalls_ || executor_->isCapturing(stream)) return false;
  const Seconds arrival = std::chrono::system_clock::now().time_since_epoch();
  ring_->startGather(bytesOf(arrival));
  return true;
}

void Communicator::finishBarrier(const Signature& call) {
  try {
    // As for the call itself, BRAID_TIMEOUT is the only limit.
    const auto arrivals = ring_->finishGatherOf<Seconds>(Deadline(Seconds::max(), &health_.failure()));
    const auto [first, last] = std::ranges::minmax_element(arrivals);
    if (last - arrivals.begin() != rank_) return;
    log::write(log::Level::info, text("rank {} came last to {}, {:.3f} ms after rank {}", rank_, call.toString(),
                                      (*last - *first).count() * 1000, first - arrivals.begin()));
  } catch (const std::exception&) {
    health_.conclude(currentError());
    health_.throwIfFailed();
  }
}

Batch Communicator::batchOf(std::span<const Call> calls) {
  Batch batch{.executor = executor_.get(), .schedule = planner_->schedule(calls)};
  if (!batch.schedule.transfers.empty()) watchdog_.transfers().add(batch.schedule.transfers);
  if (batch.schedule.collectives.size() > 1) watchdog_.groups().add(enqueuedCollectives_, batch.schedule.collectives);
  enqueuedCollectives_ += batch.schedule.collectives.size();
  if (log::enabled(log::kColl | log::kTuning)) {
    for (const Task& task : batch.schedule.collectives) logTask(task);
    for (const Task& task : batch.schedule.transfers) logTask(task);
  }
  return batch;
}

}  // namespace braid
