// Picks a job's ranks, processes, hosts, topology file and settings, in combinations that the manual allows.
#include <algorithm>
#include <numeric>

#include "differential/generator.hpp"
#include "differential/text.hpp"

namespace braid::differential {
namespace {

#if __has_include(<ucp/api/ucp.h>)
constexpr bool kHasUcx = true;
#else
constexpr bool kHasUcx = false;
#endif
constexpr int kMostDirectRanks = 16;
constexpr int kMostRanksOfAThread = 16;
constexpr size_t kKiB = 1024;
constexpr size_t kMiB = kKiB * kKiB;

std::string nvlinksOf(int gpu, const std::vector<int>& ring, std::string_view shape) {
  if (shape == "switch") return "<nvlink target='ffff:ff:00.0' count='12' tclass='0x068000'/>";
  const auto gpus = std::ssize(ring);
  const auto place = std::ranges::find(ring, gpu) - ring.begin();
  std::string links;
  for (int other = 0; other < gpus; ++other) {
    const auto distance = std::min((other - place + gpus) % gpus, (place - other + gpus) % gpus);
    const bool isLinked = shape == "mesh" || (shape == "ring" && distance == 1) ||
                          (shape == "chords" && distance < 3) || (shape == "pairs" && (other ^ 1) == place);
    if (isLinked && distance > 0) links += text("<nvlink target='", ring[other] + 1, "'/>");
  }
  return links;
}

/// A machine in NCCL's XML, whose GPUs the ranks of each host stand in for.
std::string topologyOf(int gpus, Random& random) {
  std::vector<int> ring(gpus);
  std::iota(ring.begin(), ring.end(), 0);
  random.shuffle(ring);
  const auto shape = random.oneOf<std::string_view>({"none", "pairs", "ring", "chords", "mesh", "switch"});
  const int perSwitch = random.between(1, 3);
  const int perSocket = perSwitch * random.between(1, 4);
  const int nicSpeed = random.oneOf({25000, 100000, 400000});
  std::string xml = "<system version='1'>";
  for (int gpu = 0; gpu < gpus; ++gpu) {
    const bool isLast = gpu + 1 == gpus;
    if (gpu % perSocket == 0) xml += "<cpu vendor='GenuineIntel'>";
    if (gpu % perSwitch == 0) xml += "<pci>";
    if (gpu == 0 || (gpu % perSwitch == 0 && random.percent(70)))
      xml += text("<pci><nic><net speed='", nicSpeed, "'/></nic></pci>");
    xml +=
        text("<pci busid='", gpu + 1, "'><gpu sm='80' dev='", gpu, "'>", nvlinksOf(gpu, ring, shape), "</gpu></pci>");
    if (isLast || (gpu + 1) % perSwitch == 0) xml += "</pci>";
    if (isLast || (gpu + 1) % perSocket == 0) xml += "</cpu>";
  }
  return xml + "</system>";
}

class Layout {
 public:
  Layout(uint64_t seed, const Scope& scope) : scope_(scope), job_{.seed = seed, .onGpu = scope.onGpu} {}

  Job make() && {
    Random random(job_.seed);
    for (const auto pick :
         {&Layout::pickRanks, &Layout::pickThreads, &Layout::pickHosts, &Layout::pickNetwork, &Layout::pickTopology,
          &Layout::pickAlgorithms, &Layout::pickProtocols, &Layout::pickOtherSettings, &Layout::pickLargestCall}) {
      Random own = random.fork();
      (this->*pick)(own);
    }
    return std::move(job_);
  }

 private:
  void pickRanks(Random& random) {
    const int share = random.below(100);
    if (share < 4) {
      job_.ranks = 1;
    } else if (share < (job_.onGpu ? 70 : 60)) {
      job_.ranks = random.between(2, job_.onGpu ? 4 : 5);
    } else if (share < (job_.onGpu ? 91 : 84)) {
      job_.ranks = random.between(5, random.percent(65) ? 8 : kMostDirectRanks);
    } else {
      job_.ranks = random.between(kMostDirectRanks + 1, random.percent(60) ? 20 : kMostRanks);
    }
    const bool needsWorkerEach = job_.onGpu && !scope_.allows(Feature::threads);
    const int most = std::min(scope_.mostRanks, needsWorkerEach ? kMostGpuProcesses : kMostRanks);
    if (job_.ranks > most) job_.ranks = random.between(1, most);

    // Each new communicator costs a GPU job more time than its calls do.
    const int mostSplits = job_.ranks > 8 ? 1 : 2;
    if (scope_.draws(Feature::splits, job_.onGpu ? 30 : 50, random))
      job_.mostSplits = random.between(1, job_.onGpu ? mostSplits : 2 * mostSplits);
    if (job_.onGpu && scope_.draws(Feature::registered, 25, random)) {
      using enum Registration;
      job_.registration = random.oneOf({allRanks, allRanks, mostRanks, windows});
      job_.leavesTogether = true;  // A registration waits for every peer to map the buffer.
    }
  }

