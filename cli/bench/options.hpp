// What to measure.
#pragma once

#include <nccl.h>

#include <optional>
#include <string>
#include <vector>

#include "algorithm/step.hpp"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace braid::bench {

enum class Registering : uint8_t { none, buffers, windows };

struct Options {
  std::vector<Collective> collectives{Collective::allReduce};  ///< Send stands for a shift around a ring.
  ncclDataType_t type = ncclFloat32;
  uint64_t minBytes = 8;
  uint64_t maxBytes = 64 * kMiB;
  uint64_t factor = 2;
  int group = 1;
  int offset = 0;
  int batches = 7;
  int hosts = 1;
  Registering registering = Registering::none;
  bool inPlace = false;
  bool floor = false;
  bool eager = true;
  bool graph = true;
  std::string json;
  std::string plot;
};

/// The collectives, the type, the sizes and the batches.
void addSweepOptions(CLI::App& app, Options& options);
/// Those, and the rest of the benchmark's.
void addOptions(CLI::App& app, Options& options);
/// For a program with no other options. Returns its exit status if it is to end here.
std::optional<int> parseAlone(const std::string& description, int argc, char** argv, Options& options);
/// Throws if the options contradict each other.
void checkOptions(const Options& options);

/// As on the command line: "all_reduce".
std::string_view optionName(Collective collective);

}  // namespace braid::bench
