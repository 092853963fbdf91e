#include "bench/measurer.hpp"

#include <algorithm>

#include "algorithm/buffers.hpp"
#include "base/deadline.hpp"
#include "base/element.hpp"
#include "bench/medians.hpp"

namespace braid::bench {
namespace {

constexpr int kFewestCalls = 3;
constexpr int kMostGpuCalls = 200;
constexpr int kMostCpuCalls = 2000;
constexpr size_t kBufferAlignment = 256;

}  // namespace

Measurer::Measurer(const Options& options, Batching batching, Team& team, Workspace& workspace,
                   std::span<Library* const> libraries)
    : options_(options),
      batching_(batching),
      team_(team),
      workspace_(workspace),
      libraries_(libraries),
      size_(kTypes[options.type].bytes),
      testData_(options.type, options.op, team.rank(), team.size(), workspace) {
  const size_t shift = size_ * options.offset * (team.rank() + 1);
  const size_t bytes = roundUp<size_t>(options.maxBytes, kBufferAlignment) * options.group + shift;
  for (Library* library : libraries) {
    const auto allocate = [&] {
      if (options.registering == Registering::plain)
        return shift + library->registered(workspace.allocate(bytes), bytes);
      return shift + (options.registering == Registering::none
                          ? workspace.allocate(bytes)
                          : library->allocateRegistered(bytes, options.registering));
    };
    if (options.registering == Registering::none && !buffers_.empty()) {
      buffers_.push_back(buffers_.front());
    } else {
      std::byte* input = allocate();
      buffers_.push_back({input, options.inPlace ? input : allocate()});
    }
  }
  // Loading the kernel could block behind a collective that is waiting for its peers, so it runs once before any.
  if (options.between) time([this] { workspace_.enqueueSmallKernel(); });
}

std::optional<Row> Measurer::measure(Collective collective, bool fromGraph, uint64_t bytes,
                                     std::vector<size_t> chosen) {
  if (chosen.empty()) {
    for (size_t i = 0; i < libraries_.size(); ++i) chosen.push_back(i);
  }
  const Blocks blocks = blocksOf(collective, team_.size(), true);
  const size_t bytesPerCount = size_ * std::max(blocks.input, blocks.output);
  const size_t count = bytes / bytesPerCount;
  if (count == 0) return std::nullopt;
  for (Buffers& each : buffers_) layOut(each, collective, count, roundUp<size_t>(bytes, kBufferAlignment));

  Row row{collective, fromGraph, count * bytesPerCount, count, std::vector<Outcome>(chosen.size())};
  std::vector<double> estimates;
  for (size_t i = 0; i < chosen.size(); ++i) {
    const Action once = fromGraph ? workspace_.record(callOf(chosen[i])) : callOf(chosen[i]);
    row.outcomes[i].wrong = check(chosen[i], once);
    estimates.push_back(time(once));
  }
  const double slowest = std::ranges::max(estimates);

  std::vector<Batch> batches;
  for (size_t i = 0; i < chosen.size(); ++i) {
    const Action call = callOf(chosen[i]);
    batches.push_back(
        batchOf(call, fromGraph, batching_.isSameForAll ? slowest : timeInARow(call, fromGraph, estimates[i])));
    // Warm up, and check the results of back-to-back calls. In place there is no check, since each call changes the
    // next one's input.
    row.outcomes[i].wrong += options_.inPlace ? (time(batches[i].run), 0) : check(chosen[i], batches[i].run);
  }
  if (options_.floor) time(batches.emplace_back(batchOf(copyOfInputs(), fromGraph, slowest)).run);

  const std::vector<double> times = medianTimes(batches);
  for (size_t i = 0; i < chosen.size(); ++i) row.outcomes[i].microseconds = times[i];
  if (options_.floor) row.floorMicroseconds = times.back();
  if (options_.predict)
    row.predictedMicroseconds = team_.largest(libraries_.front()->predict(buffers_.front().calls, workspace_.stream()));
  return row;
}

void Measurer::layOut(Buffers& buffers, Collective collective, size_t count, size_t stride) const {
  const Blocks blocks = blocksOf(collective, team_.size(), true);
  const size_t ownBlock = options_.inPlace ? team_.rank() * count * size_ : 0;
  buffers.calls.clear();
  for (int i = 0; i < options_.group; ++i) {
    buffers.calls.push_back({collective, options_.type, options_.op, count,
                             buffers.input + i * stride + (blocks.output > blocks.input ? ownBlock : 0),
                             buffers.output + i * stride + (blocks.input > blocks.output ? ownBlock : 0),
                             options_.onePair});
  }
}

Measurer::Action Measurer::callOf(size_t library) {
  return [this, library] {
    if (options_.between) workspace_.enqueueSmallKernel();
    libraries_[library]->run(buffers_[library].calls, workspace_.stream());
  };
}

Measurer::Action Measurer::copyOfInputs() {
  const Work& first = buffers_.front().calls.front();
  const Blocks blocks = blocksOf(first.collective, team_.size(), true);
  // blocksOf gives a send no output, but here each send is paired with a receive of one block.
  const size_t bytes = first.count * size_ * std::clamp(blocks.output, 1, blocks.input);
  return [this, bytes] {
    if (options_.between) workspace_.enqueueSmallKernel();
    for (const Work& work : buffers_.front().calls) workspace_.enqueueCopy(work.output, work.input, bytes);
  };
}

Measurer::Batch Measurer::batchOf(const Action& call, bool fromGraph, double microseconds) {
  const int most = workspace_.isGpu() ? kMostGpuCalls : kMostCpuCalls;
  const auto calls = static_cast<int>(std::clamp<double>(batching_.microseconds / microseconds, kFewestCalls, most));
  const Action enqueue = [call, calls] {
    for (int i = 0; i < calls; ++i) call();
  };
  return {fromGraph ? workspace_.record(enqueue) : enqueue, calls};
}

double Measurer::timeInARow(const Action& call, bool fromGraph, double alone) {
  const Batch trial = batchOf(call, fromGraph, alone);
  return std::min(alone, time(trial.run) / trial.calls);
}

uint64_t Measurer::check(size_t library, const Action& run) {
  const std::vector<Work>& calls = buffers_[library].calls;
  for (size_t i = 0; i < calls.size(); ++i) testData_.prepare(calls[i], i);
  time(run);
  uint64_t wrong = 0;
  for (size_t i = 0; i < calls.size(); ++i) wrong += testData_.check(calls[i], i);
  return static_cast<uint64_t>(team_.largest(static_cast<double>(wrong)));
}

double Measurer::time(const Action& run) {
  team_.largest(0);
  const auto start = Clock::now();
  run();
  workspace_.synchronize();
  return team_.largest(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
}

std::vector<double> Measurer::medianTimes(std::span<const Batch> batches) {
  // The batches are interleaved, so that a drift in the machine's speed affects all of them alike.
  std::vector<std::vector<double>> times(batches.size());
  for (int turn = 0; turn < options_.batches; ++turn) {
    for (size_t i = 0; i < batches.size(); ++i) times[i].push_back(time(batches[i].run) / batches[i].calls);
  }
  return pairedMedians(times);
}

}  // namespace braid::bench