  void pickThreads(Random& random) {
    const bool mustShare = job_.onGpu && job_.ranks > kMostGpuProcesses;
    const bool shares = scope_.draws(Feature::threads, 25, random) || mustShare;
    const bool hasOneThread = random.percent(mustShare ? 70 : 40);
    const int most = hasOneThread ? kMostRanksOfAThread : kMostStreams;
    const int fewest = (job_.ranks + most - 1) / most;
    int processes = shares ? std::min(fewest + random.below(3), job_.ranks) : job_.ranks;
    if (job_.onGpu) processes = std::min(processes, kMostGpuProcesses);
    job_.processes.resize(processes);
    for (int process = 0; process < processes; ++process) {
      const int first = job_.ranks * process / processes;
      const int count = job_.ranks * (process + 1) / processes - first;
      for (int index = 0; index < (hasOneThread ? 1 : count); ++index)
        job_.threads.push_back({process, index, first + index, hasOneThread ? count : 1});
    }
  }

  void pickHosts(Random& random) {
    const auto processes = static_cast<int>(job_.processes.size());
    const bool spreads = scope_.draws(Feature::hosts, job_.onGpu ? 25 : 40, random) && processes > 1;
    const int hosts = spreads ? random.between(2, random.percent(80) ? std::min(processes, 4) : processes) : 1;
    std::vector<int> hostOf(processes);
    for (int process = 0; process < processes; ++process)
      hostOf[process] = process < hosts || random.percent(60) ? process % hosts : random.below(hosts);
    if (random.percent(50)) std::ranges::sort(hostOf);
    // Only on hosts of equal size does an all-to-all keep to the rails. Chance alone would rarely give those.
    if (job_.ranks > 16 && processes % hosts == 0) {
      for (int process = 0; process < processes; ++process) hostOf[process] = process * hosts / processes;
    }
    ranksOnHost_.resize(hosts);
    for (const Thread& thread : job_.threads) ranksOnHost_[hostOf[thread.process]] += thread.ranks;
    for (int process = 0; process < processes && spreads; ++process)
      job_.processes[process]["NCCL_HOSTID"] = text(hostOf[process]);

    if (job_.onGpu && scope_.draws(Feature::settings, 10, random)) set("NCCL_P2P_DISABLE", "1");
    if (scope_.draws(Feature::hosts, 5, random) && job_.ranks <= 20) set("NCCL_SHM_DISABLE", "1");
  }

  void pickNetwork(Random& random) {
    if (!usesNetwork()) return;
    const bool usesUcx = scope_.draws(Feature::ucx, 20, random) && kHasUcx && job_.ranks <= 12;
    const bool isMixed = random.percent(30);
    for (Environment& process : job_.processes) {
      if (usesUcx) process["NCCL_NET"] = isMixed && random.percent(40) ? "Socket" : "UCX";
    }
    // UCX 1.13 can fail an assertion of its own if a peer leaves while their first connection is being made.
    job_.leavesTogether |= usesUcx;
    if (!job_.onGpu && scope_.draws(Feature::settings, 25, random)) set("BRAID_ALWAYS_PROXY", "1");
    if (scope_.draws(Feature::settings, 25, random)) set("NCCL_NSOCKS_PERTHREAD", random.oneOf({"1", "2", "3"}));
    if (scope_.draws(Feature::settings, 25, random) && job_.ranks <= 8) {
      for (Environment& process : job_.processes) process["NCCL_SOCKET_NTHREADS"] = random.oneOf({"1", "2", "2", "4"});
    }
    // Braid refuses UCX over TCP under a key.
    if (scope_.draws(Feature::settings, 25, random) && !usesUcx)
      set("BRAID_ENCRYPTION_KEY", "the-differential-tests-encryption-key");
  }

  void pickTopology(Random& random) {
    const int gpus = std::ranges::max(ranksOnHost_) + random.oneOf({0, 0, 0, 1, 3});
    if (!scope_.draws(Feature::topology, 20, random) || gpus > kMostDirectRanks) return;
    job_.topology = topologyOf(gpus, random);
    if (random.percent(50)) set("NCCL_NET_GDR_LEVEL", random.oneOf({"LOC", "LOC", "SYS"}));
    if (random.percent(30)) set("NCCL_P2P_LEVEL", random.oneOf({"LOC", "NVL", "PIX", "SYS"}));
  }

