// Finds variables that look like Braid's but are not in the table.
#pragma once

#include <string>
#include <vector>

namespace braid {

/// A sentence for each BRAID_* variable of the environment that Braid does not know, with the nearest that it does.
std::vector<std::string> misspeltSettings();

}  // namespace braid
