#include <array>

#include "base/settings.hpp"

namespace braid {
std::span<const SettingRow> topologyRows() { return {}; }

}  // namespace braid
