// Which settings reach UCX, and what a job says when it falls to TCP. Most tests describe made-up RDMA ports; those
// that need real verbs run under scripts/softroce-check.
#include <fcntl.h>

#include "support/faults.hpp"
#include "support/operation.hpp"

namespace braid::test {
namespace {

class Rdma : public testing::Test {
 protected:
  /// A rank's settings, beyond those of its host.
  using Settings = std::function<Environment(int rank)>;

  void SetUp() override {
    if (!hasUcx()) GTEST_SKIP() << "this build has no UCX";
    ASSERT_NE(mkdtemp(root.data()), nullptr);
  }
  void TearDown() override { std::filesystem::remove_all(root); }

  void makeUpPort(const std::string& device, const char* state) const {
    const auto folder = std::filesystem::path(root) / "sys/class/infiniband" / device / "ports/1";
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "state") << state << '\n';
  }

  /// Runs two communicators one after the other, and collects all that the ranks print.
  void run(const std::string& layout, const Settings& settingsOf) {
    std::filesystem::resize_file(printed.path(), 0);
    runJob({.ranks = static_cast<int>(layout.size())}, [&](Rank& rank) {
      Environment environment = settingsOf(rank.rank);
      environment.insert({{"NCCL_IB_DISABLE", "0"}, {"BRAID_SYSTEM_ROOT", root}});
      const int file = open(printed.path().c_str(), O_WRONLY | O_APPEND);
      const int output = dup(STDOUT_FILENO);
      for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(file, stream);
      for (int round = 0; round < 2; ++round) {
        runWith(rank, onHost(rank, layout, environment), [&](ncclComm_t comm) {
          expectWorking(rank, comm);
          rank.barrier();
        });
      }
      std::fflush(nullptr);
      for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(output, stream);
    });
  }
  void run(const std::string& layout, const Environment& environment) {
    run(layout, [&](int) { return environment; });
  }

  void expectPrinted(int times, std::string_view words) const {
    EXPECT_EQ(printed.count(words), times) << '"' << words << "\" in:\n" << printed.contents();
  }

  void expectRefusal(Environment environment, ncclResult_t code, const char* cause) const {
    environment.emplace("BRAID_SYSTEM_ROOT", root);
    runJob({.ranks = 2}, [&](Rank& rank) {
      rank.setEnvironment(onHost(rank, "ab", environment));
      ncclComm_t comm = nullptr;
      const ncclResult_t result = ncclCommInitRank(&comm, rank.size, rank.freshId(), rank.rank);
      EXPECT_THAT(result, testing::AnyOf(code, ncclRemoteError));
      EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr(cause));
    });
  }

  std::string root = std::filesystem::temp_directory_path() / "braid-test-XXXXXX";
  const ScratchFile printed;
};

TEST_F(Rdma, MpisVariablesCountOnlyIfUcxIsAskedForByName) {
  Environment environment{
      {"NCCL_NET", "IB"}, {"NCCL_DEBUG", "INFO"}, {"UCX_TLS", "self"}, {"UCX_NET_DEVICES", "none0"}};
  run("ab", environment);
  expectPrinted(4, "opening UCX with TLS=tcp NET_DEVICES=lo\n");
  expectPrinted(4, "UCX_TLS=self is left to MPI and ignored; BRAID_UCX_TLS");
  expectPrinted(4, "UCX_NET_DEVICES=none0 is left to MPI and ignored; BRAID_UCX_NET_DEVICES");

  environment = {{"NCCL_NET", "UCX"}, {"NCCL_DEBUG", "INFO"}, {"UCX_TLS", "tcp,self"}};
  run("ab", environment);
  expectPrinted(4, "opening UCX with TLS=tcp,self ");
  expectPrinted(0, "left to MPI");

  environment.insert({{"BRAID_UCX_TLS", "self,tcp"}, {"BRAID_UCX_RNDV_THRESH", "4k"}});
  run("ab", environment);
  expectPrinted(4, "opening UCX with TLS=self,tcp NET_DEVICES=lo RNDV_THRESH=4k\n");
}

TEST_F(Rdma, ABadOverrideIsRefusedByName) {
  expectRefusal({{"NCCL_NET", "UCX"}, {"BRAID_UCX_RNDV_SCHEME", "fastest"}}, ncclSystemError, "RNDV_SCHEME=fastest");
}

