// How NCCL's InfiniBand variables become UCX's options, and what of them reaches the verbs library.
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <map>
#include <mutex>

#include "rdma/wired_ranks.hpp"

namespace {

/// What UCX has asked of libibverbs, whose functions the next two stand in front of.
struct VerbsCalls {
  std::vector<ibv_ah_attr> paths;    ///< Of each reliable queue pair.
  std::vector<ibv_qp_attr> retries;  ///< Likewise.
  std::vector<unsigned> accesses;    ///< Of each registration that has optional flags.
} verbsCalls;
std::mutex verbsCallsMutex;  ///< UCX makes some of the calls on a thread of its own.

VerbsCalls takeVerbsCalls() {
  const std::scoped_lock lock(verbsCallsMutex);
  return std::exchange(verbsCalls, {});
}

template <class Function>
Function* inVerbs(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* change, int mask) {
  if (const std::scoped_lock lock(verbsCallsMutex); pair->qp_type == IBV_QPT_RC) {
    if ((mask & IBV_QP_AV) != 0) verbsCalls.paths.push_back(change->ah_attr);
    if ((mask & IBV_QP_TIMEOUT) != 0) verbsCalls.retries.push_back(*change);
  }
  return inVerbs<decltype(ibv_modify_qp)>("ibv_modify_qp")(pair, change, mask);
}

extern "C" [[gnu::visibility("default")]] ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* start, size_t bytes,
                                                                   uint64_t address, unsigned access) {
  {
    const std::scoped_lock lock(verbsCallsMutex);
    verbsCalls.accesses.push_back(access);
  }
  return inVerbs<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2")(domain, start, bytes, address, access);
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

namespace braid::test {
namespace {

using testing::Contains;
using testing::IsSupersetOf;
using testing::Key;
using testing::Not;
using testing::Pair;

Ucx::Request requestUnder(const std::map<std::string, std::string>& variables) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  const Settings settings = loadSettings();
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  return {.rdmaPorts = {"rxe0:1"}, .interface = "lo", .overrides = settings.network.ucxOptions};
}

TEST(UcxOptions, AreSpeltAsEachReleaseWants) {
  const Ucx::Request request = requestUnder({{"NCCL_IB_GID_INDEX", "3"},
                                             {"NCCL_IB_TC", "0x6a"},
                                             {"NCCL_IB_SL", "-1"},
                                             {"NCCL_IB_PCI_RELAXED_ORDERING", "1"}});
  using Option = UcxOptions::value_type;
  const Option trafficClass{"IB_TRAFFIC_CLASS", "106"};
  EXPECT_THAT(ucxOptionsFor(request, 14),
              IsSupersetOf<Option>({trafficClass, {"GID_INDEX", "3"}, {"PCI_RELAXED_ORDERING", "on"}}));
  EXPECT_THAT(ucxOptionsFor(request, 16),
              IsSupersetOf<Option>({trafficClass, {"GID_INDEX", "3"}, {"PCI_RELAXED_ORDERING", "try"}}));
  EXPECT_THAT(ucxOptionsFor(request, 17),
              IsSupersetOf<Option>({trafficClass, {"IB_GID_INDEX", "3"}, {"IB_PCI_RELAXED_ORDERING", "try"}}));
  EXPECT_THAT(ucxOptionsFor(request, 17), Not(Contains(Key("IB_SL"))));

  const Ucx::Request range = requestUnder({{"NCCL_IB_ADDR_RANGE", "192.0.2.0/24"}});
  EXPECT_THAT(ucxOptionsFor(range, 17), Not(Contains(Key("IB_ROCE_SUBNETS"))));
  EXPECT_THAT(ucxOptionsFor(range, 18), Contains(Pair("IB_ROCE_SUBNETS", "192.0.2.0/24")));
  EXPECT_THAT(ucxOptionsFor(requestUnder({{"NCCL_IB_ADDR_RANGE", "192.0.2.0/24"}, {"NCCL_IB_GID_INDEX", "1"}}), 18),
              Not(Contains(Key("IB_ROCE_SUBNETS"))));
}

TEST(UcxOptions, TakeTheConfigsTrafficClassWhereNcclsVariablesAreUnset) {
  using Options = decltype(NetworkSettings::ucxOptions);
  const auto optionsWith = [](int trafficClass, Options given) {
    NetworkSettings settings;
    settings.ucxOptions = std::move(given);
    settings.preferTrafficClass(trafficClass);
    return settings.ucxOptions;
  };
  EXPECT_EQ(optionsWith(9, {}), (Options{{"IB_TRAFFIC_CLASS", "9"}, {"IB_SL", "9"}}));
  EXPECT_EQ(optionsWith(9, {{"IB_SL", "2"}}), (Options{{"IB_SL", "2"}, {"IB_TRAFFIC_CLASS", "9"}}));
  EXPECT_EQ(optionsWith(106, {}), (Options{{"IB_TRAFFIC_CLASS", "106"}}));
}

TEST(UcxOptions, LeaveOutTcpUnderEncryption) {
  const auto transportsUnder = [](const char* given) {
    return valueOf(ucxOptionsFor({.rdmaPorts = {"rxe0:1"}, .overrides = {{"TLS", given}}, .mayUseTcp = false}, 13),
                   "TLS");
  };
  EXPECT_EQ(transportsUnder("rc, tcp,\\tcp,tcp:aux,cuda_copy"), "rc,cuda_copy");
  EXPECT_EQ(transportsUnder("all"), "^tcp");
  EXPECT_EQ(transportsUnder("^ud"), "^ud,tcp");
  for (const char* given : {"tcp", "tcp,self", "^ib"}) {
    EXPECT_THAT([&] { transportsUnder(given); }, testing::ThrowsMessage<Error>(testing::HasSubstr("clear text")));
  }
}

class Verbs : public testing::Test {
 protected:
  void SetUp() override {
    if (!hasSoftRoce()) GTEST_SKIP() << "needs scripts/softroce-check";
  }

  static VerbsCalls callsUnder(const std::map<std::string, std::string>& variables) {
    takeVerbsCalls();
    const Ucx::Request request = requestUnder(variables);
    WiredRank first(0, request, {{}, {PeerPath::Kind::ucx}, {}});
    WiredRank second(1, request, {{PeerPath::Kind::ucx}, {}, {}});
    first.connectWith(second);
    const std::vector<std::byte> payload = patternOf(WiredRank::kSlotBytes);
    EXPECT_TRUE(first.send(second, 0, payload) == payload);
    EXPECT_TRUE(second.send(first, 0, payload) == payload);
    VerbsCalls calls = takeVerbsCalls();
    EXPECT_GE(calls.paths.size(), 2);
    EXPECT_GE(calls.retries.size(), 2);
    return calls;
  }
};

TEST_F(Verbs, GetTheClassLevelAddressAndRetriesThatNcclsVariablesName) {
  struct Case {
    int trafficClass, level, gid, timeout, retries;
  };
  // The guest's GID 2 is a second IPv4 address.
  for (const Case& each : {Case{41, 3, 1, 22, 5}, Case{162, 5, 2, 0, 7}, Case{0, 0, 2, 31, 1}}) {
    const VerbsCalls calls = callsUnder({{"NCCL_IB_TC", std::to_string(each.trafficClass)},
                                         {"NCCL_IB_SL", std::to_string(each.level)},
                                         {"NCCL_IB_GID_INDEX", std::to_string(each.gid)},
                                         {"NCCL_IB_TIMEOUT", std::to_string(each.timeout)},
                                         {"NCCL_IB_RETRY_CNT", std::to_string(each.retries)}});
    for (const ibv_ah_attr& path : calls.paths) {
      EXPECT_EQ(path.grh.traffic_class, each.trafficClass);
      EXPECT_EQ(path.sl, each.level);
      EXPECT_EQ(path.grh.sgid_index, each.gid);
    }
    for (const ibv_qp_attr& pair : calls.retries) {
      EXPECT_EQ(pair.timeout, each.timeout);
      EXPECT_EQ(pair.retry_cnt, each.retries);
    }
  }
}

TEST_F(Verbs, GetTheOrderingThatNcclsVariableNames) {
  if (Ucx(requestUnder({})).name() >= "UCX 1.15") GTEST_SKIP() << "this UCX relaxes the order only on mlx5 NICs";
  const auto relaxes = [](const char* value) {
    return std::ranges::any_of(callsUnder({{"NCCL_IB_PCI_RELAXED_ORDERING", value}}).accesses,
                               [](unsigned access) { return (access & IBV_ACCESS_RELAXED_ORDERING) != 0; });
  };
  EXPECT_FALSE(relaxes("0"));
  EXPECT_TRUE(relaxes("1"));
}

TEST_F(Verbs, GetAQueuePairForEachPath) {
  const auto atEachEnd = [](const char* count) {
    return callsUnder({{"NCCL_IB_QPS_PER_CONNECTION", count}}).paths.size() / 2;
  };
  EXPECT_EQ(atEachEnd("1"), 1);
  EXPECT_EQ(atEachEnd("4"), 4);
  EXPECT_GT(atEachEnd("128"), 4);  // Each release of UCX has a limit of its own.
}

}  // namespace
}  // namespace braid::test
