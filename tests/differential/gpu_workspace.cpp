// Each rank has one allocation, which holds its part of a phase's image, guard bytes included.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "differential/text.hpp"
#include "differential/workspace.hpp"

namespace braid::differential {
namespace {

void requireCuda(cudaError_t result, const char* action) {
  if (result != cudaSuccess) throw std::runtime_error(text("cannot ", action, ": ", cudaGetErrorString(result)));
}

/// The process makes its streams once and together, so that they get different hardware queues.
const std::array<cudaStream_t, kMostStreams>& streamsOfProcess() {
  static const auto kStreams = [] {
    // There can be more waiting threads than cores, and the network's proxies need those.
    requireCuda(cudaSetDeviceFlags(cudaDeviceScheduleYield), "start CUDA");
    std::array<cudaStream_t, kMostStreams> streams{};
    for (cudaStream_t& stream : streams)
      requireCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
    return streams;
  }();
  return kStreams;
}

std::shared_ptr<void> allocateOnGpu(size_t bytes, bool canBeRegistered) {
  void* block = nullptr;
  if (!canBeRegistered) {
    requireCuda(cudaMalloc(&block, bytes), "allocate GPU memory");
    return {block, cudaFree};
  }
  if (ncclMemAlloc(&block, bytes) != ncclSuccess)
    throw std::runtime_error(text("ncclMemAlloc failed: ", ncclGetLastError(nullptr)));
  return {block, ncclMemFree};
}

class GpuWorkspace : public Workspace {
 public:
  GpuWorkspace(const Job& job, const Thread& thread) : thread_(thread), streams_(streamsOfProcess()) {
    requireCuda(cudaSetDevice(0), "use the GPU");
    // All ranks take the same size, as windows need.
    for (const Phase& phase : job.phases) {
      for (int rank = 0; rank < job.ranks; ++rank) bytesEach_ = std::max(bytesEach_, bytesOf(phase, rank));
    }
    bytesEach_ = (bytesEach_ / NCCL_WIN_REQUIRED_ALIGNMENT + 1) * NCCL_WIN_REQUIRED_ALIGNMENT;
    blocks_.resize(thread.ranks);
    for (auto& block : blocks_) block = allocateOnGpu(bytesEach_, job.registration != Registration::none);
  }

  void load(const Phase& phase, const std::byte* image) override {
    if (std::exchange(phase_, &phase) != &phase) graph_.reset();
    for (int rank = thread_.firstRank; thread_.has(rank); ++rank)
      copy(memoryOf(rank).data(), image + phase.rankStarts[rank], bytesOf(phase, rank));
    hostCopies_.clear();
  }

  [[nodiscard]] std::byte* extentOf(int index) const override {
    const Buffer& buffer = phase_->buffers[index];
    return memoryOf(buffer.rank).data() + (buffer.start - phase_->rankStarts[buffer.rank]);
  }

  /// Threads that share a process have one stream each.
  [[nodiscard]] cudaStream_t stream(int index) const override { return streams_.at(thread_.index + index); }

  [[nodiscard]] std::span<std::byte> memoryOf(int rank) const override {
    return {static_cast<std::byte*>(blocks_[rank - thread_.firstRank].get()), bytesEach_};
  }

  void run(const std::function<void()>& makeCalls, bool asGraph) override {
    if (asGraph) {
      if (!graph_) capture(makeCalls);
      // Launches at the same instant could get one hardware queue, and Braid cannot order those of graphs.
      static std::mutex launching;
      const std::scoped_lock lock(launching);
      requireCuda(cudaGraphLaunch(graph_.get(), stream(0)), "launch the graph");
    } else {
      makeCalls();
    }
    for (int index = 0; index < phase_->streams; ++index)
      requireCuda(cudaStreamSynchronize(stream(index)), "finish the stream");
  }

  const std::byte* read(int index) override {
    const Buffer& buffer = phase_->buffers[index];
    const auto [entry, isNew] = hostCopies_.try_emplace(buffer.rank, bytesOf(*phase_, buffer.rank));
    std::vector<std::byte>& bytes = entry->second;
    if (isNew) copy(bytes.data(), memoryOf(buffer.rank).data(), bytes.size());
    return &bytes[buffer.start - phase_->rankStarts[buffer.rank]];
  }

 private:
  static size_t bytesOf(const Phase& phase, int rank) { return phase.rankStarts[rank + 1] - phase.rankStarts[rank]; }

  void copy(void* to, const void* from, size_t bytes) const {
    if (bytes == 0) return;
    requireCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream(0)), "copy");
    requireCuda(cudaStreamSynchronize(stream(0)), "finish a copy");
  }

  /// The other streams join the first one's capture before the calls, and it waits for them afterwards.
  void capture(const std::function<void()>& makeCalls) {
    cudaEvent_t event = nullptr;
    requireCuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event");
    const std::shared_ptr<CUevent_st> eventOwner(event, cudaEventDestroy);
    const auto order = [&](int earlier, int later) {
      requireCuda(cudaEventRecord(event, stream(earlier)), "record an event");
      requireCuda(cudaStreamWaitEvent(stream(later), event, cudaEventWaitDefault), "wait for an event");
    };
    requireCuda(cudaStreamBeginCapture(stream(0), cudaStreamCaptureModeThreadLocal), "begin a capture");
    for (int other = 1; other < phase_->streams; ++other) order(0, other);
    makeCalls();
    for (int other = 1; other < phase_->streams; ++other) order(other, 0);
    cudaGraph_t graph = nullptr;
    requireCuda(cudaStreamEndCapture(stream(0), &graph), "end the capture");
    const std::shared_ptr<CUgraph_st> graphOwner(graph, cudaGraphDestroy);
    cudaGraphExec_t replay = nullptr;
    requireCuda(cudaGraphInstantiate(&replay, graph), "instantiate the graph");
    graph_ = {replay, cudaGraphExecDestroy};
  }

  Thread thread_;
  std::array<cudaStream_t, kMostStreams> streams_;
  size_t bytesEach_ = 0;
  std::vector<std::shared_ptr<void>> blocks_;
  const Phase* phase_ = nullptr;
  std::shared_ptr<CUgraphExec_st> graph_;
  std::map<int, std::vector<std::byte>> hostCopies_;  ///< By rank, once read() has fetched them.
};

}  // namespace

std::unique_ptr<Workspace> makeGpuWorkspace(const Job& job, const Thread& thread) {
  return std::make_unique<GpuWorkspace>(job, thread);
}

}  // namespace braid::differential
