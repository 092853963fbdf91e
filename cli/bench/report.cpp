#include "bench/report.hpp"

#include <nlohmann/json.hpp>

#include <cmath>
#include <cstdio>

#include "base/element.hpp"
#include "base/error.hpp"

namespace braid::bench {
namespace {

/// The share of the larger buffer that crosses a rank's links, as nccl-tests counts it.
double busFactor(Collective collective, int ranks) {
  if (collective == Collective::broadcast || collective == Collective::reduce || collective == Collective::send)
    return 1;
  return (collective == Collective::allReduce ? 2.0 : 1.0) * (ranks - 1) / ranks;
}

double ratio(const Row& row) { return row.outcomes[1].microseconds / row.outcomes[0].microseconds; }

}  // namespace

Report::Report(const Options& options, Setup setup) : options_(options), setup_(std::move(setup)) {
  std::vector<std::string> names;
  names.reserve(setup_.libraries.size());
  for (const auto& library : setup_.libraries) names.push_back(library.name + " " + library.version);
  print(text("# {}: {} ranks on {}, {}, {}", join(names, " against "), setup_.ranks, setup_.device,
             kTypes[options.type].name, options.inPlace ? "in place" : "out of place"));
  print(text("# Times are the slowest rank's, for {}, median of {} batches",
             options.group == 1 ? "one call" : text("a group of {} calls", options.group), options.batches));
}

void Report::print(const std::string& line) const {
  if (options_.json == "-") return;
  std::puts(line.c_str());
  std::fflush(stdout);
}

void Report::beginSeries(Collective collective, bool fromGraph) {
  seriesStart_ = rows_.size();
  print(text("#\n# {}, {}", optionName(collective), fromGraph ? "replayed from a graph" : "launched one by one"));
  std::string heads = text("#{:>11} {:>11} {:>11} {:>11} {:>11} {:>6}", "size (B)", "count", "time (us)", "algbw GB/s",
                           "busbw GB/s", "wrong");
  if (setup_.libraries.size() > 1)
    heads += text(" {:>14} {:>6} {:>7}", setup_.libraries[1].name + " (us)", "wrong", "ratio");
  print(heads);
}

Report::Bandwidths Report::bandwidths(const Row& row, const Outcome& outcome) const {
  const double algorithm = static_cast<double>(row.bytes) * options_.group / outcome.microseconds / 1e3;
  return {algorithm, algorithm * busFactor(row.collective, setup_.ranks)};
}

void Report::add(Row row) {
  const Outcome& own = row.outcomes[0];
  const Bandwidths rates = bandwidths(row, own);
  std::string line = text("{:>12} {:>11} {:>11.2f} {:>11.2f} {:>11.2f} {:>6}", row.bytes, row.count, own.microseconds,
                          rates.algorithm, rates.bus, own.wrong);
  if (row.outcomes.size() > 1)
    line += text(" {:>14.2f} {:>6} {:>7.2f}", row.outcomes[1].microseconds, row.outcomes[1].wrong, ratio(row));
  print(line);
  rows_.push_back(std::move(row));
}

void Report::endSeries() const {
  if (setup_.libraries.size() < 2 || seriesStart_ == rows_.size()) return;
  double logSum = 0;
  double least = HUGE_VAL;
  for (size_t i = seriesStart_; i < rows_.size(); ++i) {
    logSum += std::log(ratio(rows_[i]));
    least = std::min(least, ratio(rows_[i]));
  }
  print(text("# Times as fast as {}: geometric mean {:.2f}, least {:.2f}", setup_.libraries[1].name,
             std::exp(logSum / static_cast<double>(rows_.size() - seriesStart_)), least));
}

std::string Report::json() const {
  using Json = nlohmann::ordered_json;
  Json all{{"ranks", setup_.ranks},        {"device", setup_.device}, {"type", kTypes[options_.type].name},
           {"in_place", options_.inPlace}, {"group", options_.group}, {"libraries", Json::array()},
           {"rows", Json::array()}};
  for (const auto& library : setup_.libraries)
    all["libraries"].push_back({{"name", library.name}, {"version", library.version}});
  for (const Row& row : rows_) {
    Json entry{{"collective", optionName(row.collective)},
               {"launch", row.fromGraph ? "graph" : "eager"},
               {"bytes", row.bytes},
               {"count", row.count}};
    for (const Outcome& outcome : row.outcomes) {
      const Bandwidths rates = bandwidths(row, outcome);
      entry["results"].push_back({{"time_us", outcome.microseconds},
                                  {"algbw_gbps", rates.algorithm},
                                  {"busbw_gbps", rates.bus},
                                  {"wrong", outcome.wrong}});
    }
    if (row.outcomes.size() > 1) entry["ratio"] = ratio(row);
    all["rows"].push_back(std::move(entry));
  }
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

void Report::finish() const {
  if (options_.json.empty()) return;
  const bool toFile = options_.json != "-";
  FILE* file = toFile ? std::fopen(options_.json.c_str(), "wx") : stdout;
  if (file == nullptr) failErrno(text("create '{}'", options_.json));
  const bool written = std::fputs(json().c_str(), file) >= 0;
  if ((toFile ? std::fclose(file) : std::fflush(file)) != 0 || !written) failErrno("write the JSON");
}

}  // namespace braid::bench
