#pragma once

#include <functional>

namespace braid::cli {

/// Forks a process for each rank, which exits with what `body` returns. Signals are passed on to them, and when one
/// fails the others are ended. Returns 0, or the first failure's status as a shell would give it.
int runProcesses(int ranks, const std::function<int(int rank)>& body);

}  // namespace braid::cli
