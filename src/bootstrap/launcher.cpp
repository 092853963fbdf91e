#include "bootstrap/launcher.hpp"

#include <cstdlib>

#include "base/settings.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/rendezvous.hpp"

namespace braid {
namespace {

/// The names of one launcher's environment variables.
struct Launcher {
  const char* rank;
  const char* ranks;
  const char* localRank;
  const char* localRanks;
  std::array<const char*, 3> identity;  ///< Variables whose values together tell jobs apart.
};

/// The first match wins, so a launcher comes before any that may have started it, as srun may start torchrun.
constexpr std::array kLaunchers{
    Launcher{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", ""}},
    Launcher{"OMPI_COMM_WORLD_RANK",
             "OMPI_COMM_WORLD_SIZE",
             "OMPI_COMM_WORLD_LOCAL_RANK",
             "OMPI_COMM_WORLD_LOCAL_SIZE",
             {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", ""}},
    Launcher{
        "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {"PMI_KVSNAME", "SLURM_JOB_ID", "SLURM_STEP_ID"}},
    Launcher{"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "", {"SLURM_JOB_ID", "SLURM_STEP_ID", ""}}};

/// The bootstrap root's port is a hash of the job's identity into this range, which lies below the ephemeral ports.
constexpr uint16_t kFirstLaunchPort = 20000;
constexpr uint16_t kLaunchPorts = 6000;

int numberIn(const char* name, int least, int most) {
  try {
    return parseNumber(environmentValue(name), least, most);
  } catch (const Error& error) {
    fail(error.code(), "{}={}: {}", name, environmentValue(name), error.what());
  }
}

const Launcher* findLauncher() {
  for (const Launcher& launcher : kLaunchers) {
    // A Slurm batch script sees the variables for all its tasks, but is a single process.
    const bool isScript = &launcher == &kLaunchers.back() && environmentValue("ENVIRONMENT") == "BATCH" &&
                          environmentValue("SLURM_STEP_ID").empty();
    if (!environmentValue(launcher.rank).empty() && !environmentValue(launcher.ranks).empty() && !isScript)
      return &launcher;
  }
  return nullptr;
}

/// The first host of a Slurm node list such as "gpu[07-09,12]-ib,login1".
std::string firstSlurmHost(std::string_view list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

std::string hostOfRankZero(const Launcher& launcher, int ranks) {
  const std::string_view local = environmentValue(launcher.localRanks);
  if (local == std::to_string(ranks) || (local.empty() && environmentValue("SLURM_STEP_NUM_NODES") == "1"))
    return "localhost";
  if (!environmentValue("MASTER_ADDR").empty()) return std::string(environmentValue("MASTER_ADDR"));
  for (const char* list : {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"}) {
    if (!environmentValue(list).empty()) return firstSlurmHost(environmentValue(list));
  }
  if (local.empty()) return "localhost";
  fail(ncclInvalidUsage, "the launcher does not say where rank 0 runs; set NCCL_COMM_ID=host:port on all ranks");
}

}  // namespace

braidLaunch_t findLaunch() {
  const Launcher* launcher = findLauncher();
  if (launcher == nullptr) return {0, 1, 0};
  const int ranks = numberIn(launcher->ranks, 1, kMaxRanks);
  const int rank = numberIn(launcher->rank, 0, ranks - 1);
  for (const char* name : {launcher->localRank, "SLURM_LOCALID"}) {
    if (!environmentValue(name).empty()) return {rank, ranks, numberIn(name, 0, kMaxRanks - 1)};
  }
  return {rank, ranks, rank};
}

UniqueId nextLaunchRoot() {
  const NetworkSettings settings = loadSettings().network;
  const Launcher* launcher = findLauncher();
  const int ranks = findLaunch().nranks;
  if (launcher == nullptr || ranks == 1) return startRoot();
  std::string job;
  for (const char* name : launcher->identity) job += text("{}\n", environmentValue(name));
  const auto port = static_cast<uint16_t>(kFirstLaunchPort + hashOf(std::as_bytes(std::span(job)), 0) % kLaunchPorts);
  static std::atomic<int> idsMade{0};  // Relaxed: it is only a counter.
  return fixedRoot(settings.rootAddress ? *settings.rootAddress : HostAndPort{hostOfRankZero(*launcher, ranks), port},
                   settings, text("{}{}", job, idsMade.fetch_add(1, std::memory_order_relaxed)));
}

}  // namespace braid
