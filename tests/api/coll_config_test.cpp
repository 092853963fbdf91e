// The collectives that take an ncclCollConfig_t.
#include <braid.h>
#include <sys/mman.h>

#include <cstring>
#include <filesystem>
#include <fstream>

#include "support/faults.hpp"
#include "support/hosts.hpp"
#include "support/memory.hpp"

namespace braid::test {
namespace {

static_assert(sizeof(ncclCollConfig_t) == 72 && offsetof(ncclCollConfig_t, algSelection) == 40 &&
              offsetof(ncclCollConfig_t, launchCompletionEvent) == 64);

class CollConfig : public OnEachDevice {};
ON_EACH_DEVICE(CollConfig);

ncclCollConfig_t selecting(const char* selection, int fewest = NCCL_CONFIG_UNDEF_INT,
                           int most = NCCL_CONFIG_UNDEF_INT) {
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.algSelection = selection;
  config.minCTAs = fewest;
  config.maxCTAs = most;
  return config;
}

ncclResult_t sumInPlace(const Rank& rank, ncclComm_t comm, const Array<int>& data, const ncclCollConfig_t& config) {
  return ncclAllReduceConfig(data.data(), data.data(), data.size() / sizeof(int), ncclInt, ncclSum, comm, rank.stream,
                             &config);
}

TEST_P(CollConfig, TheCallShowsInTheTrace) {
  const ScratchFile trace;
  runConnected({GetParam(), 2, false, {{"BRAID_TRACE", trace.path()}}}, [](Rank& rank, ncclComm_t comm) {
    const Array<int> data(rank, 24, 1);
    EXPECT_OK(rank.outcome(sumInPlace(rank, comm, data, selecting("Ring")), comm));
  });
  EXPECT_EQ(trace.count("AllReduce(count=24, int32"), 2);
}

/// A file for the plans that a rank logs.
class PlanLog {
 public:
  ~PlanLog() { std::filesystem::remove(path_); }

  [[nodiscard]] Environment with(Environment more) const {
    more.insert({{"NCCL_DEBUG", "COLL"}, {"NCCL_DEBUG_FILE", path_}});
    return more;
  }

  [[nodiscard]] std::string lastLine() const {
    std::ifstream file(path_);
    std::string last;
    for (std::string line; std::getline(file, line);) last = line;
    return last;
  }

