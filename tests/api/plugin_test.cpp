// How a network plugin is found, chosen and passed over. tests/plugin runs the other suites over one.
#include "support/faults.hpp"
#include "support/operation.hpp"

namespace braid::test {
namespace {

using testing::HasSubstr;

/// Runs ranks on the hosts of `layout`, and returns their log. Without a body they check a small and a large sum.
std::string logOf(std::string_view layout, const std::function<Environment(const Rank&)>& settings,
                  const std::function<void(Rank&)>& body = {}) {
  const ScratchFile log;
  runJob({.ranks = static_cast<int>(layout.size())}, [&](Rank& rank) {
    Environment environment = settings(rank);
    environment.insert({{"NCCL_DEBUG", "INFO"}, {"NCCL_DEBUG_SUBSYS", "NET"}, {"NCCL_DEBUG_FILE", log.path()}});
    rank.setEnvironment(onHost(rank, layout, environment));
    if (body) return body(rank);
    ncclComm_t comm = rank.connect();
    expectWorking(rank, comm);
    const Memory buffer(rank, 4 << 20);
    EXPECT_OK(sumFloats(rank, comm, buffer, 1 << 20));
    EXPECT_OK(ncclCommDestroy(comm));
  });
  return log.contents();
}

std::string logOf(std::string_view layout, const Environment& settings, const std::function<void(Rank&)>& body = {}) {
  return logOf(layout, [&](const Rank&) { return settings; }, body);
}

Environment strict(const std::string& quirks = "", Environment more = {}) {
  more.insert({{"NCCL_NET_PLUGIN", strictPlugin(12)}, {"BRAID_TEST_PLUGIN", quirks}});
  return more;
}

/// A body in which a large sum must fail on every rank, with `cause` in its error.
auto expectFailure(ncclResult_t code, const std::string& cause) {
  return [=](Rank& rank) {
    ncclComm_t comm = rank.connect();
    const Memory buffer(rank, 16 << 20);
    const ncclResult_t result = sumFloats(rank, comm, buffer, 4 << 20);
    EXPECT_THAT(result, testing::AnyOf(code, ncclRemoteError));
    EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(cause));
    rank.barrier();
    EXPECT_OK(ncclCommAbort(comm));
  };
}

TEST(Plugin, TheFirstThatWorksIsTaken) {
  const std::string list = "absent, " + strictPlugin(7) + "," + strictPlugin(9) + "," + strictPlugin(11);
  const std::string log = logOf("ab", {{"NCCL_NET_PLUGIN", list}});
  EXPECT_THAT(log, HasSubstr("absent or libnccl-net-absent.so was not found"));
  EXPECT_THAT(log, HasSubstr("has no ncclNetPlugin_v8 to _v12"));
  EXPECT_THAT(log, HasSubstr("rank 0 reaches 1 through the plugin Strict (ABI v9)"));
}

TEST(Plugin, NcclNetChoosesByThePluginsOwnName) {
  EXPECT_THAT(logOf("ab", strict("", {{"NCCL_NET", "sTRICT"}})), HasSubstr("through the plugin Strict"));
  for (const Environment& without : {strict("", {{"NCCL_NET", "Socket"}}), Environment{{"NCCL_NET_PLUGIN", "NONE"}}}) {
    EXPECT_THAT(logOf("ab", without), testing::AllOf(HasSubstr("through TCP"), testing::Not(HasSubstr("plugin"))));
  }
}

TEST(Plugin, NcclNetTakesTheNameThatItHasOnceStarted) {
  EXPECT_THAT(logOf("ab", strict("renames", {{"NCCL_NET", "IBext_v12"}})), HasSubstr("through the plugin IBext_v12"));
}

TEST(Plugin, ItSeesAConfigurationFilesVariablesAsItIsLoaded) {
  const ScratchFile file;
  std::ofstream(file.path()) << "BRAID_TEST_PLUGIN=renames\n";
  EXPECT_THAT(logOf("ab", {{"NCCL_NET_PLUGIN", strictPlugin(12)}, {"NCCL_CONF_FILE", file.path()}}),
              HasSubstr("through the plugin IBext_v12"));
}

TEST(Plugin, OneThatIsUnfitIsPassedOverWithItsCause) {
  const std::map<std::string, std::string> causes{{"fails-init", "cannot start: no fabric manager answers"},
                                                  {"no-device", "has no device"},
                                                  {"needs-context", "there is no CUDA context"},
                                                  {"offloads", "needs code of its own in the GPU's kernels"}};
  for (const auto& [quirk, cause] : causes) {
    const std::string log = logOf("ab", strict(quirk));
    EXPECT_THAT(log, testing::ContainsRegex("WARN.*" + cause + ".*own transports are used"));
    EXPECT_THAT(log, HasSubstr("through TCP"));
  }
}

TEST(Plugin, AMissingOneThatNcclNetNamesEndsOnlyAJobOnSeveralHosts) {
  const Environment named = strict("", {{"NCCL_NET", "gIB"}});
  EXPECT_THAT(logOf("aa", named), HasSubstr("NCCL_NET=gIB is ignored on one host"));
  logOf("ab", named, [](Rank& rank) {
    ncclComm_t comm = nullptr;
    EXPECT_NE(ncclCommInitRank(&comm, rank.size, rank.freshId(), rank.rank), ncclSuccess);
    EXPECT_THAT(ncclGetLastError(nullptr), testing::AllOf(HasSubstr("NCCL_NET=gIB"), HasSubstr("calls itself Strict")));
  });
}

TEST(Plugin, ARankWithoutItSlowsOnlyItsOwnLinks) {
  const std::string log = logOf("abc", [](const Rank& rank) { return strict(rank.rank == 1 ? "no-device" : ""); });
  EXPECT_THAT(log, HasSubstr("rank 0 reaches 2 through the plugin"));
  EXPECT_THAT(log, HasSubstr("rank 0 reaches 1 through TCP"));
  EXPECT_THAT(log, testing::ContainsRegex("rank 1 .*lacks the network plugin Strict"));
}

TEST(Plugin, ARankWithoutItTakesTheProtocolThatItSets) {
  const std::string log = logOf("ab", [](const Rank& rank) {
    return rank.rank == 0 ? Environment{{"BRAID_ALWAYS_PROXY", "1"}}
                          : strict("sets-protocol", {{"BRAID_ALWAYS_PROXY", "1"}});
  });
  EXPECT_THAT(log, HasSubstr("rank 0 reaches 1 through TCP"));
}

TEST(Plugin, TheConfigGivesANameAndATrafficClass) {
  for (const char* name : {"Strict", "Socket", "IB"}) {
    const std::string log = logOf("ab", strict(), [&](Rank& rank) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.netName = name;
      config.trafficClass = 96;
      ncclComm_t comm = nullptr;
      ASSERT_OK(ncclCommInitRankConfig(&comm, rank.size, rank.freshId(), rank.rank, &config));
      expectWorking(rank, comm);
      EXPECT_OK(ncclCommDestroy(comm));
    });
    EXPECT_THAT(log, HasSubstr(name == std::string("Strict") ? "traffic class 96" : "through TCP"));
  }
}

