// A GPU rank's executor. It puts tasks on the callers' streams, in an order that is safe for each communicator.
// StreamOrder keeps a communicator's calls in order across streams, and launches.hpp turns tasks into kernel launches.
//
// A group can hold several ranks on this GPU. Their kernels wait for each other, so the ranks of one job share a
// launch, and so do all sends and receives.
#include "executor/cuda/host/cuda_executor.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "executor/cuda/host/launches.hpp"
#include "executor/cuda/host/suspendable_buffers.hpp"

namespace braid::gpu {
namespace {

class CudaExecutor : public Executor, public StreamControl, public OneSidedEngine {
 public:
  explicit CudaExecutor(std::shared_ptr<Resources> resources) : resources_(std::move(resources)) {
    const SetupScope scope(resources_->context());
    junction_ = makeEvent();
  }
  CudaExecutor(const CudaExecutor&) = delete;
  CudaExecutor& operator=(const CudaExecutor&) = delete;
  ~CudaExecutor() override {
    log::info(log::kReg, "rank {} ran {} calls with zero copy", resources_->connections().rank,
              loadRelaxed(resources_->state().status->zeroCopyCalls));
    Resources::release(std::move(resources_));
  }

  bool run(const Task& task, cudaStream_t stream) override {
    if (isTransfer(task.shape.collective)) {
      Batch batch{.executor = this, .schedule = {.transfers = {task}}, .streams = {stream}};
      runGroup({&batch, 1});
      return true;
    }
    const ContextScope scope(resources_->context());
    const Capture capture = Capture::of(stream);
    const auto lock = resources_->order().lockUnless(capture);
    launchCollective(enter(stream, capture), task, stream);
    resources_->order().leave(stream, capture);
    return true;
  }

  void runGroup(std::span<Batch> batches) override {
    const ContextScope scope(resources_->context());
    std::vector<std::vector<const Batch*>> jobs;
    std::vector<const Batch*> transferring;
    for (Batch& batch : batches) {
      for (const FusedAllReduce& fused : batch.schedule.fused) {
        Task& carrier = batch.schedule.collectives[fused.place];
        if (fused.isStaged) carrier.input = carrier.output = ownerOf(batch).resources_->staging();
      }
      if (!batch.schedule.transfers.empty() || !batch.schedule.copies.empty()) transferring.push_back(&batch);
      if (batch.schedule.collectives.empty()) continue;
      const auto known = std::ranges::find(jobs, jobOf(batch), [](const auto& job) { return jobOf(*job.front()); });
      (known == jobs.end() ? jobs.emplace_back() : *known).push_back(&batch);
    }
    requireRoomFor(transferring);
    // A launch waits for the ones before it on its stream, so all ranks must take their communicators in one order,
    // whatever the order of their calls. Collectives come before sends and receives, as in NCCL.
    std::ranges::sort(jobs, {}, [](const auto& job) { return jobOf(*job.front()); });
    for (const auto& job : jobs) {
      launchTogether(job, launchCollectives);
      for (Batch& batch : batches) batch.hasBegun |= jobOf(batch) == jobOf(*job.front());
    }
    if (!transferring.empty()) launchTogether(transferring, launchTransfers);
  }

  bool run(std::span<const OneSidedCall> calls) override {
    const ContextScope scope(resources_->context());
    cudaStream_t stream = calls.front().stream;
    const Capture capture = Capture::of(stream);
    checkOneSided(*resources_, calls, capture ? &shareOf(capture) : nullptr);
    const auto lock = resources_->order().lockUnless(capture);
    launchOneSided(enter(stream, capture), calls, stream);
    resources_->order().leave(stream, capture);
    return true;
  }

  Status& status() override { return *resources_->state().status; }
  PeerStatus peerStatus() override { return resources_->peerStatus(); }

  /// Kernels never sleep. But a stream that waits at the stream-wait barrier must reach its next kernel to see an abort
  /// or a departure. The words are only hints here, and so are read relaxed.
  void wake() override {
    const StreamBarrier* streamBarrier = resources_->streamBarrier();
    if (streamBarrier == nullptr) return;
    const auto isSet = [](const uint32_t& word) { return loadRelaxed(word) != 0; };
    if (isSet(status().abort) || std::ranges::any_of(status().departedGpus, isSet)) streamBarrier->holdOpen();
  }

  /// A GPU's peers write to its windows without its help, and so cannot be stopped.
  void refusePuts() override {}
  /// The host cannot see whether a kernel is running.
  [[nodiscard]] bool mayBeWaiting() const override { return true; }

  void limitStreamWaits() override {
    if (StreamBarrier* streamBarrier = resources_->streamBarrier()) streamBarrier->limitGroupWaits();
  }

  [[nodiscard]] const Error* failure() const override {
    return resources_->remoteWindows() ? resources_->remoteWindows()->failure() : nullptr;
  }

  [[nodiscard]] std::vector<PeerTraffic> traffic() const override {
    try {
      const SetupScope scope(resources_->context());
      std::vector<PeerTraffic> traffic = resources_->traffic().read();
      if (resources_->remoteWindows()) resources_->remoteWindows()->addTraffic(traffic);
      return traffic;
    } catch (const Error&) {
      return {};  // CUDA has failed or shut down.
    }
  }

  [[nodiscard]] bool isCapturing(cudaStream_t stream) const override {
    const ContextScope scope(resources_->context());
    return static_cast<bool>(Capture::of(stream));
  }

  [[nodiscard]] bool isBoundToThread(cudaStream_t stream) const override {
    return stream == cudaStreamPerThread || isCapturing(stream);
  }

