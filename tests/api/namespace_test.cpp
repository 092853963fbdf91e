// Jobs on several hosts and in containers, simulated with Linux namespaces.
#include <braid.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "support/hosts.hpp"
#include "support/operation.hpp"

namespace braid::test {
namespace {

std::string withAddress(const std::string& address) {
  return "address add " + address + " dev eth0" + (address.find(':') != std::string::npos ? " nodad\n" : "\n");
}

/// Commands for `ip` that add interfaces which lead nowhere. Two addresses are the same on every host, and packets to
/// the other hosts' third address are silently dropped.
std::string deadEnds(int host) {
  const std::string own = std::to_string(host + 1);
  return "link add docker0 type bridge\naddress add 172.17.0.1/16 dev docker0\nlink set docker0 up\n"
         "link add name a0 type veth peer name veth1\naddress add 10.9.0.1/24 dev a0\naddress add 10.8.0." +
         own + "/24 dev a0\nlink set dev a0 up\nlink set veth1 up\n";
}

/// Rank r runs on the host whose number is digit r of `layout`.
void runOn(const Lab& lab, const std::string& layout, const std::function<void(Rank&)>& body) {
  runJob({.ranks = static_cast<int>(layout.size()),
          .environment = {{"BRAID_INIT_TIMEOUT", "60"}, {"NCCL_IB_DISABLE", "1"}}},
         [&](Rank& rank) {
           lab.enter(layout[rank.rank] - '0');
           body(rank);
         });
}

TEST(Namespaces, UnequalHostsWithDeadEndsNeedNoSettings) {
  Lab::run([](Lab& lab) {
    for (int host = 0; host < 3; ++host)
      lab.addHost(deadEnds(host), withAddress("10.1.0." + std::to_string(host + 1) + "/24"));
    const std::string layout = "212021";
    runOn(lab, layout, [&](Rank& rank) {
      std::vector<Environment> environments{{}, {{"NCCL_ALGO", "Hierarchical"}}, {{"BRAID_DETERMINISTIC", "1"}}};
      if (hasUcx()) {
        environments.push_back({{"NCCL_NET", "UCX"}, {"NCCL_SOCKET_IFNAME", "eth"}});
        environments.push_back(
            {{"NCCL_NET", layout[rank.rank] == '0' ? "Socket" : "IB"}, {"NCCL_SOCKET_IFNAME", "^a,docker,veth"}});
      }
      uint64_t seed = 0;
      for (const Environment& environment : environments) {
        runWith(rank, environment, [&](ncclComm_t comm) {
          runRandomOperations(rank, comm, ++seed, BRAID_SANITIZED ? 2 : 8, 1 << 20,
                              environment.contains("BRAID_DETERMINISTIC"));
        });
      }
    });
  });
}

TEST(Namespaces, AnyCommonFamilyServes) {
  Lab::run([](Lab& lab) {
    lab.addHost("", withAddress("fd00:1::1/64"));
    lab.addHost("", withAddress("fd00:1::2/64") + withAddress("10.1.0.2/24"));
    lab.addHost("", withAddress("10.1.0.3/24"));
    lab.addHost(deadEnds(3), withAddress("fe80::4/64"));
    lab.addHost("", withAddress("fe80::5/64"));
    for (const char* pair : {"01", "10", "12", "21", "34", "43"}) {
      SCOPED_TRACE(pair);
      runOn(lab, pair, [](Rank& rank) { runWith(rank, {}, [&](ncclComm_t comm) { expectWorking(rank, comm); }); });
    }
    runOn(lab, "02", [](Rank& rank) {
      const ncclUniqueId id = rank.freshId();
      ncclComm_t comm = nullptr;
      if (rank.rank == 1) {
        EXPECT_ERROR(ncclCommInitRank(&comm, 2, id, 1), ncclRemoteError, "; tried [fd00:1::1]:");
      }
      rank.barrier();
    });
    runOn(lab, "2", [](Rank& rank) {
      rank.setEnvironment({{"NCCL_SOCKET_FAMILY", "AF_INET6"}, {"NCCL_SOCKET_IFNAME", "eth0"}});
      ncclUniqueId id;
      EXPECT_ERROR(ncclGetUniqueId(&id), ncclInvalidUsage, "eth0 (10.1.0.3)");
    });
  });
}

TEST(Namespaces, RanksJoinAFixedRootIfTheyKnowTheSecret) {
  Lab::run([](Lab& lab) {
    for (const std::string host : {"1", "2"}) {
      lab.addHost("", withAddress("10.1.0." + host + "/24") + withAddress("fd00:1::" + host + "/64"));
    }
    const auto init = [](const Rank& rank, ncclComm_t& comm) {
      ncclUniqueId id;
      EXPECT_OK(ncclGetUniqueId(&id));
      return ncclCommInitRank(&comm, rank.size, id, rank.rank);
    };
    runOn(lab, "011", [&](Rank& rank) {
      ncclComm_t comm = nullptr;
      for (const char* address : {"10.1.0.1:29500", "10.1.0.1:29500", "[fd00:1::1]:29500"}) {
        rank.setEnvironment({{"NCCL_COMM_ID", address}, {"BRAID_SECRET", "open sesame"}});
        if (rank.rank == 0) usleep(50'000);
        ASSERT_OK(init(rank, comm));
        expectWorking(rank, comm);
        EXPECT_OK(ncclCommDestroy(comm));
      }
      rank.setEnvironment({{"NCCL_COMM_ID", "10.1.0.1:29500"},
                           {"BRAID_SECRET", rank.rank == 2 ? "open barley" : "open sesame"},
                           {"BRAID_INIT_TIMEOUT", "3"}});
      EXPECT_ERROR(init(rank, comm), ncclRemoteError,
                   rank.rank == 2 ? "is BRAID_SECRET the same" : "rank 2 never arrived");
      rank.barrier();
    });
  });
}

/// Two ranks, on the hosts of `layout`, make communicators from a launcher's variables. Only rank 1 has `ofSecond`.
void expectLaunch(const Lab& lab, const std::string& layout, const char* rankName, const Environment& shared,
                  const Environment& ofSecond = {}) {
  runOn(lab, layout, [&](Rank& rank) {
    Environment environment = rank.rank == 1 ? ofSecond : Environment{};
    environment.insert(shared.begin(), shared.end());
    environment[rankName] = std::to_string(rank.rank);
    rank.setEnvironment(environment);
    braidLaunch_t launch{};
    ASSERT_OK(braidGetLaunch(&launch));
    ASSERT_EQ(std::pair(launch.rank, launch.nranks), std::pair(rank.rank, 2));
    for (int round = 0; round < 2; ++round) {
      ncclUniqueId id;
      ncclComm_t comm = nullptr;
      ASSERT_OK(braidGetLaunchId(&id));
      ASSERT_OK(ncclCommInitRank(&comm, 2, id, rank.rank));
      expectWorking(rank, comm);
      EXPECT_OK(ncclCommDestroy(comm));
    }
  });
}

void addTwoHosts(Lab& lab) {
  for (const std::string host : {"1", "2"}) lab.addHost("", withAddress("10.1.0." + host + "/24"));
}

TEST(Namespaces, EachLaunchersRanksFindEachOther) {
  Lab::run([](Lab& lab) {
    addTwoHosts(lab);
    expectLaunch(lab, "01", "RANK",
                 {{"WORLD_SIZE", "2"}, {"MASTER_ADDR", "10.1.0.1"}, {"SLURM_PROCID", "5"}, {"SLURM_NTASKS", "9"}});
    expectLaunch(lab, "01", "RANK", {{"WORLD_SIZE", "2"}, {"MASTER_ADDR", "10.1.0.1"}, {"SLURM_STEP_NUM_NODES", "1"}});
    expectLaunch(lab, "10", "SLURM_PROCID", {{"SLURM_NTASKS", "2"}, {"SLURM_STEP_NODELIST", "10.1.0.[2-3,7],b"}});
    expectLaunch(lab, "11", "OMPI_COMM_WORLD_RANK",
                 {{"OMPI_COMM_WORLD_SIZE", "2"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}});
    runOn(lab, "0", [](Rank& rank) {
      ncclUniqueId id;
      rank.setEnvironment({{"PMI_RANK", "1"}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "2"}});
      EXPECT_ERROR(braidGetLaunchId(&id), ncclInvalidUsage, "set NCCL_COMM_ID");
      for (const auto& shell : {Environment::value_type{"ENVIRONMENT", "BATCH"}, {"SLURM_STEP_ID", "4294967290"}}) {
        rank.setEnvironment({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, shell});
        braidLaunch_t launch{};
        EXPECT_OK(braidGetLaunch(&launch));
        EXPECT_EQ(launch.nranks, 1) << shell.first;
      }
      rank.setEnvironment({{"RANK", "4"}, {"WORLD_SIZE", "4"}});
      EXPECT_ERROR(braidGetLaunchId(&id), ncclInvalidArgument, "RANK=4: expected a number from 0 to 3");
    });
  });
}

TEST(Namespaces, MpirunsRanksFindEachOtherInsideSlurm) {
  Lab::run([](Lab& lab) {
    addTwoHosts(lab);
    // The second host's ranks inherit the variables of the step that started mpirun's daemon there.
    const Environment daemon{{"SLURM_STEP_NODELIST", "10.1.0.2"},
                             {"SLURM_NODELIST", "10.1.0.2"},
                             {"SLURM_STEP_NUM_NODES", "1"},
                             {"SLURM_STEP_ID", "0"},
                             {"SLURM_NTASKS", "1"}};
    Environment openMpi{
        {"SLURM_JOB_ID", "7"}, {"SLURM_JOB_NODELIST", "10.1.0.[1-2]"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "2"}};
    Environment hydra = openMpi;
    openMpi.insert({{"OMPI_COMM_WORLD_SIZE", "2"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}});
    hydra.insert({{"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "1"}});
    expectLaunch(lab, "01", "OMPI_COMM_WORLD_RANK", openMpi, daemon);
    expectLaunch(lab, "01", "PMI_RANK", hydra, daemon);
  });
}

/// PALS's description of a job of two ranks, whose rank 0 is on the second node, 10.1.0.2. Each 64-bit field is two
/// words, with the low one first.
std::string palsFile() {
  constexpr uint32_t kHeaderBytes = 112;
  constexpr uint32_t kRankBytes = 12;
  constexpr uint32_t kNodeBytes = 68;
  std::vector<uint32_t> words{5};  // The version. The file's size and two tables that Braid does not read follow.
  words.resize(16);
  words.insert(words.end(), {kRankBytes, 0, kHeaderBytes, 0, 2, 0});
  words.insert(words.end(), {kNodeBytes, 0, kHeaderBytes + 2 * kRankBytes, 0, 2, 0});
  words.insert(words.end(), {0, 0, 1, 0, 0, 0});  // The local rank, command and node of each rank.
  std::string file(reinterpret_cast<const char*>(words.data()), words.size() * sizeof words[0]);
  for (const std::string host : {"10.1.0.1", "10.1.0.2"}) {
    file.append(4, '\0').append(host).append(kNodeBytes - 4 - host.size(), '\0');
  }
  return file;
}

TEST(Namespaces, PalsRanksFindEachOther) {
  const std::string path = testing::TempDir() + "braid-pals-" + std::to_string(getpid());
  Lab::run([&](Lab& lab) {
    addTwoHosts(lab);
    std::ofstream(path) << "10.1.0.2\n10.1.0.1\n";
    expectLaunch(lab, "10", "PALS_RANKID", {{"PMI_SIZE", "2"}, {"PALS_LOCAL_SIZE", "1"}, {"PBS_NODEFILE", path}});
    expectLaunch(lab, "11", "PMI_RANK", {{"PMI_SIZE", "2"}, {"PMI_LOCAL_SIZE", "2"}});
    std::ofstream(path) << palsFile();
    expectLaunch(lab, "10", "PALS_RANKID", {{"PALS_APINFO", path}, {"SLURM_JOB_NODELIST", "10.1.0.[1-2]"}});
    std::ofstream(path) << palsFile().substr(0, 200);
    runOn(lab, "0", [&](Rank& rank) {
      ncclUniqueId id;
      rank.setEnvironment({{"PALS_RANKID", "1"}, {"PALS_APINFO", path}});
      EXPECT_ERROR(braidGetLaunchId(&id), ncclInvalidUsage, "set PMI_SIZE");
      rank.setEnvironment({{"PALS_RANKID", "1"}, {"PALS_APINFO", path}, {"PMI_SIZE", "2"}});
      EXPECT_ERROR(braidGetLaunchId(&id), ncclInvalidUsage, "set NCCL_COMM_ID");
    });
  });
  std::filesystem::remove(path);
}

bool sharesMemory() {
  std::ifstream maps("/proc/self/maps");
  int arenas = 0;
  for (std::string line; std::getline(maps, line);) arenas += line.find("memfd:braid") != std::string::npos ? 1 : 0;
  return arenas > 1;
}

TEST(Namespaces, ContainersShareMemoryOnlyWhereTheyCan) {
  Lab::run([](Lab& lab) {
    lab.addHost("", withAddress("10.1.0.1/24"));
    lab.addHost("", withAddress("10.1.0.2/24"));
    for (const std::string layout : {"00", "01"}) {
      runOn(lab, layout, [&](Rank& rank) {
        // Host names are misleading on purpose: ranks that can share memory have different ones, and ranks that cannot
        // have the same. /dev/shm is read-only or tiny.
        const std::string name = layout == "00" ? "box" + std::to_string(rank.rank) : "box";
        ASSERT_EQ(unshare(CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS | (BRAID_SANITIZED ? 0 : CLONE_NEWPID)), 0);
        ASSERT_EQ(sethostname(name.data(), name.size()), 0);
        ASSERT_EQ(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
        ASSERT_EQ(mount("none", "/dev/shm", "tmpfs", rank.rank == 0 ? MS_RDONLY : 0, "size=4k"), 0);
        // In its new PID namespace, each rank's child has the process id 1.
        runJob({.ranks = 1}, [&](Rank&) {
          runWith(rank, {}, [&](ncclComm_t comm) {
            runRandomOperations(rank, comm, 1, 2, 1 << 20, false);
            EXPECT_EQ(sharesMemory(), layout == "00");
          });
        });
        EXPECT_TRUE(std::filesystem::is_empty("/dev/shm"));
      });
    }
  });
}

TEST(Namespaces, AHostWithNoFreePortSaysSo) {
  Lab::run([](Lab& lab) {
    lab.switchLoopback(true);
    if (!(std::ofstream("/proc/sys/net/ipv4/ip_local_port_range") << "40000 40001" << std::flush))
      GTEST_SKIP() << "/proc/sys is read-only";
    for (const uint16_t port : {40000, 40001}) {
      const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port)};
      ASSERT_EQ(bind(socket(AF_INET, SOCK_STREAM, 0), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    }
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
    ncclUniqueId id;
    EXPECT_ERROR(ncclGetUniqueId(&id), ncclSystemError, "widen net.ipv4.ip_local_port_range");
  });
}

}  // namespace
}  // namespace braid::test
