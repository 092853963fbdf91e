// `braid run`: runs a command with Braid preloaded in NCCL's place.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace braid::cli {

struct RunOptions {
  int ranks = 0;
  int gpus = 0;                   ///< How many GPUs to make of one, or 0 to leave them as they are.
  std::optional<bool> startsMps;  ///< If empty, MPS is started for `gpus` where it is installed.
  bool keepsNccl = false;
  bool registersSegments = false;  ///< Whether PyTorch is to register its allocator's segments for zero copy.
  bool prefixesOutput = false;
  bool replacesGloo = false;
  bool disablesCustomAllReduces = false;
};

/// Runs the command, or `ranks` copies of it with the variables that torchrun sets, and returns the exit status. A lone
/// command replaces this process, unless MPS must be ended after it.
int runCommand(std::vector<std::string> command, const RunOptions& options);

}  // namespace braid::cli