  void join(std::span<const cudaStream_t> streams) override {
    const ContextScope scope(resources_->context());
    const Capture capture = Capture::of(streams.front());
    for (cudaStream_t other : streams.subspan(1)) requireCapture(other, capture);
    const auto lock = resources_->order().lockUnless(capture);
    for (cudaStream_t other : streams.subspan(1)) chain(other, streams.front());
    for (cudaStream_t other : streams.subspan(1)) chain(streams.front(), other);
  }

  void whenReached(cudaStream_t stream, const std::function<void()>& mark) override {
    using Mark = std::function<void()>;
    const ContextScope scope(resources_->context());
    auto held = std::make_unique<Mark>(mark);
    const auto call = [](void* given) { (*std::unique_ptr<Mark>(static_cast<Mark*>(given)))(); };
    const auto lock = resources_->order().lockUnless({});
    check(driver().cudaLaunchHostFunc(stream, call, held.get()), "mark the stream");
    std::ignore = held.release();
  }

  void drain() override {
    try {
      const SetupScope scope(resources_->context());
      resources_->order().awaitIdle();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): CUDA has failed or shut down, so no kernel is running.
    }
  }

 private:
  static CudaExecutor& ownerOf(const Batch& batch) { return static_cast<CudaExecutor&>(*batch.executor); }
  static uint64_t jobOf(const Batch& batch) { return ownerOf(batch).resources_->connections().job; }

  /// A group with too many sends and receives must be refused before its collectives on this GPU are launched.
  static void requireRoomFor(const std::vector<const Batch*>& batches) {
    size_t count = 0;
    for (const Batch* batch : batches) count += batch->schedule.transfers.size() + batch->schedule.copies.size();
    if (count < kFewTransfers) return;
    std::vector<Participant> ranks;
    ranks.reserve(batches.size());
    for (const Batch* batch : batches)
      ranks.push_back({ownerOf(*batch).resources_.get(), {.onDevice = true}, nullptr, &batch->schedule});
    checkTransfers(ranks);
  }

  /// Orders the next launch on `stream` after this communicator's earlier ones. StreamOrder::leave() must follow it.
  Participant enter(cudaStream_t stream, const Capture& capture) {
    GraphShare* graph = capture ? &shareOf(capture) : nullptr;
    const bool isNetwork = resources_->connections().proxy != nullptr;
    if (graph != nullptr) graph->noteOtherWork(!resources_->order().isLastIn(capture));
    const bool counts = resources_->order().enter(stream, capture, graph != nullptr && graph->holdsOnlyKernels());
    return {resources_.get(), {.onDevice = counts, .onHost = isNetwork}, graph};
  }

  /// The capturing graph's share of this rank's resources. The graph owns the share and outlives its own capture, so
  /// the reference stays valid.
  GraphShare& shareOf(const Capture& capture) {
    if (const auto known = graphs_[capture.id].lock()) return *known;
    std::erase_if(graphs_, [](const auto& entry) { return entry.second.expired(); });
    const auto share = GraphShare::lendTo(capture.graph, resources_);
    graphs_[capture.id] = share;
    return *share;
  }

  static void requireCapture(cudaStream_t stream, const Capture& capture) {
    if (Capture::of(stream).id != capture.id)
      fail(ncclInvalidUsage, "the streams of a group must all be captured into one graph, or none of them");
  }

  /// Makes `later` wait for all that `earlier` holds so far.
  void chain(cudaStream_t earlier, cudaStream_t later) const {
    check(driver().cudaEventRecord(junction_.get(), earlier), "join the group's streams");
    check(driver().cudaStreamWaitEvent(later, junction_.get(), cudaEventWaitDefault), "join the group's streams");
  }

  /// Launches on the first of the batches' streams. The launch waits for all the other streams, and they wait for it.
  void launchTogether(const std::vector<const Batch*>& batches,
                      void (*launch)(std::span<const Participant>, cudaStream_t)) {
    cudaStream_t stream = batches.front()->streams.front();
    const Capture capture = Capture::of(stream);
    std::vector<cudaStream_t> others;
    for (const Batch* batch : batches) {
      for (cudaStream_t other : batch->streams) {
        if (other == stream || std::ranges::count(others, other) > 0) continue;
        requireCapture(other, capture);
        others.push_back(other);
      }
    }
    const auto lock = resources_->order().lockUnless(capture);
    for (cudaStream_t other : others) chain(other, stream);
    std::vector<Participant> ranks;
    for (const Batch* batch : batches) {
      ranks.push_back(ownerOf(*batch).enter(stream, capture));
      ranks.back().schedule = &batch->schedule;
    }
    launch(ranks, stream);
    for (const Participant& rank : ranks) rank.resources->order().leave(stream, capture);
    for (cudaStream_t other : others) chain(stream, other);
  }

  std::shared_ptr<Resources> resources_;
  Event junction_;
  std::map<cuuint64_t, std::weak_ptr<GraphShare>> graphs_;
};

}  // namespace

ExecutorParts makeCudaExecutor(const Context& context, Connections connections, std::shared_ptr<PeerService> service,
                               const Settings& settings) {
  auto resources = Resources::make(context, std::move(connections), std::move(service), settings);
  ExecutorParts parts{
      .memory = makeSuspendableBuffers(*resources), .registry = resources->registry(), .team = resources->team()};
  GpuRegistry* registry = resources->registry().get();
  if (resources->remoteWindows()) parts.registry = resources->remoteWindows();
  if (registry != nullptr && (resources->team().size > 1 || !resources->remoteWindows()))
    parts.kernelRegistry = std::shared_ptr<KernelRegistry>(resources, registry);
  auto executor = std::make_unique<CudaExecutor>(std::move(resources));
  if (registry != nullptr) parts.oneSided = executor.get();
  parts.streams = executor.get();
  parts.executor = std::move(executor);
  return parts;
}

}  // namespace braid::gpu
