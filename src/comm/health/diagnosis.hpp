// Turns the ranks' reports, indexed by rank, into words. It is pure.
#pragma once

#include <optional>

#include "protocol/report.hpp"

namespace braid {

/// The first collective that the ranks differ in, with each version and who made it. Empty if the reports agree.
std::optional<std::string> describeDifferingCall(std::span<const RankReport> reports);

/// For a header that `rank` did not expect, where the reports show no differing collective.
std::string describeUnexpectedData(std::span<const RankReport> reports, int rank, const Fault& fault);

/// What `rank` waits in, and who keeps it waiting.
std::string describeStall(std::span<const RankReport> reports, int rank, const Wait& wait);

}  // namespace braid
