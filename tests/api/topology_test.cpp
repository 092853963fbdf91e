// Ranks that stand in for the GPUs of a topology file. tests/topology/ counts the bytes on their links.
#include <unistd.h>

#include <fstream>

#include "support/operation.hpp"

namespace braid::test {
namespace {

/// Six GPUs with a NIC each, three to a socket. NVLinks join them in the ring 0-2-4-1-3-5, or else not at all.
std::string sixGpus(bool hasNvlinks) {
  std::string content = "<system version='1'>\n";
  for (int gpu = 0; gpu < 6; ++gpu) {
    constexpr std::array kNeighbours{"25", "34", "04", "15", "12", "03"};
    const std::string dev = std::to_string(gpu);
    if (gpu % 3 == 0) content += "<cpu vendor='GenuineIntel'>\n";
    content += "<pci><pci><nic><net speed='400000'/></nic></pci><pci busid='";
    content.append(dev).append("'><gpu sm='80' dev='").append(dev).append("'>");
    for (const char far : std::string(hasNvlinks ? kNeighbours.at(gpu) : ""))
      content += std::string("<nvlink target='") + far + "'/>";
    content += gpu % 3 == 2 ? "</gpu></pci></pci></cpu>\n" : "</gpu></pci></pci>\n";
  }
  return content + "</system>\n";
}

class Topology : public OnEachDevice {
 protected:
  void TearDown() override { unlink(file_.c_str()); }

  JobOptions jobOn(const std::string& content, Environment environment = {}) {
    std::ofstream(file_) << content;
    environment["NCCL_TOPO_FILE"] = file_;
    environment["NCCL_SOCKET_IFNAME"] = "lo";
    return {.device = GetParam(), .ranks = 6, .environment = environment};
  }

  static void runOperations(const JobOptions& options, bool pairwise = false) {
    runConnected(options,
                 [&](Rank& rank, ncclComm_t comm) { runRandomOperations(rank, comm, 4, 6, 300000, pairwise); });
  }

 private:
  std::string file_ = testing::TempDir() + "braid-topology-" + std::to_string(getpid()) + ".xml";
};
ON_EACH_DEVICE(Topology);

TEST_P(Topology, ResultsAreRightOnAMeshsRings) { runOperations(jobOn(sixGpus(true), {{"NCCL_NET_GDR_LEVEL", "LOC"}})); }

TEST_P(Topology, ResultsAreRightOnAMeshsChains) {
  runOperations(jobOn(sixGpus(true), {{"NCCL_NET_GDR_LEVEL", "LOC"}, {"NCCL_ALGO", "Tree"}}));
}

TEST_P(Topology, ResultsAreRightWithTheNetworkInsideAHost) { runOperations(jobOn(sixGpus(false))); }

TEST_P(Topology, SumsCanStayDeterministic) {
  runOperations(jobOn(sixGpus(true), {{"BRAID_DETERMINISTIC", "1"}}), true);
}

TEST_P(Topology, ABrokenFileFailsEveryRankWithItsLine) {
  runJob(jobOn("<system>\n<cpu>\n</system>"), [](Rank& rank) {
    ncclComm_t comm = nullptr;
    EXPECT_ERROR(ncclCommInitRank(&comm, rank.size, rank.freshId(), rank.rank),
                 rank.rank == 0 ? ncclInvalidArgument : ncclRemoteError, ".xml:3: <cpu> of line 2 is not closed");
  });
}

}  // namespace
}  // namespace braid::test