  /// Each list must leave something to run an all-reduce on every communicator of the job, however it is split.
  void pickAlgorithms(Random& random) {
    job_.isDeterministic = scope_.draws(Feature::settings, 20, random);
    if (job_.isDeterministic) set("BRAID_DETERMINISTIC", "1");
    std::vector<std::string> lists;
    const auto add = [&](bool isValid, std::initializer_list<std::string> more) {
      if (isValid) lists.insert(lists.end(), more);
    };
    const bool isPlain = job_.topology.empty() && !isSet("NCCL_SHM_DISABLE");
    const bool hasDirect = job_.ranks <= kMostDirectRanks || (!job_.onGpu && !usesNetwork());
    const bool spansHosts = ranksOnHost_.size() > 1 && job_.mostSplits == 0;
    // A topology can rule out the direct algorithms between GPUs, and one host has the others only for exact sums.
    add(!job_.onGpu || job_.topology.empty() || job_.isDeterministic, {"OneShot,Halving", "TwoShot,Doubling"});
    add(isPlain && hasDirect, {"OneShot", "TwoShot"});
    add(spansHosts, {"Doubling", "Halving"});
    if (!job_.isDeterministic) {
      add(true, {"Ring", "Tree", "Ring;allreduce:Tree", "^OneShot"});
      add(usesNetwork(), {"Hierarchical,Tree", "Doubling,Tree", "Halving,Tree", "Knomial,Tree"});
      add(spansHosts && isPlain && std::ranges::max(ranksOnHost_) > 1, {"Hierarchical", "Hierarchical"});
    }
    const bool wantsZeroCopy = job_.registration != Registration::none;
    if (scope_.draws(Feature::settings, wantsZeroCopy ? 15 : 45, random)) set("NCCL_ALGO", random.among(lists));
  }

  void pickProtocols(Random& random) {
    // Under Simple even small calls go with zero copy.
    if (job_.registration != Registration::none && random.percent(60)) return set("NCCL_PROTO", "Simple");
    const bool hasLl128 = job_.topology.empty() && !(job_.onGpu && (usesNetwork() || isSet("NCCL_P2P_DISABLE")));
    if (scope_.draws(Feature::settings, 35, random))
      set("NCCL_PROTO", random.oneOf({"LL", "Simple", "^LL", "^Simple", hasLl128 ? "LL128" : "^LL128"}));
  }

  void pickOtherSettings(Random& random) {
    const auto perhaps = [&](int percent, const char* name, std::initializer_list<const char*> values) {
      const char* value = random.oneOf(values);
      if (scope_.draws(Feature::settings, percent, random)) set(name, value);
    };
    perhaps(25, "NCCL_MIN_CTAS", {"2", "3", "4", job_.ranks > 8 ? "2" : "7"});
    perhaps(25, "NCCL_MAX_CTAS", {"1", "2", "5", "8", job_.ranks > 8 ? "3" : "64"});
    perhaps(20, "NCCL_AGG_CHANNEL_SIZE", {"0", "100", "4096", "65536", "16777216"});
    perhaps(5, "NCCL_FLUSH_ENABLE", {"1"});
    // These are 64 short of where LL's 32-bit flags, and the sequence numbers themselves, wrap around.
    perhaps(25, "BRAID_FIRST_SEQUENCE", {"4294967232", "18446744073709551552"});
    if (scope_.draws(Feature::nonblocking, 10, random)) set("NCCL_COMM_BLOCKING", "0");
    if (!job_.onGpu && scope_.draws(Feature::settings, 20, random)) {
      for (Environment& process : job_.processes) process["NCCL_AGG_CHANNEL_TIME"] = random.oneOf({"0", "300", "9000"});
    }
    if (!job_.onGpu && job_.ranks == 2) perhaps(50, "BRAID_SINGLE_COPY", {"1"});
  }

  /// Small slots make many rounds, and time-sliced GPU ranks can lose milliseconds in each.
  void pickLargestCall(Random& random) {
    const auto is = [&](const char* name, std::string_view value) {
      return isSet(name) && job_.environment.at(name) == value;
    };
    const bool hasSmallSlots = is("NCCL_PROTO", "LL") || is("NCCL_PROTO", "^Simple") || is("NCCL_PROTO", "LL128");
    const bool hasFewChannels = is("NCCL_MAX_CTAS", "1") || is("NCCL_MAX_CTAS", "2") || usesNetwork() || job_.ranks > 8;
    job_.largestCall = scope_.draws(Feature::large, job_.onGpu ? 40 : 25, random) ? 32 * kMiB : 2 * kMiB;
    if (hasSmallSlots) job_.largestCall /= 8;
    if (job_.onGpu && hasFewChannels) job_.largestCall /= 4;
  }

  void set(const char* name, const std::string& value) { job_.environment[name] = value; }
  [[nodiscard]] bool isSet(const char* name) const { return job_.environment.contains(name); }
  [[nodiscard]] bool usesNetwork() const { return ranksOnHost_.size() > 1 || isSet("NCCL_SHM_DISABLE"); }

  const Scope& scope_;
  Job job_;
  std::vector<int> ranksOnHost_;
};

}  // namespace

Job layOut(uint64_t seed, const Scope& scope) { return Layout(seed, scope).make(); }

}  // namespace braid::differential
