#include <array>

#include "base/settings.hpp"

namespace braid {
std::span<const SettingRow> networkRows() { return {}; }

}  // namespace braid
