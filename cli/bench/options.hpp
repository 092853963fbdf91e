// The options that say what to measure, which `braid bench`, `braid tune` and braid-bench-mpi share.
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

enum class Registering : uint8_t { none, buffers, windows, plain };

struct Options {
  /// Collective::send means send_recv: each rank sends to the next and receives from the previous.
  /// Under Collective::putSignal it puts to the next, and waits for the previous.
  std::vector<Collective> collectives{Collective::allReduce};
  ncclDataType_t type = ncclFloat32;
  ncclRedOp_t op = ncclSum;
  uint64_t minBytes = 8;
  uint64_t maxBytes = 64 * kMiB;
  uint64_t factor = 2;
  int group = 1;
  int offset = 0;
  int batches = 7;
  int hosts = 1;
  int blocks = 0;  ///< The most that a rank's call may use; 0 leaves that to the library.
  Registering registering = Registering::none;
  bool inPlace = false;
  bool floor = false;
  bool predict = false;
  bool between = false;  ///< Whether a small kernel runs before each call.
  bool onePair = false;  ///< See Work::isOnePair.
  bool eager = true;
  bool graph = true;
  std::string json;
  std::string plot;
};

/// Adds the options for the collectives, the type, the sizes and the batches.
void addSweepOptions(CLI::App& app, Options& options);
/// Adds the sweep options and all the other fields of Options.
void addOptions(CLI::App& app, Options& options);
/// Parses the command line of a program that has no other options. Returns an exit status if the program is to end now,
/// as after --help.
std::optional<int> parseAlone(const std::string& description, int argc, char** argv, Options& options);
/// Throws if the options contradict each other.
void checkOptions(const Options& options);

/// The collective's name on the command line, as in "all_reduce".
std::string_view optionName(Collective collective);
/// The operator's name, on the command line and in JSON.
std::string_view optionName(ncclRedOp_t op);
/// The collective's name in JSON, where programs and stored files rely on "alltoall" and "sendrecv".
std::string_view jsonName(Collective collective);

}  // namespace braid::bench
