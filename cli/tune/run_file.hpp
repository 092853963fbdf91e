// A run as JSON, with all that the cost model needs to predict it again.
#pragma once

#include "tune/run.hpp"

namespace braid::tune {

std::string toJson(const Run& run);
/// Reads and validates a saved run. Throws, naming the file and the field, for any value that the cost model could not
/// take.
Run readRun(const std::string& path);

}  // namespace braid::tune
