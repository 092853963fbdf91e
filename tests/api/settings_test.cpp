// Environment variables and the log.
#include <filesystem>
#include <fstream>
#include <sstream>

#include "support/memory.hpp"

namespace braid::test {
namespace {

using testing::HasSubstr;
using testing::Not;

/// Sets the variable on rank 1 only, and expects init to fail with `cause` on both ranks.
void expectRefused(const std::string& name, const std::string& value, const std::string& cause) {
  runJob({.ranks = 2}, [&](Rank& rank) {
    const ncclUniqueId id = rank.freshId();
    if (rank.rank == 1) setenv(name.c_str(), value.c_str(), 1);
    ncclComm_t comm = nullptr;
    EXPECT_NE(ncclCommInitRank(&comm, 2, id, rank.rank), ncclSuccess);
    EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(cause));
    rank.barrier();
  });
}

TEST(Settings, ABadValueNamesItsVariableOnEveryRank) {
  expectRefused("NCCL_MAX_CTAS", "8x", "NCCL_MAX_CTAS=8x: expected a number");
  expectRefused("NCCL_MIN_NCHANNELS", "-1", "NCCL_MIN_NCHANNELS=-1");
  expectRefused("BRAID_DEVICE", "tpu", "expected auto, cpu or gpu");
  expectRefused("BRAID_INIT_TIMEOUT", "nan", "BRAID_INIT_TIMEOUT=nan");
  expectRefused("NCCL_DEBUG", "{loud}", "NCCL_DEBUG={loud}");
  expectRefused("NCCL_DEBUG_SUBSYS", "INIT,NOPE", "'NOPE' is none of");
}

TEST(Settings, RanksMustAgreeOnWhatShapesASchedule) {
  expectRefused("NCCL_ALGO", "Ring", "NCCL_ALGO differs between rank 0");
  expectRefused("NCCL_MAX_NCHANNELS", "2", "NCCL_MAX_CTAS differs");
  expectRefused("BRAID_COST_MODEL", "hop_ll=2", "BRAID_COST_MODEL differs between rank 0");
}

TEST(Settings, AListThatLeavesNothingSaysWhatCanRun) {
  runJob({.ranks = 1, .environment = {{"NCCL_ALGO", "NVLS"}}}, [](Rank& rank) {
    ncclComm_t comm = nullptr;
    EXPECT_ERROR(ncclCommInitRank(&comm, 1, rank.freshId(), 0), ncclInvalidUsage,
                 "NCCL_ALGO=NVLS leaves nothing that can run AllReduce here; what can: OneShot, TwoShot, Ring, Tree");
  });
}

class Log : public OnEachDevice {
 protected:
  /// What two ranks log for an init, an all-reduce and a refused call.
  static std::string logOf(Environment environment) {
    std::string folder = std::filesystem::temp_directory_path() / "braid-test-XXXXXX";
    EXPECT_NE(mkdtemp(folder.data()), nullptr);
    environment["NCCL_DEBUG_FILE"] = folder + "/%h.%p.log";
    runConnected({GetParam(), 2, false, environment}, [](Rank& rank, ncclComm_t comm) {
      expectWorking(rank, comm);
      EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
    });
    std::ostringstream all;
    int files = 0;
    for (const auto& file : std::filesystem::directory_iterator(folder)) {
      EXPECT_THAT(file.path().filename().string(), testing::MatchesRegex("[^%]+\\.[0-9]+\\.log"));
      all << std::ifstream(file.path()).rdbuf();
      ++files;
    }
    EXPECT_EQ(files, environment.contains("NCCL_DEBUG") ? 2 : 0);
    std::filesystem::remove_all(folder);
    return all.str();
  }
};
ON_EACH_DEVICE(Log);

TEST_P(Log, InfoShowsTransportsChannelsAndAlgorithms) {
  const std::string log = logOf({{"NCCL_DEBUG", "info"}, {"NCCL_MAX_CTAS", "3"}, {"NCCL_MIN_CTAS", "2"}});
  EXPECT_THAT(log, testing::ContainsRegex("rank 1 reaches 0 through .* memory"));
  EXPECT_THAT(log, HasSubstr("with 2 to "));
  EXPECT_THAT(log, HasSubstr("NCCL INFO AllReduce: OneShot/LL"));
  EXPECT_THAT(log, HasSubstr("NCCL_MAX_CTAS set by environment to 3"));
  EXPECT_THAT(log, Not(HasSubstr("AllReduce(count=5")));
}

TEST_P(Log, LevelsAndSubsystemsSelect) {
  const std::string calls = logOf(
      {{"NCCL_DEBUG", "INFO"}, {"NCCL_DEBUG_SUBSYS", "coll"}, {"NCCL_ALGO", "tree"}, {"NCCL_PROTO", "^LL,ll128"}});
  EXPECT_THAT(calls, HasSubstr("AllReduce(count=5, int32, sum): Tree/Simple"));
  EXPECT_THAT(calls, Not(HasSubstr("reaches")));
  const std::string warnings = logOf({{"NCCL_DEBUG", "WARN"}});
  EXPECT_THAT(warnings, HasSubstr("NCCL WARN ncclGroupEnd: no group is open"));
  EXPECT_THAT(warnings, Not(HasSubstr("reaches")));
  EXPECT_EQ(logOf({}), "");
}

}  // namespace
}  // namespace braid::test
