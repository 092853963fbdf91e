#include "bootstrap/launcher.hpp"

#include <fstream>

#include "base/settings.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/pals.hpp"
#include "bootstrap/rendezvous.hpp"

namespace braid {
namespace {

/// A few variables' names. The places left over are null.
using VariableNames = std::array<const char*, 3>;

/// The names of one launcher's environment variables.
struct Launcher {
  const char* rank;
  const char* ranks;
  VariableNames localRank;  ///< The first that is set counts, as it does for `localRanks`.
  VariableNames localRanks;
  VariableNames identity;  ///< Variables whose values together tell jobs apart.
};

constexpr Launcher kTorchrun{
    "RANK", "WORLD_SIZE", {"LOCAL_RANK"}, {"LOCAL_WORLD_SIZE"}, {"MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"}};
constexpr Launcher kOpenMpi{"OMPI_COMM_WORLD_RANK",
                            "OMPI_COMM_WORLD_SIZE",
                            {"OMPI_COMM_WORLD_LOCAL_RANK"},
                            {"OMPI_COMM_WORLD_LOCAL_SIZE"},
                            {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"}};
constexpr Launcher kPals{"PALS_RANKID",
                         "PMI_SIZE",
                         {"PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"},
                         {"PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"},
                         {"PALS_APID", "PBS_JOBID", "SLURM_JOB_ID"}};
constexpr Launcher kPmi{"PMI_RANK",
                        "PMI_SIZE",
                        {"MPI_LOCALRANKID", "PMI_LOCAL_RANK"},
                        {"MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"},
                        {"PMI_KVSNAME", "PBS_JOBID", "SLURM_JOB_ID"}};
constexpr Launcher kSrun{"SLURM_PROCID", "SLURM_NTASKS", {"SLURM_LOCALID"}, {}, {"SLURM_JOB_ID"}};

/// The first match wins, so a launcher comes before any that may have started it, as srun may start torchrun.
constexpr std::array kLaunchers{&kTorchrun, &kOpenMpi, &kPals, &kPmi, &kSrun};

/// The bootstrap root's port is a hash of the job's identity into this range, which lies below the ephemeral ports.
constexpr uint16_t kFirstLaunchPort = 20000;
constexpr uint16_t kLaunchPorts = 6000;

bool hasValue(const char* name) { return name != nullptr && !environmentValue(name).empty(); }

/// Null if none is set.
const char* firstWithValue(const VariableNames& names) {
  const auto* found = std::ranges::find_if(names, hasValue);
  return found != names.end() ? *found : nullptr;
}

int numberIn(const char* name, int least, int most) {
  try {
    return parseNumber(environmentValue(name), least, most);
  } catch (const Error& error) {
    fail(error.code(), "{}={}: {}", name, environmentValue(name), error.what());
  }
}

std::optional<PalsJob> palsJob() { return readPalsJob(std::string(environmentValue("PALS_APINFO"))); }

/// A batch script and the shell of salloc see the variables for all the job's tasks, but are a single process.
bool isSlurmShell() {
  constexpr std::string_view kInteractiveStep = "4294967290";
  const std::string_view step = environmentValue("SLURM_STEP_ID");
  return step == kInteractiveStep || (step.empty() && environmentValue("ENVIRONMENT") == "BATCH");
}

const Launcher* findLauncher() {
  for (const Launcher* launcher : kLaunchers) {
    if (!hasValue(launcher->rank) || (launcher == &kSrun && isSlurmShell())) continue;
    // Under PMIx, PALS has no variable for the number of ranks.
    if (hasValue(launcher->ranks) || (launcher == &kPals && palsJob())) return launcher;
  }
  if (hasValue(kPals.rank)) {
    fail(ncclInvalidUsage, "PALS does not say how many ranks there are, as PALS_APINFO cannot be read; set PMI_SIZE");
  }
  return nullptr;
}

int countRanks(const Launcher& launcher) {
  if (hasValue(launcher.ranks)) return numberIn(launcher.ranks, 1, kMaxRanks);
  const int ranks = palsJob().value_or(PalsJob{}).ranks;
  if (ranks < 1 || ranks > kMaxRanks) {
    fail(ncclInvalidArgument, "PALS_APINFO has {} ranks; expected a number from 1 to {}", ranks, kMaxRanks);
  }
  return ranks;
}

/// In a Slurm job, mpirun starts its daemons on the other hosts with srun. The SLURM_STEP_* variables then describe the
/// daemons, and the ranks on mpirun's own host lack them, so the ranks would not agree on anything drawn from them.
bool isUnderMpirun() { return firstWithValue({kOpenMpi.rank, "MPI_LOCALRANKID", "MPI_LOCALNRANKS"}) != nullptr; }

bool isOnOneHost(const Launcher& launcher, int ranks) {
  if (const char* local = firstWithValue(launcher.localRanks)) return environmentValue(local) == std::to_string(ranks);
  // Ranks that a script has numbered may belong to a step on each host.
  if (&launcher == &kTorchrun && hasValue("MASTER_ADDR")) return false;
  return !isUnderMpirun() && environmentValue("SLURM_STEP_NUM_NODES") == "1";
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

/// The first host that Slurm or PBS gave the job, where launchers put rank 0 by default. Empty if neither says.
std::string firstAllocatedHost() {
  const char* step = isUnderMpirun() ? nullptr : "SLURM_STEP_NODELIST";
  if (const char* list = firstWithValue({step, "SLURM_JOB_NODELIST", "SLURM_NODELIST"})) {
    return firstSlurmHost(environmentValue(list));
  }
  std::string host;
  std::ifstream(std::string(environmentValue("PBS_NODEFILE"))) >> host;
  return host;
}

std::string hostOfRankZero(const Launcher& launcher, int ranks) {
  if (isOnOneHost(launcher, ranks)) return "localhost";
  if (hasValue("MASTER_ADDR")) return std::string(environmentValue("MASTER_ADDR"));
  if (const auto job = palsJob()) return job->hostOfRankZero;
  if (std::string host = firstAllocatedHost(); !host.empty()) return host;
  if (firstWithValue(launcher.localRanks) == nullptr && &launcher != &kPals) return "localhost";
  fail(ncclInvalidUsage, "the launcher does not say where rank 0 runs; set NCCL_COMM_ID=host:port on all ranks");
}

/// Text that is the same on all ranks of a job, and differs from that of other jobs.
std::string identityOf(const Launcher& launcher, int ranks) {
  std::string job;
  for (const char* name : launcher.identity) job += text("{}\n", name != nullptr ? environmentValue(name) : "");
  const bool shareStep = !isUnderMpirun() || isOnOneHost(launcher, ranks);
  if (shareStep && &launcher != &kTorchrun) job += text("{}\n", environmentValue("SLURM_STEP_ID"));
  return job;
}

}  // namespace

braidLaunch_t findLaunch() {
  const Launcher* launcher = findLauncher();
  if (launcher == nullptr) return {0, 1, 0};
  const int ranks = countRanks(*launcher);
  const int rank = numberIn(launcher->rank, 0, ranks - 1);
  for (const Launcher* teller : {launcher, &kOpenMpi, &kPals, &kPmi, &kSrun}) {
    if (const char* name = firstWithValue(teller->localRank)) return {rank, ranks, numberIn(name, 0, kMaxRanks - 1)};
  }
  return {rank, ranks, rank};
}

UniqueId nextLaunchRoot() {
  const NetworkSettings settings = loadSettings().network;
  const Launcher* launcher = findLauncher();
  const int ranks = findLaunch().nranks;
  if (launcher == nullptr || ranks == 1) return startRoot();
  const std::string job = identityOf(*launcher, ranks);
  const auto port = static_cast<uint16_t>(kFirstLaunchPort + hashOf(std::as_bytes(std::span(job)), 0) % kLaunchPorts);
  static std::atomic<int> idsMade{0};  // Relaxed: it is only a counter.
  return fixedRoot(settings.rootAddress ? *settings.rootAddress : HostAndPort{hostOfRankZero(*launcher, ranks), port},
                   settings, text("{}{}", job, idsMade.fetch_add(1, std::memory_order_relaxed)));
}

}  // namespace braid
