// `braid run`: runs a command with Braid preloaded in NCCL's place.
#pragma once

#include <string>
#include <vector>

namespace braid::cli {

/// If `ranks` is 0, replaces this process with the command. Otherwise starts that many copies, with the variables that
/// torchrun sets, and returns the exit status.
int runCommand(std::vector<std::string> command, int ranks);

}  // namespace braid::cli