TEST(Plugin, VariablesThatItSetsAreObeyed) {
  const ScratchFile topology;
  const ScratchFile dump;
  std::ofstream(topology.path()) << R"(<system version="1"><cpu numaid="0"><pci busid="0000:1a:00.0" class="0x060400">
      <pci busid="0000:1c:00.0" class="0x020000"/></pci></cpu></system>)";
  const std::string log = logOf("ab", strict("sets-protocol", {{"BRAID_TEST_PLUGIN_TOPOLOGY", topology.path()},
                                                               {"NCCL_TOPO_DUMP_FILE", dump.path()},
                                                               {"BRAID_ALWAYS_PROXY", "1"},
                                                               {"NCCL_DEBUG_SUBSYS", "TUNING,COLL"}}));
  EXPECT_THAT(log, testing::AllOf(HasSubstr("Simple"), testing::Not(testing::ContainsRegex("AllReduce.* LL"))));
  // The plugin's NICs take the place of the machine's, below the file's switch.
  EXPECT_THAT(dump.contents(),
              testing::ContainsRegex("0000:1a:00.0.*0000:1c:00.0.*name=\"strict0\".*speed=\"200000\""));
  EXPECT_THAT(dump.contents(), testing::AllOf(HasSubstr("strict1"), testing::Not(HasSubstr("name=\"lo\""))));
}

TEST(Plugin, ChannelsSpreadOverItsNics) {
  const std::string log = logOf("ab", strict("", {{"NCCL_MIN_CTAS", "2"}, {"NCCL_ALGO", "Ring"}}));
  EXPECT_THAT(log, testing::AllOf(HasSubstr("connection on device 0"), HasSubstr("connection on device 1")));
}

