#include "comm/dispatcher.hpp"

#include "algorithm/algorithms.hpp"
#include "algorithm/buffers.hpp"

namespace braid {

Dispatcher::Dispatcher(const Device& device, Connections connections, std::span<const GpuUse> gpus,
                       const Settings& settings, EnqueueLog& enqueueLog)
    : planner(connections.machine, settings, connections.rank,
              !gpus.empty() && !sharingOf(gpus, connections.rank).timeSlicedRanks.empty()),
      job(connections.job),
      busId(connections.devices[connections.rank].busId),
      rank_(connections.rank),
      enqueueLog_(enqueueLog) {
  if (rank_ == 0) logPlan(gpus);
  parts = device.makeExecutor(std::move(connections), settings);
}

bool Dispatcher::runObserved(const Task& task, cudaStream_t stream) {
  const bool isCollective = !isTransfer(task.signature.collective);
  if (!isCollective) enqueueLog_.addTransfers({&task, 1});
  const bool hasBarrier = isCollective && barrier && barrier->arrive(stream);
  if (hasBarrier) barrier->wait(task.signature);
  try {
    if (!tracer) return parts.executor->run(task, stream);
    const Tracer::Span span(*tracer, {&task, 1}, {}, stream);
    return parts.executor->run(task, stream);
  } catch (const std::exception&) {
    if (hasBarrier) barrier->isAlreadyPassed = true;
    throw;
  }
}

Batch Dispatcher::batchOf(std::span<const Call> calls) {
  Batch batch{.executor = parts.executor.get(), .schedule = planner.schedule(calls)};
  if (!batch.schedule.transfers.empty()) enqueueLog_.addTransfers(batch.schedule.transfers);
  if (batch.schedule.collectives.size() > 1) enqueueLog_.addGroup(enqueuedCollectives_, batch.schedule.collectives);
  enqueuedCollectives_ += batch.schedule.collectives.size();
  if (log::enabled(log::kColl | log::kTuning)) {
    for (const Task& task : batch.schedule.collectives) logTask(task);
    for (const Task& task : batch.schedule.transfers) logTask(task);
  }
  return batch;
}

bool Dispatcher::runOneSided(std::span<const OneSidedCall> calls) {
  oneSidedTasks_.clear();
  for (const OneSidedCall& call : calls) {
    oneSidedTasks_.push_back({.signature = call.signature});
    if (log::enabled(log::kColl)) log::info(log::kColl, "rank {} {}", rank_, call.signature.toString());
  }
  enqueueLog_.addTransfers(oneSidedTasks_);
  if (!tracer) return parts.oneSided->run(calls);
  const Tracer::Span span(*tracer, {}, oneSidedTasks_, calls.front().stream);
  return parts.oneSided->run(calls);
}

void Dispatcher::logPlan(std::span<const GpuUse> gpus) const {
  if (log::enabled(log::Level::version)) {
    log::write(log::Level::version,
               text("Braid {}, for NCCL {}.{}.{}", BRAID_VERSION, NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
  }
  if (const int sharers = mostSharers(gpus); sharers > 1) {
    log::info(log::kInit, "up to {} ranks share a GPU", sharers);
  }
  const Machine& machine = planner.machine();
  log::info(log::kInit | log::kGraph, "{} ranks on {}, with {} to {} channels", machine.ranks, nameOf(machine.fabric),
            machine.minChannels, machine.maxChannels);
  for (size_t kind = 0; kind <= kCollectiveCount && log::enabled(log::kInit | log::kTuning); ++kind) {
    const auto collective = static_cast<Collective>(kind);
    const std::string usual = planner.describe(collective);
    log::info(log::kInit | log::kTuning, "{}: {}", nameOf(collective), usual);
    if (const std::string exact = planner.describe(collective, ncclBfloat16); exact != usual)
      log::info(log::kInit | log::kTuning, "{}, for sums of 16- and 8-bit floats: {}", nameOf(collective), exact);
  }
}

void Dispatcher::logTask(const Task& task) const {
  log::info(log::kColl | log::kTuning, "rank {} {}: {}/{} on {} channels, {} rounds of {}", rank_,
            task.signature.toString(), algorithmNameOf(task), nameOf(task.protocol), task.shape.channels,
            task.shape.rounds, formatBytes(task.shape.chunk));
}

}  // namespace braid
