// Pure functions that turn the ranks' reports, indexed by rank, into the text of an error or a stall warning.
#pragma once

#include <optional>

#include "protocol/report.hpp"

namespace braid {

/// Describes the first collective that the ranks differ in, with each version of it and the ranks that made that
/// version. Empty if the reports agree.
std::optional<std::string> describeDifferingCall(std::span<const RankReport> reports);

/// Describes a slot header that `rank` did not expect, for when the reports show no differing collective.
std::string describeUnexpectedData(std::span<const RankReport> reports, int rank, const Fault& fault);

/// Describes what `rank` is waiting in, and which ranks keep it waiting.
std::string describeStall(std::span<const RankReport> reports, int rank, const Wait& wait);

}  // namespace braid