TEST(Plugin, ADestroyLeavesNoRequestOpen) {
  // A rank waits only briefly for its peers to end their streams, which a loaded machine can exceed.
  bool wasClean = false;
  for (int tries = 0; tries < 3 && !wasClean; ++tries) {
    wasClean = logOf("abc", strict()).find("requests open") == std::string::npos;
  }
  EXPECT_TRUE(wasClean);
  const std::string afterDeath = logOf("ab", strict(), [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    expectWorking(rank, comm);
    rank.barrier();
    if (rank.rank == 1) Rank::die();
    const Memory buffer(rank, sizeof(float));
    EXPECT_EQ(sumFloats(rank, comm, buffer, 1), ncclRemoteError);
    EXPECT_OK(ncclCommAbort(comm));
  });
  EXPECT_THAT(afterDeath, HasSubstr("requests open"));
}

TEST(Plugin, AnErrorOfAPeerThatHasGoneFailsNoOtherLink) {
  const auto sendAfterAnExit = [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    const pid_t leaver = processesOf(rank, comm)[2];
    expectWorking(rank, comm);
    rank.barrier();
    if (rank.rank == 2) std::exit(0);
    EXPECT_TRUE(becomesTrue([&] { return kill(leaver, 0) != 0; }));
    usleep(1'300'000);  // Longer than a plugin's error waits to be explained.
    const Array<int32_t> value(rank, 1, rank.rank == 0 ? 7 : 0);
    EXPECT_OK(rank.rank == 0 ? ncclSend(value.data(), 1, ncclInt32, 1, comm, nullptr)
                             : ncclRecv(value.data(), 1, ncclInt32, 0, comm, nullptr));
    EXPECT_THAT(value.values(), testing::ElementsAre(7));
    EXPECT_OK(ncclCommDestroy(comm));
  };
  // There is no stray error if both survivors hear of the exit before they test a request to that rank.
  const auto hasStrayError = testing::ContainsRegex("a peer that has gone: .*some write has failed");
  std::string log;
  for (int tries = 0; tries < 8 && !testing::Value(log, hasStrayError); ++tries)
    log = logOf("abc", strict("shares-errors"), sendAfterAnExit);
  EXPECT_THAT(log, hasStrayError);
}

TEST(Plugin, OneThatStartsAfterAnotherCommunicatorStillDeliversAtExit) {
  logOf("ab", strict("", {{"BRAID_ALWAYS_PROXY", "1"}}), [](Rank& rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.netName = "Socket";
    ncclComm_t overTcp = nullptr;
    ASSERT_OK(ncclCommInitRankConfig(&overTcp, rank.size, rank.freshId(), rank.rank, &config));
    ncclComm_t comm = rank.connect();
    const Array<int32_t> values(rank, 100'000, rank.rank);
    if (rank.rank == 1) {
      EXPECT_OK(ncclSend(values.data(), 100'000, ncclInt32, 0, comm, nullptr));
      std::exit(0);
    }
    EXPECT_OK(ncclRecv(values.data(), 100'000, ncclInt32, 1, comm, nullptr));
    EXPECT_THAT(values.values(), testing::Each(1));
    for (ncclComm_t each : {comm, overTcp}) EXPECT_OK(ncclCommDestroy(each));
  });
}

TEST(Plugin, ItsErrorsReachEveryRankWithItsOwnWords) {
  const auto onFirst = [](const std::string& quirk) {
    return [quirk](const Rank& rank) { return strict(rank.rank == 0 ? quirk : ""); };
  };
  logOf("ab", onFirst("breaks"), expectFailure(ncclSystemError, "Strict cannot send: the cable has melted"));
  logOf("ab", onFirst("locks-nothing"), expectFailure(ncclSystemError, "(see ulimit -l): the limit on locked memory"));
  logOf("ab", onFirst("tiny"), expectFailure(ncclSystemError, "takes at most 16 KiB at once on strict0"));
}

TEST(Plugin, AConnectionThatIsNeverMadeIsNamed) {
  const std::string log =
      logOf("ab", strict("never-connects", {{"BRAID_PEER_TIMEOUT", "1"}, {"BRAID_TIMEOUT", "2"}}), [](Rank& rank) {
        ncclComm_t comm = rank.connect();
        const Memory buffer(rank, sizeof(float));
        EXPECT_NE(sumFloats(rank, comm, buffer, 1), ncclSuccess);
        EXPECT_OK(ncclCommAbort(comm));
      });
  EXPECT_THAT(log, HasSubstr("has asked the network plugin Strict for over 1 s to connect it with rank"));
}

}  // namespace
}  // namespace braid::test