 private:
  std::string path_ = testing::TempDir() + "braid-plans-" + std::to_string(getpid());
};

void expectEveryCollective(const Rank& rank, ncclComm_t comm, const ncclCollConfig_t* config) {
  constexpr size_t kCount = 3001;
  const auto blocks = [](std::initializer_list<int> values) {
    std::vector<int> all;
    for (const int value : values) all.insert(all.end(), kCount, value);
    return all;
  };
  const int own = rank.rank;
  const Array<int> input(rank, blocks({own, 10 + own, 20 + own}));
  const Array<int> output(rank, blocks({-1, -1, -1}));
  const auto expect = [&](ncclResult_t result, std::initializer_list<int> values, bool matters = true) {
    EXPECT_OK(rank.outcome(result, comm));
    EXPECT_TRUE(!matters || output.values() == blocks(values)) << testing::PrintToString(std::vector(values));
    output.set(blocks({-1, -1, -1}));
  };
  const void* in = input.data();
  void* out = output.data();
  expect(ncclAllReduceConfig(in, out, kCount, ncclInt, ncclSum, comm, rank.stream, config), {3, -1, -1});
  expect(ncclBroadcastConfig(in, out, kCount, ncclInt, 2, comm, rank.stream, config), {2, -1, -1});
  expect(ncclReduceConfig(in, out, kCount, ncclInt, ncclMax, 1, comm, rank.stream, config), {2, -1, -1}, own == 1);
  expect(ncclAllGatherConfig(in, out, kCount, ncclInt, comm, rank.stream, config), {0, 1, 2});
  expect(ncclReduceScatterConfig(in, out, kCount, ncclInt, ncclSum, comm, rank.stream, config), {30 * own + 3, -1, -1});
  expect(ncclAlltoAllConfig(in, out, kCount, ncclInt, comm, rank.stream, config),
         {10 * own, 10 * own + 1, 10 * own + 2});
  expect(ncclGatherConfig(in, out, kCount, ncclInt, 2, comm, rank.stream, config), {0, 1, 2}, own == 2);
  expect(ncclScatterConfig(in, out, kCount, ncclInt, 1, comm, rank.stream, config), {10 * own + 1, -1, -1});
}

TEST_P(CollConfig, EveryCollectiveTakesOneOnOneHostAndTwo) {
  runJob({.device = GetParam(), .ranks = 3}, [](Rank& rank) {
    for (const char* layout : {"aaa", "aab"}) {
      runWith(rank, onHost(rank, layout, {{"NCCL_MIN_CTAS", "4"}}), [&](ncclComm_t comm) {
        expectEveryCollective(rank, comm, nullptr);
        for (const char* selection : {"", "ring_simple", "tree", "symk", "halving", "^oneshot"}) {
          ncclCollConfig_t config = selecting(selection, 2, 3);
          config.forceAlgSelection = 0;
          expectEveryCollective(rank, comm, &config);
        }
      });
    }
  });
}

TEST_P(CollConfig, ThePlanObeysIt) {
  runJob({.device = GetParam(), .ranks = 2}, [](Rank& rank) {
    const PlanLog log;
    const Array<int> data(rank, 1000, 0);
    const auto expectPlan = [&](ncclComm_t comm, const ncclCollConfig_t& config, const char* pattern) {
      EXPECT_OK(rank.outcome(sumInPlace(rank, comm, data, config), comm));
      EXPECT_THAT(log.lastLine(), testing::ContainsRegex(pattern));
    };
    runWith(rank, log.with({{"NCCL_MIN_CTAS", "4"}, {"NCCL_MAX_CTAS", "4"}}), [&](ncclComm_t comm) {
      expectPlan(comm, selecting("Tree_Simple"), ": Tree/Simple on 4 channels");
      expectPlan(comm, selecting(" ring , nvls", 1, 2), "algSelection=Ring,NVLS .*: Ring/.* on 2 channels");
      expectPlan(comm, selecting("^oneshot", 1000), ": (TwoShot|Ring|Tree)/.* on 4 channels");
      expectPlan(comm, selecting("ring_ll128", 3, 1), "with maxCTAs=1, .*: Ring/LL128 on 1 channels");
      expectPlan(comm, selecting(" ", 0, -5), "sum\\): .* on 4 channels");
    });
    runWith(rank, log.with({{"NCCL_ALGO", "Ring"}}),
            [&](ncclComm_t comm) { expectPlan(comm, selecting("tree"), "algSelection=Tree .*: Ring/"); });
  });
}

TEST_P(CollConfig, AGroupKeepsTheOrderOfPlainAndConfiguredCalls) {
  runConnected({.device = GetParam(), .ranks = 2}, [](Rank& rank, ncclComm_t comm) {
    const Array<int> data(rank, 100, 1);
    const ncclCollConfig_t plain = selecting(nullptr);
    EXPECT_OK(ncclGroupStart());
    for (int call = 0; call < 12; ++call) {
      // The call must have copied all that it needs, since neither of these lasts until the group's end.
      const std::string selection = call % 2 == 0 ? "tree" : "ring";
      EXPECT_OK(sumInPlace(rank, comm, data, call % 5 < 3 ? plain : selecting(selection.c_str())));
    }
    EXPECT_OK(rank.outcome(ncclGroupEnd(), comm));
    EXPECT_THAT(data.values(), testing::Each(1 << 12));
  });
}

TEST_P(CollConfig, AMismatchNamesTheField) {
  runJob({.device = GetParam(), .ranks = 2}, [](Rank& rank) {
    const Array<int> data(rank, 4, 1);
    const auto expectMismatch = [&](const ncclCollConfig_t& first, const ncclCollConfig_t& second, const char* words) {
      ncclComm_t comm = rank.connect();
      EXPECT_ERROR(rank.outcome(sumInPlace(rank, comm, data, rank.rank == 0 ? first : second), comm), ncclInvalidUsage,
                   words);
      rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
    };
    expectMismatch(selecting("", 1, 1), selecting("", 1, 2), "maxCTAs=1; rank 1 AllReduce(count=4, int32, sum) with");
    expectMismatch(selecting(""), selecting("", 2), "sum); rank 1 AllReduce(count=4, int32, sum) with minCTAs=2");
    expectMismatch(selecting("ring"), selecting("tree"),
                   "rank 1 AllReduce(count=4, int32, sum) with algSelection=Tree");
    expectMismatch(selecting("ring_simple"), selecting("ring_ll128"), "algSelection=Ring (Ring/Simple); rank 1");
  });
}

TEST(CollConfigOnCpus, BadOnesAreRefusedAndLeaveTheCommunicatorUsable) {
  runConnected({.ranks = 2, .environment = {{"BRAID_DETERMINISTIC", "1"}}}, [](Rank& rank, ncclComm_t comm) {
    const Array<int> data(rank, 4, 1);
    EXPECT_ERROR(sumInPlace(rank, comm, data, {}), ncclInvalidArgument, "NCCL_COLLCONFIG_INITIALIZER");
    EXPECT_ERROR(sumInPlace(rank, comm, data, selecting("twoshot,rung")), ncclInvalidArgument, "'rung', which is none");
    EXPECT_ERROR(sumInPlace(rank, comm, data, selecting("^")), ncclInvalidArgument, "which is none");
    EXPECT_ERROR(sumInPlace(rank, comm, data, selecting("pat")), ncclInvalidArgument, "no algorithm that Braid has");
    EXPECT_ERROR(sumInPlace(rank, comm, data, selecting("ring")), ncclInvalidArgument, "what can: OneShot, TwoShot");
    EXPECT_ERROR(sumInPlace(rank, comm, data, selecting("nvls")), ncclInvalidArgument, "nothing that can run");
    ncclCollConfig_t config = selecting("rung");
    config.forceAlgSelection = 2;
    EXPECT_ERROR(sumInPlace(rank, comm, data, config), ncclInvalidArgument, "must be 0 or 1");
    config.forceAlgSelection = 0;
    config.launchCompletionEvent = reinterpret_cast<cudaEvent_t>(&config);
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(sumInPlace(rank, comm, data, config));
    EXPECT_ERROR(sumInPlace(rank, comm, data, config), ncclInvalidUsage, "one config.launchCompletionEvent");
    EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);

    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(sumInPlace(rank, comm, data, config));
    EXPECT_OK(braidGroupEndAsync(nullptr));
    EXPECT_THAT(data.values(), testing::Each(2));
  });
}

TEST(CollConfigOnCpus, EverySizeIsReadAndNoFurther) {
  runConnected({.ranks = 1}, [](Rank& rank, ncclComm_t comm) {
    const size_t page = getpagesize();
    auto* pages = static_cast<char*>(mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0));
    ASSERT_EQ(mprotect(pages + page, page, PROT_NONE), 0);
    const Array<int> data(rank, 4, 1);
    for (const size_t size : {40, 64, 72, 200}) {
      ncclCollConfig_t config = selecting("rung");
      config.size = size;
      config.ext = reinterpret_cast<ncclConfigExt_t*>(pages + page);
      std::memset(pages, 0xff, page);
      void* placed = std::memcpy(pages + page - size, &config, std::min(size, sizeof config));
      EXPECT_EQ(sumInPlace(rank, comm, data, *static_cast<ncclCollConfig_t*>(placed)),
                size == 40 ? ncclSuccess : ncclInvalidArgument);
    }
  });
}

}  // namespace
}  // namespace braid::test
