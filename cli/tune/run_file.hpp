// A run as JSON, with all that the cost model needs to predict it again.
#pragma once

#include "tune/run.hpp"

namespace braid::tune {

std::string toJson(const Run& run);
/// Throws, naming the file and the field, unless the cost model can take all that is in it.
Run readRun(const std::string& path);

}  // namespace braid::tune
