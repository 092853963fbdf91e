// `braid topo`, `braid plan` and `braid doctor`.
#pragma once

#include <CLI/CLI.hpp>

namespace braid::cli {

/// They run as callbacks of the parse.
void addTopologyCommands(CLI::App& app);

}  // namespace braid::cli
