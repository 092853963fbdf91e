#include "api/config.hpp"

#include <cstring>

#include "api/guard.hpp"

namespace braid::api {
namespace {

constexpr unsigned kConfigMagic = 0xcafebeef;
constexpr unsigned kSimInfoMagic = 0x74685283;

/// Reads a field only if the caller's struct has it: by its size, and by its version, since a newer field can lie in an
/// older struct's padding.
std::optional<int> field(const ncclConfig_t& given, size_t offset, unsigned sinceVersion) {
  if (given.version < sinceVersion || given.size < offset + sizeof(int)) return std::nullopt;
  int value = 0;
  std::memcpy(&value, reinterpret_cast<const std::byte*>(&given) + offset, sizeof value);
  return value == NCCL_CONFIG_UNDEF_INT ? std::nullopt : std::optional(value);
}

}  // namespace

Config readConfig(const ncclConfig_t* given) {
  if (given == nullptr) return {};
  if (given->magic != kConfigMagic) fail(ncclInvalidArgument, "config was not set up with NCCL_CONFIG_INITIALIZER");
  // The other fields are hints about things that Braid does not have.
  const int blocking = field(*given, offsetof(ncclConfig_t, blocking), NCCL_VERSION(2, 14, 0)).value_or(1);
  const auto least = field(*given, offsetof(ncclConfig_t, minCTAs), NCCL_VERSION(2, 17, 0));
  const auto most = field(*given, offsetof(ncclConfig_t, maxCTAs), NCCL_VERSION(2, 17, 0));
  if (blocking != 0 && blocking != 1) fail(ncclInvalidArgument, "config.blocking is {}; it must be 0 or 1", blocking);
  if (least.value_or(1) < 1 || most.value_or(INT_MAX) < least.value_or(1)) {
    fail(ncclInvalidArgument, "config.minCTAs and config.maxCTAs must be positive and in order");
  }
  return {.blocking = blocking == 1, .minChannels = least.value_or(0), .maxChannels = most.value_or(0)};
}

void checkSimInfo(const ncclSimInfo_t* given) {
  if (required(given, "simInfo").magic != kSimInfoMagic ||
      given->size < offsetof(ncclSimInfo_t, estimatedTime) + sizeof(float)) {
    fail(ncclInvalidArgument, "simInfo was not set up with NCCL_SIM_INFO_INITIALIZER");
  }
}

}  // namespace braid::api
