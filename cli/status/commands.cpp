#include "status/commands.hpp"

namespace braid::cli {

void addStatusCommands(CLI::App& /*app*/) {}

}  // namespace braid::cli
