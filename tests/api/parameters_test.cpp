// NCCL's parameter API, and NCCL_NO_CACHE.
#include <filesystem>
#include <fstream>

#include "support/faults.hpp"
#include "support/memory.hpp"

namespace braid::test {
namespace {

ncclParamHandle_t handleOf(const char* key) {
  ncclParamHandle_t handle = nullptr;
  EXPECT_OK(ncclParamBind(&handle, key));
  return handle;
}

std::string parameter(const char* key) {
  const char* value = "";
  int length = 0;
  EXPECT_OK(ncclParamGetParameter(key, &value, &length));
  return {value, static_cast<size_t>(length)};
}

TEST(Parameters, GiveWhatIsInForce) {
  runJob({.ranks = 1}, [](Rank& rank) {
    ncclParamHandle_t bytes = handleOf("NCCL_AGG_CHANNEL_SIZE");
    uint32_t number = 0;
    EXPECT_OK(ncclParamGetU32(bytes, &number));
    EXPECT_EQ(number, 4194304);
    rank.setEnvironment({{"NCCL_AGG_CHANNEL_SIZE", "0x100"},
                         {"NCCL_P2P_DISABLE", "yes"},
                         {"NCCL_AGG_CHANNEL_TIME", "soon"},
                         {"NCCL_ALGO", "Ring"},
                         {"BRAID_SECRET", "1234"}});
    int16_t wide = 0;
    int8_t narrow = 0;
    EXPECT_OK(ncclParamGetI16(bytes, &wide));
    EXPECT_EQ(wide, 256);
    EXPECT_ERROR(ncclParamGetI8(bytes, &narrow), ncclInvalidArgument, "from -128 to 127");
    EXPECT_OK(ncclParamGetI8(handleOf("NCCL_P2P_DISABLE"), &narrow));
    EXPECT_EQ(narrow, 1);
    EXPECT_ERROR(ncclParamGetI8(handleOf("NCCL_ALGO"), &narrow), ncclInvalidArgument, "NCCL_ALGO=Ring does not fit");
    EXPECT_ERROR(ncclParamGetI8(handleOf("NCCL_IB_SL"), &narrow), ncclInvalidArgument, "is unset");
    EXPECT_ERROR(ncclParamGetI16(handleOf("BRAID_SECRET"), &wide), ncclInvalidArgument, "(hidden)");
    EXPECT_EQ(parameter("NCCL_AGG_CHANNEL_TIME"), "2000");
    EXPECT_EQ(parameter("NCCL_PROTO"), "");
    const char* words = nullptr;
    EXPECT_OK(ncclParamGetStr(handleOf("BRAID_SECRET"), &words));
    EXPECT_STREQ(words, "(hidden)");

    int64_t raw = -1;
    int length = 0;
    EXPECT_ERROR(ncclParamGet(handleOf("NCCL_ALGO"), &raw, 4, &length), ncclInvalidArgument, "has 5 bytes");
    EXPECT_EQ(std::pair(raw, length), std::pair(int64_t{-1}, 5));
    EXPECT_OK(ncclParamGet(handleOf("NCCL_ALGO"), &raw, 5, &length));
    EXPECT_STREQ(reinterpret_cast<const char*>(&raw), "Ring");
    EXPECT_OK(ncclParamGet(bytes, &raw, 8, &length));
    EXPECT_EQ(std::pair(raw, length), std::pair(int64_t{256}, 8));
  });
}

TEST(Parameters, BadArgumentsAreRefusedAndSpareTheGroup) {
  runJob({.ranks = 1}, [](Rank&) {
    ncclParamHandle_t handle = nullptr;
    int number = 0;
    EXPECT_OK(ncclGroupStart());
    EXPECT_ERROR(ncclParamBind(&handle, "NCCL_NTHREADS"), ncclInvalidArgument, "'NCCL_NTHREADS' is not a setting");
    EXPECT_ERROR(ncclParamBind(&handle, nullptr), ncclInvalidArgument, "key is NULL");
    EXPECT_ERROR(ncclParamGetI32(handle, &number), ncclInvalidArgument, "ncclParamBind");
    EXPECT_ERROR(ncclParamGetI32(reinterpret_cast<ncclParamHandle_t>(&number), &number), ncclInvalidArgument, "handle");
    EXPECT_ERROR(ncclParamGetI32(handleOf("NCCL_FLUSH_ENABLE"), nullptr), ncclInvalidArgument, "out is NULL");
    EXPECT_OK(ncclGroupEnd());
  });
}

TEST(Parameters, TheDumpHasEveryKeyAndNoSecret) {
  const std::string path = testing::TempDir() + "braid-parameters-" + std::to_string(getpid());
  const Environment environment{{"NCCL_DEBUG", "WARN"}, {"NCCL_DEBUG_FILE", path}, {"BRAID_SECRET", "swordfish"}};
  runJob({.ranks = 1, .environment = environment}, [&](Rank&) {
    ncclParamDumpAll();
    std::string dump;
    std::getline(std::ifstream(path), dump, '\0');
    EXPECT_THAT(dump, testing::Not(testing::HasSubstr("swordfish")));
    const char** keys = nullptr;
    int count = 0;
    ASSERT_OK(ncclParamGetAllParameterKeys(&keys, &count));
    EXPECT_THAT(std::span(keys, count), testing::Contains(testing::StrEq("NCCL_NO_CACHE")));
    for (const char* key : std::span(keys, count))
      EXPECT_THAT(dump, testing::HasSubstr(std::string(key) + "=" + parameter(key) + " ("));
  });
  std::filesystem::remove(path);
}

TEST(Parameters, AResetReadsTheLogsVariablesAgain) {
  const ScratchFile log;
  runConnected({.ranks = 1}, [&](Rank& rank, ncclComm_t comm) {
    rank.setEnvironment({{"NCCL_DEBUG", "WARN"}, {"NCCL_DEBUG_FILE", log.path()}});
    EXPECT_EQ(ncclCommCount(comm, nullptr), ncclInvalidArgument);
    ncclResetDebugInit();
    EXPECT_EQ(ncclCommUserRank(comm, nullptr), ncclInvalidArgument);
  });
  EXPECT_EQ(log.count("ncclCommCount"), 0);
  EXPECT_EQ(log.count("ncclCommUserRank"), 1);
}

TEST(Parameters, AChildReadsTheVariablesAgain) {
  runConnected({.ranks = 2, .environment = {{"NCCL_NO_CACHE", "NCCL_ALGO"}}}, [](Rank& rank, ncclComm_t comm) {
    rank.setEnvironment({{"NCCL_ALGO", rank.rank == 0 ? "Ring" : "Tree"}});
    ncclComm_t child = nullptr;
    EXPECT_NE(ncclCommSplit(comm, 0, 0, &child, nullptr), ncclSuccess);
    EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("NCCL_ALGO differs"));
  });
}

}  // namespace
}  // namespace braid::test
