#include "bench/sweep.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/error.hpp"
#include "bench/measurer.hpp"
#include "bench/report.hpp"

namespace braid::bench {
namespace {

constexpr Batching kBatching{.microseconds = 20'000, .isSameForAll = true};

/// Measures all sizes of one collective. `report` is null on ranks other than 0. Returns whether all results were
/// right.
bool sweepSeries(const Options& options, Measurer& measurer, Collective collective, bool fromGraph, Report* report) {
  bool allRight = true;
  if (report != nullptr) report->beginSeries(collective, fromGraph);
  for (uint64_t bytes = options.minBytes; bytes <= options.maxBytes; bytes *= options.factor) {
    if (report != nullptr) report->showProgress(bytes);
    auto row = measurer.measure(collective, fromGraph, bytes);
    if (!row) continue;
    allRight &= std::ranges::all_of(row->outcomes, [](const Outcome& outcome) { return outcome.wrong == 0; });
    if (report != nullptr) report->add(std::move(*row));
  }
  if (report != nullptr) report->endSeries();
  return allRight;
}

}  // namespace

void exportSettings(const Options& options, const Team& team) {
  if (options.blocks > 0) {
    // A floor from the environment would win over the cap.
    for (const char* floor : {"NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS"}) setenv(floor, "1", 1);
    for (const char* cap : {"NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"})
      setenv(cap, std::to_string(options.blocks).c_str(), 1);
  }
  if (options.registering == Registering::plain) setenv("NCCL_LEGACY_CUDA_REGISTER", "1", 1);
  const int hosts = options.hosts;
  if (hosts > team.size()) fail(ncclInvalidArgument, "--hosts {} is more than the {} ranks", hosts, team.size());
  if (hosts > 1) setenv("NCCL_HOSTID", text("bench-{}", team.rank() * hosts / team.size()).c_str(), 1);
}

bool sweep(const Options& options, Team& team, Workspace& workspace, std::span<Library* const> libraries) {
  if (!options.eager && !workspace.isGpu()) fail(ncclInvalidArgument, "--launch graph needs a GPU");
  if (options.onePair && team.size() < 2) fail(ncclInvalidArgument, "--one-pair needs two ranks or more");
  if (options.between && !workspace.isGpu()) fail(ncclInvalidArgument, "--between needs a GPU");
  Setup setup{team.size(), workspace.name()};
  for (const Library* library : libraries) setup.libraries.push_back({library->name(), library->version()});
  const auto report = team.rank() == 0 ? std::make_unique<Report>(options, std::move(setup)) : nullptr;

  Measurer measurer(options, kBatching, team, workspace, libraries);
  bool allRight = true;
  // Eager calls come first: once a communicator has been captured, it orders every later call against graphs, which
  // costs time.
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
