// A driver refuses an entry point of a newer version than its own, so Braid must ask for each by the version that it
// uses.
#include <gmock/gmock.h>

#include "driver/table.hpp"

namespace {

int driverVersion = 0;

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): the linker's name.
extern "C" cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* /*name*/, void** function, unsigned version,
                                                               unsigned long long /*flags*/,
                                                               cudaDriverEntryPointQueryResult* found) {
  const bool isKnown = static_cast<int>(version) <= driverVersion;
  *function = isKnown ? &driverVersion : nullptr;
  *found = isKnown ? cudaDriverEntryPointSuccess : cudaDriverEntryPointVersionNotSufficent;
  return isKnown ? cudaSuccess : cudaErrorInvalidValue;
}

namespace braid::gpu {
namespace {

TEST(EntryPoints, TheOldestDriverThatTheManualNamesHasAllThatAreRequired) {
  driverVersion = 12010;
  const Driver table = loadDriver();
  EXPECT_EQ(table.lookupResult, cudaSuccess);
  EXPECT_STREQ(table.missingFunction, nullptr);
  EXPECT_NE(table.cuStreamWaitValue32, nullptr);
  EXPECT_EQ(table.cuCtxGetDevResource, nullptr);
  EXPECT_NE(table.cuMulticastCreate, nullptr);
}

TEST(EntryPoints, ANewerDriverGivesTheOptionalOnesToo) {
  driverVersion = 12040;
  const Driver table = loadDriver();
  EXPECT_NE(table.cuCtxGetDevResource, nullptr);
  EXPECT_NE(table.cuMulticastCreate, nullptr);
}

TEST(EntryPoints, TheFirstThatAnOlderDriverLacksIsNamed) {
  driverVersion = 11080;
  EXPECT_STREQ(loadDriver().missingFunction, "cuCtxGetId");
}

}  // namespace
}  // namespace braid::gpu
