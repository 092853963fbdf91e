#include "bench/sweep.hpp"

#include <algorithm>
#include <cstdlib>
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
    for (Library* library : libraries) {
      const auto allocate = [&] {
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
  }

  /// Empty if the size is too small to give every rank an element.
  std::optional<Row> measure(Collective collective, bool fromGraph, uint64_t bytes) {
    const Blocks blocks = blocksOf(collective, team_.size(), true);
    const size_t bytesPerCount = size_ * std::max(blocks.input, blocks.output);
    const size_t count = bytes / bytesPerCount;
    if (count == 0) return std::nullopt;
    for (Buffers& each : buffers_) layOut(each, collective, count, roundUp<size_t>(bytes, kBufferAlignment));

    Row row{collective, fromGraph, count * bytesPerCount, count, std::vector<Outcome>(libraries_.size())};
    double slowest = 0;
    for (size_t i = 0; i < libraries_.size(); ++i) {
      const auto once = repeater(i, fromGraph, 1);
      row.outcomes[i].wrong = check(i, once);
      slowest = std::max(slowest, time(once));
    }
    const int most = workspace_.isGpu() ? kMostGpuCalls : kMostCpuCalls;
    const auto calls = static_cast<int>(std::clamp<double>(kBatchMicroseconds / slowest, kFewestCalls, most));
    timeBatches(row, calls);
    return row;
  }

 private:
  struct Buffers {
    std::byte* input;
    std::byte* output;
    std::vector<Work> calls;
  };

  void layOut(Buffers& buffers, Collective collective, size_t count, size_t stride) const {
    const Blocks blocks = blocksOf(collective, team_.size(), true);
    const size_t ownBlock = options_.inPlace ? team_.rank() * count * size_ : 0;
    buffers.calls.clear();
    for (int i = 0; i < options_.group; ++i) {
      buffers.calls.push_back({collective, options_.type, count,
                               buffers.input + i * stride + (blocks.output > blocks.input ? ownBlock : 0),
                               buffers.output + i * stride + (blocks.input > blocks.output ? ownBlock : 0)});
    }
  }

  std::function<void()> repeater(size_t library, bool fromGraph, int calls) {
    const auto enqueue = [this, library, calls] {
      for (int call = 0; call < calls; ++call) libraries_[library]->run(buffers_[library].calls, workspace_.stream());
    };
    return fromGraph ? workspace_.record(enqueue) : enqueue;
  }

  uint64_t check(size_t library, const std::function<void()>& run) {
    const std::vector<Work>& calls = buffers_[library].calls;
    for (size_t i = 0; i < calls.size(); ++i) pattern_.prepare(calls[i], i);
    time(run);
    uint64_t wrong = 0;
    for (size_t i = 0; i < calls.size(); ++i) wrong += pattern_.check(calls[i], i);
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
      batches.push_back(repeater(i, row.fromGraph, calls));
      // This warms up, and checks calls that follow each other closely. In place, they would change the input.
      row.outcomes[i].wrong += options_.inPlace ? (time(batches[i]), 0) : check(i, batches[i]);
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
  std::vector<Buffers> buffers_;  ///< By library.
};

bool sweepSeries(const Options& options, Sweep& sweep, Collective collective, bool fromGraph, Report* report) {
  bool allRight = true;
  if (report != nullptr) report->beginSeries(collective, fromGraph);
  for (uint64_t bytes = options.minBytes; bytes <= options.maxBytes; bytes *= options.factor) {
    if (report != nullptr) report->showProgress(bytes);
    auto row = sweep.measure(collective, fromGraph, bytes);
    if (!row) continue;
    allRight &= std::ranges::all_of(row->outcomes, [](const Outcome& outcome) { return outcome.wrong == 0; });
    if (report != nullptr) report->add(std::move(*row));
  }
  if (report != nullptr) report->endSeries();
  return allRight;
}

}  // namespace

void pretendHosts(int hosts, const Team& team) {
  if (hosts > team.size()) fail(ncclInvalidArgument, "--hosts {} is more than the {} ranks", hosts, team.size());
  if (hosts > 1) setenv("NCCL_HOSTID", text("bench-{}", team.rank() * hosts / team.size()).c_str(), 1);
}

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
