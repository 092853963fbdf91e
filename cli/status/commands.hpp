// `braid status`.
#pragma once

#include <CLI/CLI.hpp>

namespace braid::cli {

/// They run as callbacks of the parse.
void addStatusCommands(CLI::App& app);

}  // namespace braid::cli
