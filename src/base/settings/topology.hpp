// The settings for the machine's topology.
#pragma once

#include "base/settings/row.hpp"

namespace braid {

struct TopologySettings {};

std::span<const SettingRow> topologyRows();

}  // namespace braid
