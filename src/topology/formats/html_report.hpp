// Draws a host's hardware, rings and planned traffic as one HTML page that needs no script and no other file.
#pragma once

#include "topology/search/host_plan.hpp"

namespace braid::topology {

std::string formatHtmlReport(const HostPlan& plan, std::string_view title);

}  // namespace braid::topology
