#include "topology/commands.hpp"

namespace braid::cli {

void addTopologyCommands(CLI::App& /*app*/) {}

}  // namespace braid::cli
