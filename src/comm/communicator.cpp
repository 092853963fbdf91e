#include "comm/communicator.hpp"

#include "base/log.hpp"
#include "base/resource_limits.hpp"
#include "base/settings/encryption_key.hpp"
#include "base/system.hpp"
#include "bootstrap/rendezvous.hpp"
#include "comm/async/async_queue.hpp"
#include "comm/delivery.hpp"
#include "comm/delivery_at_exit.hpp"
#include "comm/device_comms.hpp"
#include "comm/health/local_processes.hpp"
#include "comm/init/plugin_setup.hpp"
#include "comm/init/shared_settings.hpp"
#include "comm/init/transport_setup.hpp"

namespace braid {
namespace {

/// How long ncclCommAbort waits for the teardown. Whatever is left by then goes on in the background.
constexpr std::chrono::milliseconds kTimeToAbort{700};

/// What each rank contributes to the all-gather that ends init.
struct FinalFacts {
  uint64_t pidNamespace = 0;
  uint64_t wantsSyncBarrier = 0;
  PlannerInputs plannerInputs;
};

/// Another thread may be about to make a call when a communicator is aborted, and has no way to know. The last few
/// aborted communicators therefore stay allocated, with their parts freed, so that such a call is refused cleanly.
void keepForLateCalls(std::shared_ptr<Communicator> aborted) {
  struct Kept {
    std::mutex mutex;
    std::array<std::shared_ptr<Communicator>, 16> latest;
    size_t count = 0;
  };
  auto& [mutex, latest, count] = processLocal<Kept>();
  const std::scoped_lock lock(mutex);
  latest[count++ % latest.size()].swap(aborted);
}

}  // namespace

std::unique_ptr<Device> openDevice(const Placement& placement, const Settings& settings) {
  const DeviceChoice choice = placement.choice == DeviceChoice::automatic ? settings.device : placement.choice;
  if (choice == DeviceChoice::cpu) return openCpu();
  const std::string obstacle = whyNoGpu();
  if (obstacle.empty()) return openGpu(placement.gpu ? *placement.gpu : currentGpu());
  if (choice == DeviceChoice::gpu) fail(ncclUnhandledCudaError, "a GPU was asked for, but {}", obstacle);
  log::info(log::kInit, "running on CPUs, since {}", obstacle);
  return openCpu();
}

std::shared_ptr<Communicator> Communicator::create(int rank, int ranks, const Placement& placement, Config config) {
  raiseOpenFileLimit();
  mapMemoryReserve();
  Settings settings = loadSettings();
  logSettings();
  if (settings.minChannels == 0) settings.minChannels = config.minChannels;
  if (settings.maxChannels == 0) settings.maxChannels = config.maxChannels;
  if (settings.network.encryptionKey.empty()) settings.network.encryptionKey = config.parentsKey;
  settings.network.prefer(config.netName);
  if (config.trafficClass) settings.network.preferTrafficClass(*config.trafficClass);
  config.blocking = settings.blocking.value_or(config.blocking);
  auto device = openDevice(placement, settings);
  auto* made = new Communicator(rank, ranks, std::move(settings), config, std::move(device));
  return made->self_ = std::shared_ptr<Communicator>(made);
}

Communicator::Communicator(int rank, int ranks, Settings settings, const Config& config, std::unique_ptr<Device> device)
    : rank_(rank),
      ranks_(ranks),
      settings_(std::move(settings)),
      config_(config),
      keyForInit_(holdEncryptionKey(settings_.network.encryptionKey)),
      device_(std::move(device)) {}

void Communicator::rejectHandle(ncclComm_t handle) {
  fail(ncclInvalidArgument, "the communicator is {}", handle == nullptr ? "NULL" : "destroyed, or not one of Braid's");
}

void Communicator::init(const JobIds& ids, const std::function<void()>& whenJoined) {
  Lock lock(inUse_);
  const auto heldKey = std::move(keyForInit_);
  try {
    health_.throwIfFailed();
    ring_ = std::make_unique<ControlRing>(ids, rank_, ranks_, settings_, watchdog_);
  } catch (const std::exception&) {
    // Without a control ring, only the bootstrap root can tell the other ranks.
    lock.unlock();
    health_.failLocally(currentError());
    cancelRoot(ids, rank_, ranks_, currentError());
    throw;
  }
  try {
    const Deadline deadline = initDeadline(settings_, health_.failure());
    asParent_.lendRing(ring_.get());
    watchdog_.listenTo(*ring_);
    health_.announceOn(ring_.get());
    ring_->join(deadline);
    if (whenJoined) whenJoined();
    try {
      connect(ids.id, deadline);
    } catch (const Error& error) {
      // A rank that fails closes its sockets a moment before it says why.
      if (error.code() == ncclRemoteError) health_.throwCauseIfOneComes();
      throw;
    }
    lifeCycle_.finishInit();
  } catch (const std::exception&) {
    const bool isCause = health_.failure().get() == nullptr && currentError().code() != ncclRemoteError;
    health_.fail(currentError());
    // The other ranks are told first, and their word of it can come back over a parent before it is recorded here.
    if (isCause && health_.failure().get()->code() == ncclRemoteError) throw;
    health_.throwIfFailed();
  }
}

/// A plugin starts before the job's hosts are known, since it may set variables for the machine that it finds. AWS's
/// names a topology file, for example.
PluginSearch Communicator::startPlugin(const UniqueId& id) {
  if (ranks_ == 1) return {};
  PluginSearch search = PluginSearch::run(
      settings_.network, {id.label(), config_.trafficClass.value_or(net_abi::kNoTrafficClass), device_->gpuDirect()});
  plugin_ = search.plugin;
  if (plugin_ || !search.passedOver.empty()) {
    Settings now = loadSettings();
    settings_.algorithms = std::move(now.algorithms);
    settings_.protocols = std::move(now.protocols);
    settings_.topology = std::move(now.topology);
    settings_.linkBytes = now.linkBytes;
    settings_.network.transferChunkBytes = now.network.transferChunkBytes;
  }
  return search;
}

/// The part of init that follows the bootstrap. The ranks compare their devices and settings, connect their
/// transports, make their executors, and hand those to the watchdog.
void Communicator::connect(const UniqueId& id, const Deadline& deadline) {
  const Deadline deadlineWithPeers = initDeadline(settings_, health_.failureOrDeparture());
  const PluginSearch plugins = startPlugin(id);
  DescriptorExchange exchange(id.secret, rank_);
  RankFacts own = RankFacts::ofThisRank(device_->facts(), exchange.address(), settings_);
  own.hasPlugin = plugin_ != nullptr;
  const auto ranks = ring_->allGather(own, deadlineWithPeers);
  health_.learnRanks(ranks);
  checkAgreement(ranks);
  sharePluginsProtocols(*ring_, ranks, settings_, deadlineWithPeers);
  const std::vector<GpuUse> gpus = gpuUses(ranks);
  checkSharing(gpus, settings_.gpuSharing);
  device_->noteJob(gpus);

  Connections connections =
      TransportSetup{*ring_, exchange, *device_, settings_, ranks, rank_, deadlineWithPeers, plugins}.connect();
  const uint64_t job = connections.job ^= id.label();
  proxy_ = connections.proxy;
  SuspendableArena* arena = Suspender::arenaOf(connections);
  NvlsMemory* nvls = connections.nvls.get();
  dispatcher_ = std::make_unique<Dispatcher>(*device_, std::move(connections), gpus, settings_, watchdog_.enqueueLog());
  Executor* executor = dispatcher_->parts.executor.get();
  StreamControl* streams = dispatcher_->parts.streams;
  health_.watch(executor);
  suspender_ = std::make_unique<Suspender>(
      Suspender::Parts{*ring_, health_, lifeCycle_, *dispatcher_, arena, nvls, id.secret, rank_});
  dispatcher_->tracer = Tracer::makeIfWanted(settings_.diagnostics.traceFile, streams, job, rank_);

  // This all-gather is also a barrier: no rank may succeed while another can still fail.
  const PlannerInputs inputs = PlannerInputs::of(dispatcher_->planner.machine(), settings_);
  const auto facts = ring_->allGather(FinalFacts{pidNamespace(), log::enabled(log::kSync) ? 1U : 0U, inputs}, deadline);
  for (int peer = 1; peer < ranks_; ++peer) facts[0].plannerInputs.checkAgainst(facts[peer].plannerInputs, peer, ranks);
  if (std::ranges::any_of(facts, &FinalFacts::wantsSyncBarrier))
    dispatcher_->barrier = std::make_unique<SyncBarrier>(SyncBarrier{*ring_, health_, streams, rank_});
  Watchdog::Subject subject{executor, streams,         proxy_.get(), dispatcher_->tracer.get(),
                            job,      deviceOrdinal(), &lifeCycle_};
  const uint64_t ownNamespace = facts[rank_].pidNamespace;
  for (int peer = 0; peer < ranks_ && ownNamespace != 0; ++peer) {
    // Every kernel gives its first pid namespace the same number, and NVLink shares memory between kernels.
    const bool sharesMemory = (!proxy_ || !proxy_->carries(peer)) && ranks[peer].kernel == ranks[rank_].kernel;
    if (sharesMemory && facts[peer].pidNamespace == ownNamespace) subject.processes[peer] = ranks[peer].process;
  }
  watchdog_.attach(std::move(subject));
  if (proxy_) deliverAtExit(shared_from_this(), proxy_, plugin_ ? plugin_->name() : "");
  log::info(log::kInit, "rank {} of {} is ready in job {:016x}, on {}", rank_, ranks_, job,
            deviceOrdinal() == Device::kCpu ? "the CPU" : text("GPU {}", deviceOrdinal()));
}

Communicator::Remainder Communicator::finalize() {
  if (health_.isRevoked()) fail(ncclInvalidArgument, "a revoked communicator cannot be finalized; destroy it");
  lifeCycle_.beginFinalize();
  return [this] {
    closeAsyncQueue();
    const Lock lock = hold();
    lifeCycle_.requireInitialized(health_.failure());
    lifeCycle_.finishFinalize();
    dispatcher_->drain();
    // The other ranks may have work left that does not need this one.
    if (const std::optional<Error> loss = deliver()) health_.failLocally(*loss);
    // A GPU's calls may also have failed in the drain. A non-blocking communicator's state has the error.
    if (config_.blocking) health_.throwIfFailed();
  };
}

Communicator::Remainder Communicator::revoke() {
  lifeCycle_.requireInitialized(health_.failure());
  health_.revoke();
  return [this] {
    closeAsyncQueue();
    const Lock lock = holdEvenIfFailed();
    dispatcher_->drain();
  };
}

void Communicator::suspend() {
  if (AsyncQueue* queue = asyncQueue()) queue->flush(/*isSetup=*/false);
  const Lock lock = hold();
  lifeCycle_.requireOpen(health_.failure());
  suspender_->suspend(barrierBlock());
}

void Communicator::resume() {
  const Lock lock = hold();
  lifeCycle_.requireSuspended();
  suspender_->resume(barrierBlock());
}

MemoryUse Communicator::memoryUse() {
  backgroundJobs_.await();
  const Lock lock = holdEvenIfFailed();
  lifeCycle_.requireInitialized(health_.failure());
  MemoryUse use = suspender_->memoryUse(barrierBlock());
  use.persistent += bytesOfDeviceComms(*this);
  return use;
}

/// As in NCCL, a revoked communicator's state reads as success. Only a later job, such as a shrink, can change that.
std::optional<Error> Communicator::errorWhenUnhealthy() {
  const auto keeper = shared_from_this();  // An abort may free the communicator while Health::error() waits.
  const Error* first = health_.error();
  if (health_.isRevoked()) return backgroundJobs_.lastError();
  return first != nullptr ? std::optional(*first) : std::nullopt;
}

void Communicator::abort() {
  if (getpid() == process_) health_.end({ncclInvalidUsage, "the communicator was aborted"});
}

std::optional<Error> Communicator::close() {
  if (getpid() != process_) return std::nullopt;
  Lock selfLock(selfMutex_);
  const std::shared_ptr<Communicator> lastOwner = std::move(self_);
  selfLock.unlock();
  if (!lastOwner) return std::nullopt;
  // ncclCommDestroy comes here with no error. ncclCommAbort has called abort(), which has set one.
  if (health_.ending().get() == nullptr) {
    backgroundJobs_.await();  // The other ranks count on an init, split or shrink that has begun.
    return tearDown();
  }
  keepForLateCalls(lastOwner);
  // An abort must return soon, but the teardown may have to wait: a group can hold this communicator while it waits
  // on another one. So the teardown gets a thread of its own.
  const auto ended = std::make_shared<std::promise<void>>();
  const std::future<void> end = ended->get_future();
  try {
    startThread("braid-abort", [self = lastOwner, ended] {
      self->tearDown();
      ended->set_value();
    }).detach();
  } catch (const std::exception&) {
    tearDown();
    return std::nullopt;
  }
  if (end.wait_for(kTimeToAbort) != std::future_status::ready) {
    lifeCycle_.close();
    health_.announceAbsence();
  }
  return std::nullopt;
}

/// The caller must hold the communicator. Shared memory needs no delivery, since the peers' mappings keep it.
std::optional<Error> Communicator::deliver() {
  return proxy_ && dispatcher_ ? Delivery(*this, *proxy_).await() : std::nullopt;
}

/// The order matters. The other ranks have this rank's data, and learn its last calls and faults, before the control
/// ring says goodbye. And the ring's thread, which runs the watchdog, ends before the parts that the watchdog reads.
std::optional<Error> Communicator::tearDown() {
  closeAsyncQueue();
  const std::scoped_lock lock(inUse_);
  const bool isExpected = expectsLoss(health_);
  keyForInit_.reset();
  if (dispatcher_ && health_.error() == nullptr) dispatcher_->drain();
  if (health_.error() != nullptr && deviceOrdinal() != Device::kCpu) keepBarrierByte();
  health_.error();  // Waits until a fault of the last calls has been explained to the other ranks.
  const std::optional<Error> loss = deliver();
  closeDeviceComms(*this, health_.error() != nullptr);
  windows_.clear();
  lifeCycle_.close();
  watchdog_.publishLastCalls();
  health_.end({ncclInvalidUsage, "the communicator was destroyed"});
  if (proxy_) proxy_->close();
  health_.announceOn(nullptr);
  asParent_.lendRing(nullptr);
  suspender_.reset();
  ring_.reset();
  watchdog_.detach();
  health_.watch(nullptr);
  if (dispatcher_) {
    // The dispatcher itself stays: a call that races with an abort reads the planner before it takes the mutex.
    dispatcher_->tracer.reset();
    dispatcher_->parts.executor.reset();
  }
  proxy_.reset();
  plugin_.reset();
  return isExpected ? std::nullopt : loss;
}

const std::shared_ptr<AsyncQueue>& Communicator::asyncQueue(std::shared_ptr<AsyncQueue> (*make)(Communicator&)) {
  const bool hasQueue = hasAsyncQueue_.load(std::memory_order_acquire);
  if (hasQueue && !lifeCycle_.isSuspended()) return asyncQueue_;
  const auto keeper = shared_from_this();  // An abort may free the communicator while this thread waits.
  backgroundJobs_.await();                 // They may include a resume.
  if (hasQueue) return asyncQueue_;
  const Lock lock = hold();
  lifeCycle_.requireOpen(health_.failure());
  const std::scoped_lock queueLock(asyncQueueMutex_);
  if (refusesAsyncQueue_) {
    health_.failure().throwIfSet();
    fail(ncclInvalidUsage, "the communicator is being finalized or destroyed");
  }
  if (!asyncQueue_) asyncQueue_ = make(*this);
  hasAsyncQueue_.store(true, std::memory_order_release);
  return asyncQueue_;
}

/// A queue that another thread is making meanwhile is either closed here, or never made.
void Communicator::closeAsyncQueue() {
  Lock queueLock(asyncQueueMutex_);
  refusesAsyncQueue_ = true;
  queueLock.unlock();
  if (asyncQueue_) asyncQueue_->close();
}

Communicator::Lock Communicator::use() {
  // An abort may free the communicator while this thread waits for the jobs.
  const auto keeper = backgroundJobs_.isBusy() ? shared_from_this() : nullptr;
  if (keeper) backgroundJobs_.await();
  if (AsyncQueue* queue = asyncQueue()) queue->flush(/*isSetup=*/false);
  Lock lock = hold();
  lifeCycle_.requireOpen(health_.failure());
  return lock;
}

Communicator::Lock Communicator::hold() {
  Lock lock(inUse_);
  if (!health_.isHealthy()) health_.throwIfFailed();
  return lock;
}

Communicator::Lock Communicator::holdEvenIfFailed() {
  Lock lock(inUse_);
  health_.ending().throwIfSet();
  return lock;
}

std::byte* Communicator::barrierByte() {
  const std::scoped_lock lock(barrierMutex_);
  if (!barrierByte_) barrierByte_ = device_->allocate(1);
  return barrierByte_.get();
}

std::shared_ptr<std::byte> Communicator::barrierBlock() {
  const std::scoped_lock lock(barrierMutex_);
  return barrierByte_;
}

/// A failed communicator does not wait for its kernels, so a barrier may still be queued on a stream.
void Communicator::keepBarrierByte() {
  struct Kept {
    std::mutex mutex;
    std::vector<std::shared_ptr<std::byte>> bytes;
  };
  auto& [mutex, bytes] = processLocal<Kept>();
  const std::scoped_lock lock(barrierMutex_, mutex);
  if (barrierByte_) bytes.push_back(barrierByte_);
}

/// What it calls is inlined, since function calls show in the time of a small collective on CPUs.
[[gnu::flatten]] bool Communicator::runAlone(const Call& call, cudaStream_t stream) {
  if (!lifeCycle_.isInitialized() || !dispatcher_->planner.isOneTask(call.signature)) return false;
  const Lock lock = use();
  if (!dispatcher_->run(call, stream)) health_.throwIfFailed();
  return true;
}

void Communicator::runOneSided(std::span<const OneSidedCall> calls) {
  try {
    if (dispatcher_->runOneSided(calls)) return;
  } catch (const Error& error) {
    // The peer may be waiting for the signal of a put that was lost.
    if (error.code() == ncclRemoteError) health_.fail(error);
    throw;
  }
  health_.throwIfFailed();
}

}  // namespace braid
