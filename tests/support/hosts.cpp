#include "support/hosts.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace braid::test {
namespace {

/// Whether `body` returns true in a child process.
bool holdsInChild(const std::function<bool()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) _exit(body() ? 0 : 1);
  int status = 1;
  waitpid(child, &status, 0);
  return status == 0;
}

bool leaveThisNetwork() {
  if (unshare(CLONE_NEWNET) == 0) return true;
  const std::string user = "0 " + std::to_string(getuid()) + " 1";
  const std::string group = "0 " + std::to_string(getgid()) + " 1";
  if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) return false;
  const auto put = [](const char* path, const std::string& line) {
    return bool(std::ofstream(path) << line << std::flush);
  };
  return put("/proc/self/setgroups", "deny") && put("/proc/self/uid_map", user) && put("/proc/self/gid_map", group);
}

bool runBatch(const std::string& program, const std::string& lines) {
  // NOLINTNEXTLINE(bugprone-command-processor): the command is fixed.
  FILE* input = popen(("PATH=$PATH:/usr/sbin:/sbin " + program + " -batch -").c_str(), "w");
  if (input == nullptr) return false;
  std::fputs(lines.c_str(), input);
  return pclose(input) == 0;
}

bool runIp(const std::string& lines) { return runBatch("ip", lines); }

int currentNamespace() { return open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC); }

/// scripts/softroce-check sets this, in a guest whose RDMA device leads nowhere else.
bool isInRdmaGuest() { return std::getenv("BRAID_TEST_RDMA") != nullptr; }

constexpr const char* kMakeBridge = "link add name hub type bridge mcast_snooping 0\nlink set dev hub up\n";

}  // namespace

bool hasUcx() {
#if __has_include(<ucp/api/ucp.h>)
  return true;
#else
  return false;
#endif
}

std::string strictPlugin(int version) { return builtLibrary("nccl-net-strict" + std::to_string(version)); }

std::string pluginUnderTest() {
  const char* library = std::getenv("BRAID_TEST_NET_PLUGIN");
  return library != nullptr ? library : "";
}

Environment onHost(const Rank& rank, std::string_view layout, Environment more) {
  more["NCCL_HOSTID"] = layout[rank.rank];
  more.emplace("NCCL_SOCKET_IFNAME", "lo");
  if (const auto net = more.find("NCCL_NET"); net != more.end() && net->second == "mixed") {
    net->second = layout[rank.rank] == std::ranges::max(layout) ? "Socket" : "UCX";
  }
  if (!pluginUnderTest().empty() && (!more.contains("NCCL_NET") || more["NCCL_NET"] == "Socket"))
    more["NCCL_NET"] = "plugin";
  if (const auto net = more.find("NCCL_NET"); net != more.end() && net->second == "plugin") {
    const bool isStrict = pluginUnderTest().empty() || pluginUnderTest().find("strict") != std::string::npos;
    const char* name = isStrict ? "Strict" : std::getenv("BRAID_TEST_NET");
    // With the plugin's name given, a rank cannot fall back to TCP unnoticed.
    if (name == nullptr) throw std::runtime_error("set BRAID_TEST_NET to the name that the plugin gives itself");
    net->second = name;
    more["NCCL_NET_PLUGIN"] = pluginUnderTest().empty() ? strictPlugin(12) : pluginUnderTest();
  }
  more.emplace("NCCL_NET_PLUGIN", "none");
  const bool asksForUcx = more.contains("NCCL_NET") && more["NCCL_NET"] == "UCX";
  if (!asksForUcx || !isInRdmaGuest()) more.emplace("NCCL_IB_DISABLE", "1");
  if (const auto net = more.find("NCCL_NET"); net != more.end() && net->second == "TLS") {
    net->second = "Socket";
    more["BRAID_ENCRYPTION_KEY"] = kTestKey;
  }
  return more;
}

void runWith(Rank& rank, const Environment& environment, const std::function<void(ncclComm_t)>& body) {
  if (testing::Test::HasFailure()) Rank::die();
  SCOPED_TRACE(testing::PrintToString(environment));
  rank.setEnvironment(environment);
  ncclComm_t comm = rank.connect();
  body(comm);
  EXPECT_OK(testing::Test::HasFailure() ? ncclCommAbort(comm) : ncclCommDestroy(comm));
}

void Lab::run(const std::function<void(Lab&)>& body) {
  if (!holdsInChild([] {
        return leaveThisNetwork() && runIp(kMakeBridge + std::string("link add name end0 type veth peer name end1\n"));
      })) {
    GTEST_SKIP() << "needs ip(8), bridges, and the right to make a network namespace, if only in a user namespace";
  }
  runJob({.ranks = 1}, [&](Rank&) {
    ASSERT_TRUE(leaveThisNetwork() && runIp(kMakeBridge));
    Lab lab;
    body(lab);
  });
}

Lab::Lab() : hub_(currentNamespace()) {}

void Lab::addHost(const std::string& before, const std::string& after) {
  const std::string port = "port" + std::to_string(hosts_.size());
  const std::string hub = "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(hub_);
  ASSERT_EQ(unshare(CLONE_NEWNET), 0);
  hosts_.push_back(currentNamespace());
  ASSERT_TRUE(runIp("link set lo up\n" + before + "link add eth0 type veth peer name " + port + " netns " + hub +
                    "\nlink set eth0 addrgenmode none\nlink set eth0 up\n" + after));
  ASSERT_EQ(setns(hub_, CLONE_NEWNET), 0);
  ASSERT_TRUE(runIp("link set " + port + " master hub up\n"));
}

void Lab::enter(int host) const {
  if (setns(hosts_.at(host), CLONE_NEWNET) != 0) throw std::runtime_error("cannot enter a host's namespace");
}

void Lab::switchLoopback(bool on) const { EXPECT_TRUE(runIp(on ? "link set lo up\n" : "link set lo down\n")); }

bool Lab::throttleLoopback(const std::string& rate) const {
  return runIp("link set lo mtu 1500\n") &&
         runBatch("tc", "qdisc add dev lo root tbf rate " + rate + " burst 128k latency 50ms\n");
}

}  // namespace braid::test
