// The settings for sockets and RDMA.
#pragma once

#include "base/settings/row.hpp"

namespace braid {

struct NetworkSettings {};

std::span<const SettingRow> networkRows();

}  // namespace braid
