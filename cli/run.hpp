// `braid run`: a command with Braid in NCCL's place.
#pragma once

#include <string>
#include <vector>

namespace braid::cli {

/// With 0 ranks, replaces this process with the command. Otherwise starts that many, and returns the exit status.
int runCommand(std::vector<std::string> command, int ranks);

}  // namespace braid::cli
