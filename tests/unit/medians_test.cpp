// How the benchmark sums up its batches.
#include "bench/medians.hpp"

#include <gmock/gmock.h>

namespace braid::bench {
namespace {

using Series = std::vector<std::vector<double>>;
using testing::ElementsAre;

TEST(PairedMedians, AreThePlainMediansOnASteadyHost) {
  EXPECT_THAT(pairedMedians(Series{{4, 4, 40, 4, 4}, {6, 60, 6, 6, 6}, {1, 1, 1, 1, 1}}), ElementsAre(4, 6, 1));
}

TEST(PairedMedians, AreEqualForEqualLibrariesWhenTheHostSlowsDownMidway) {
  EXPECT_THAT(pairedMedians(Series{{4, 4, 4, 8, 8}, {4, 4, 8, 8, 8}}), ElementsAre(4, 4));
}

TEST(PairedMedians, StillShowALibraryThatIsSlowerThen) {
  EXPECT_THAT(pairedMedians(Series{{4, 4, 4, 8, 8}, {5, 5, 10, 10, 10}}), ElementsAre(4, 5));
}

}  // namespace
}  // namespace braid::bench
