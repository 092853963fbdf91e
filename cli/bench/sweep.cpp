#include "bench/sweep.hpp"

#include <algorithm>
#include <optional>

#include "algorithm/buffers.hpp"
#include "base/element.hpp"
#include "base/first_error.hpp"
#include "bench/pattern.hpp"
#include "bench/report.hpp"

namespace braid::bench {
namespace {

/// A batch has as many calls as the slowest library runs in this time, within the limits below.
constexpr double kBatchMicroseconds = 20'000;
constexpr int kFewestCalls = 3;
constexpr int kMostGpuCalls = 200;
constexpr int kMostCpuCalls = 2000;
constexpr size_t kBufferAlignment = 256;

class Sweep {
 public:
  Sweep(const Options& options, Team& team, Workspace& workspace, std::span<Library* const> libraries)
      : options_(options),
        team_(team),
        workspace_(workspace),
        libraries_(libraries),
        size_(kTypes[options.type].bytes),
        pattern_(options.type, team.rank(), team.size(), workspace) {
    const size_t shift = size_ * options.offset * (team.rank() + 1);
    const size_t bytes = roundUp<size_t>(options.maxBytes, kBufferAlignment) * options.group + shift;
    input_ = workspace.allocate(bytes) + shift;
    output_ = options.inPlace ? input_ : workspace.allocate(bytes) + shift;
  }

  /// Empty if the size is too small to give every rank an element.
  std::optional<Row> measure(Collective collective, bool fromGraph, uint64_t bytes) {
    const Blocks blocks = blocksOf(collective, team_.size(), true);
    const size_t bytesPerCount = size_ * std::max(blocks.input, blocks.output);
    const size_t count = bytes / bytesPerCount;
    if (count == 0) return std::nullopt;
    layOut(collective, count, roundUp<size_t>(bytes, kBufferAlignment));

    Row row{collective, fromGraph, count * bytesPerCount, count, std::vector<Outcome>(libraries_.size())};
    double slowest = 0;
    for (size_t i = 0; i < libraries_.size(); ++i) {
      const auto once = repeater(*libraries_[i], fromGraph, 1);
      row.outcomes[i].wrong = check(once);
      slowest = std::max(slowest, time(once));
    }
    const int most = workspace_.isGpu() ? kMostGpuCalls : kMostCpuCalls;
    const auto calls = static_cast<int>(std::clamp<double>(kBatchMicroseconds / slowest, kFewestCalls, most));
    timeBatches(row, calls);
    return row;
  }

 private:
  void layOut(Collective collective, size_t count, size_t stride) {
    const Blocks blocks = blocksOf(collective, team_.size(), true);
    const size_t ownBlock = options_.inPlace ? team_.rank() * count * size_ : 0;
    calls_.clear();
    for (int i = 0; i < options_.group; ++i) {
      calls_.push_back({collective, options_.type, count,
                        input_ + i * stride + (blocks.output > blocks.input ? ownBlock : 0),
                        output_ + i * stride + (blocks.input > blocks.output ? ownBlock : 0)});
    }
  }

  std::function<void()> repeater(Library& library, bool fromGraph, int calls) {
    const auto enqueue = [this, &library, calls] {
      for (int call = 0; call < calls; ++call) library.run(calls_, workspace_.stream());
    };
    return fromGraph ? workspace_.record(enqueue) : enqueue;
  }

  uint64_t check(const std::function<void()>& run) {
    for (size_t i = 0; i < calls_.size(); ++i) pattern_.prepare(calls_[i], i);
    time(run);
    uint64_t wrong = 0;
    for (size_t i = 0; i < calls_.size(); ++i) wrong += pattern_.check(calls_[i], i);
    return static_cast<uint64_t>(team_.largest(static_cast<double>(wrong)));
  }

  double time(const std::function<void()>& run) {
    team_.largest(0);
    const auto start = Clock::now();
    run();
    workspace_.synchronize();
    return team_.largest(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }

  void timeBatches(Row& row, int calls) {
    std::vector<std::function<void()>> batches;
    for (size_t i = 0; i < libraries_.size(); ++i) {
      batches.push_back(repeater(*libraries_[i], row.fromGraph, calls));
      // This warms up, and checks calls that follow each other closely. In place, they would change the input.
      row.outcomes[i].wrong += options_.inPlace ? (time(batches[i]), 0) : check(batches[i]);
    }
    // The libraries take turns, so that a drift of the machine's speed falls on both.
    std::vector<std::vector<double>> times(libraries_.size());
    for (int batch = 0; batch < options_.batches; ++batch) {
      for (size_t i = 0; i < libraries_.size(); ++i) times[i].push_back(time(batches[i]) / calls);
    }
    for (size_t i = 0; i < libraries_.size(); ++i) {
      std::ranges::sort(times[i]);
      row.outcomes[i].microseconds = times[i][times[i].size() / 2];
    }
  }

  const Options& options_;
  Team& team_;
  Workspace& workspace_;
  std::span<Library* const> libraries_;
  size_t size_;
  Pattern pattern_;
  std::byte* input_ = nullptr;
  std::byte* output_ = nullptr;
  std::vector<Work> calls_;
};

bool sweepSeries(const Options& options, Sweep& sweep, Collective collective, bool fromGraph, Report* report) {
  bool allRight = true;
  if (report != nullptr) report->beginSeries(collective, fromGraph);
  for (uint64_t bytes = options.minBytes; bytes <= options.maxBytes; bytes *= options.factor) {
    auto row = sweep.measure(collective, fromGraph, bytes);
    if (!row) continue;
    allRight &= std::ranges::all_of(row->outcomes, [](const Outcome& outcome) { return outcome.wrong == 0; });
    if (report != nullptr) report->add(std::move(*row));
  }
  if (report != nullptr) report->endSeries();
  return allRight;
}

}  // namespace

bool sweep(const Options& options, Team& team, Workspace& workspace, std::span<Library* const> libraries) {
  if (!options.eager && !workspace.isGpu()) fail(ncclInvalidArgument, "--launch graph needs a GPU");
  Setup setup{team.size(), workspace.name()};
  for (const Library* library : libraries) setup.libraries.push_back({library->name(), library->version()});
  const auto report = team.rank() == 0 ? std::make_unique<Report>(options, std::move(setup)) : nullptr;

  Sweep measurer(options, team, workspace, libraries);
  bool allRight = true;
  // Eager calls come first: once captured, a communicator orders every call against graphs, at some cost.
  for (const bool fromGraph : {false, true}) {
    if (fromGraph ? !options.graph || !workspace.isGpu() : !options.eager) continue;
    for (const Collective collective : options.collectives) {
      allRight &= sweepSeries(options, measurer, collective, fromGraph, report.get());
    }
  }
  if (report) report->finish();
  team.largest(0);  // No rank may end the job while the report is being written.
  return allRight;
}

}  // namespace braid::bench