TEST_F(Rdma, NothingIsPrintedWhereTcpIsNoSurprise) {
  run("ab", {{"NCCL_NET", "UCX"}, {"NCCL_IB_TC", "106"}, {"NCCL_IB_TIMEOUT", "22"}});
  expectPrinted(0, "\n");
  makeUpPort("fake_0", "4: ACTIVE");
  for (const Environment& environment : {Environment{{"NCCL_NET", "Socket"}}, Environment{{"NCCL_IB_DISABLE", "1"}}}) {
    run("ab", environment);
    expectPrinted(0, "\n");
  }
}

TEST_F(Rdma, EachHostThatFallsToTcpSaysWhyInOneLine) {
  const auto expectLine = [&](const Environment& environment, std::string_view words) {
    run("aab", environment);
    expectPrinted(2, "uses TCP instead of RDMA");
    expectPrinted(2, words);
  };
  expectLine({{"NCCL_NET", "IB"}}, "NCCL_NET=IB finds no RDMA port");
  makeUpPort("fake_0", "1: DOWN");
  expectLine({}, "its RDMA ports (fake_0:1) are down; bring one up");
  makeUpPort("fake_1", "4: ACTIVE");
  expectLine({{"NCCL_IB_HCA", "mlx5"}}, "NCCL_IB_HCA=mlx5 allows none of its active RDMA ports; name one of fake_1:1");
  expectLine({{"BRAID_UCX_TLS", "tcp"}}, "leave out fake_1:1; unset BRAID_UCX_TLS");
  expectLine({{"NCCL_IB_PKEY", "3"}}, "fake_1:1 has no partition key at NCCL_IB_PKEY=3");
  // What some clouds set for MPI must not pass for RDMA.
  expectLine({{"UCX_TLS", "tcp"}, {"UCX_NET_DEVICES", "lo"}}, "it cannot use fake_1:1: ");
}

TEST_F(Rdma, TheGidIndexCountsOnlyOnRoce) {
  makeUpPort("fake_0", "4: ACTIVE");
  for (const std::string_view layer : {"Ethernet", "InfiniBand"}) {
    std::ofstream(root + "/sys/class/infiniband/fake_0/ports/1/link_layer") << layer << '\n';
    run("ab", {{"NCCL_IB_GID_INDEX", "3"}, {"NCCL_DEBUG", "INFO"}});
    expectPrinted(layer == "InfiniBand" ? 4 : 0, "NCCL_IB_GID_INDEX=3 is ignored on InfiniBand");
  }
}

class SoftRoce : public Rdma {
 protected:
  void SetUp() override {
    Rdma::SetUp();
    if (getenv("BRAID_TEST_RDMA") == nullptr) GTEST_SKIP() << "needs scripts/softroce-check";
    std::filesystem::create_directory_symlink("/sys", root + "/sys");
  }
};

TEST_F(SoftRoce, IsTakenUnaskedUnderACloudsSettings) {
  const Environment cloud{{"UCX_TLS", "tcp"},         {"UCX_NET_DEVICES", "lo"}, {"NCCL_IB_HCA", "=rxe0:1"},
                          {"NCCL_IB_TC", "41"},       {"NCCL_IB_SL", "0"},       {"NCCL_IB_TIMEOUT", "22"},
                          {"NCCL_IB_GID_INDEX", "1"}, {"NCCL_DEBUG", "INFO"},    {"NCCL_IB_QPS_PER_CONNECTION", "4"}};
  run("ab", cloud);
  expectPrinted(4, " on rxe0:1\n");
  expectPrinted(4, "IB_TRAFFIC_CLASS=41");
  expectPrinted(0, "WARN");
}

TEST_F(SoftRoce, OneRankWithoutItSlowsOnlyItsOwnLinks) {
  run("abc", [](int rank) { return Environment{{"NCCL_DEBUG", "INFO"}, {"NCCL_IB_DISABLE", rank == 2 ? "1" : "0"}}; });
  expectPrinted(2, "rank 0 reaches 1 through UCX");
  expectPrinted(2, "rank 0 reaches 2 through TCP");
  expectPrinted(1, "uses TCP while other ranks have RDMA, since it sets NCCL_IB_DISABLE=1");

  const auto plan = [&] {
    const std::string all = printed.contents();
    const size_t start = all.find("AllReduce: ");
    return all.substr(start, all.find('\n', start) - start);
  };
  const std::string mixed = plan();
  run("abc", {{"NCCL_DEBUG", "INFO"}});
  EXPECT_EQ(plan(), mixed);
  run("abc", {{"NCCL_DEBUG", "INFO"}, {"NCCL_NET", "Socket"}});
  EXPECT_NE(plan(), mixed);
}

}  // namespace
}  // namespace braid::test
