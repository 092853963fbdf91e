#include "bench/report.hpp"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include <cmath>
#include <cstdio>

#include "algorithm/buffers.hpp"
#include "base/element.hpp"
#include "base/error.hpp"
#include "bench/plot.hpp"

namespace braid::bench {
namespace {

double ratio(const Row& row) { return row.outcomes[1].microseconds / row.outcomes[0].microseconds; }

double overFloor(const Row& row) { return row.outcomes[0].microseconds / row.floorMicroseconds; }

/// Shows a progress note in place of the previous one, if standard error is a terminal.
void noteOnTerminal(const std::string& note) {
  if (isatty(STDERR_FILENO) != 0) std::fprintf(stderr, "\r\033[K%s", note.c_str());
}

}  // namespace

void writeNewFile(const std::string& path, const std::string& contents) {
  FILE* file = path == "-" ? stdout : std::fopen(path.c_str(), "wx");
  if (file == nullptr) failErrno(text("create '{}'", path));
  const bool written = std::fputs(contents.c_str(), file) >= 0;
  if ((file == stdout ? std::fflush(file) : std::fclose(file)) != 0 || !written) failErrno(text("write '{}'", path));
}

std::string seriesName(Collective collective, bool fromGraph) {
  return text("{}, {}", optionName(collective), fromGraph ? "replayed from a graph" : "launched one by one");
}

Report::Report(const Options& options, Setup setup) : options_(options), setup_(std::move(setup)) {
  print("# " + title());
  print(text("# Times are the slowest rank's, for {}, by medians of {} batches",
             options.group == 1 ? "one call" : text("a group of {} calls", options.group), options.batches));
}

std::string Report::title() const {
  std::vector<std::string> names;
  names.reserve(setup_.libraries.size());
  for (const auto& library : setup_.libraries) names.push_back(library.name + " " + library.version);
  constexpr std::array kRegistering{"", ", registered", ", in windows", ", plain memory registered"};
  std::string conditions = options_.op != ncclSum ? text(", {}", optionName(options_.op)) : "";
  if (options_.blocks > 0) conditions += text(", at most {} block{}", options_.blocks, options_.blocks == 1 ? "" : "s");
  if (options_.between) conditions += ", between kernels";
  if (options_.onePair) conditions += ", one pair";
  return text("{}: {} ranks on {}{}, {}, {}{}{}", join(names, " against "), setup_.ranks, setup_.device,
              options_.hosts > 1 ? text(" as {} hosts", options_.hosts) : "", kTypes[options_.type].name,
              options_.inPlace ? "in place" : "out of place", kRegistering[indexOf(options_.registering)], conditions);
}

void Report::showProgress(uint64_t bytes) const {
  noteOnTerminal(text("{}: {} of {} ...", series_, formatBytes(bytes), formatBytes(options_.maxBytes)));
}

void Report::print(const std::string& line) const {
  noteOnTerminal("");
  if (options_.json == "-") return;
  std::puts(line.c_str());
  std::fflush(stdout);
}

void Report::beginSeries(Collective collective, bool fromGraph) {
  seriesStart_ = rows_.size();
  series_ = seriesName(collective, fromGraph);
  print("#\n# " + series_);
  std::string heads = text("#{:>11} {:>11} {:>11} {:>11} {:>11} {:>6}", "size (B)", "count", "time (us)", "algbw GB/s",
                           "busbw GB/s", "wrong");
  if (setup_.libraries.size() > 1)
    heads += text(" {:>14} {:>6} {:>7}", setup_.libraries[1].name + " (us)", "wrong", "ratio");
  if (options_.floor) heads += text(" {:>11} {:>10}", "copy (us)", "time/copy");
  if (options_.predict) heads += text(" {:>14}", "predicted (us)");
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
  if (options_.floor) line += text(" {:>11.2f} {:>10.2f}", row.floorMicroseconds, overFloor(row));
  if (options_.predict) line += text(" {:>14.2f}", row.predictedMicroseconds);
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
  Json all{{"ranks", setup_.ranks},        {"device", setup_.device},    {"type", kTypes[options_.type].name},
           {"in_place", options_.inPlace}, {"group", options_.group},    {"op", optionName(options_.op)},
           {"between", options_.between},  {"libraries", Json::array()}, {"rows", Json::array()}};
  if (options_.onePair) all["one_pair"] = true;
  if (options_.blocks > 0) all["blocks"] = options_.blocks;
  for (const auto& library : setup_.libraries)
    all["libraries"].push_back({{"name", library.name}, {"version", library.version}});
  for (const Row& row : rows_) {
    Json entry{{"collective", jsonName(row.collective)},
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
    if (options_.floor) entry["floor"] = {{"time_us", row.floorMicroseconds}, {"ratio", overFloor(row)}};
    if (options_.predict) entry["predicted_us"] = row.predictedMicroseconds;
    all["rows"].push_back(std::move(entry));
  }
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

void Report::finish() const {
  noteOnTerminal("");
  if (!options_.json.empty()) writeNewFile(options_.json, json());
  if (!options_.plot.empty()) writeNewFile(options_.plot, plot(title(), setup_, rows_));
}

}  // namespace braid::bench
