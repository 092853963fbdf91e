// Any library with NCCL's ABI, opened by its path, with one communicator over the team.
#pragma once

#include "bench/sweep.hpp"

namespace braid::bench {

/// The Braid that was built or installed with this program.
std::string ownLibraryPath();

std::unique_ptr<Library> openNcclLibrary(const std::string& path, Team& team, bool onGpu);

}  // namespace braid::bench
