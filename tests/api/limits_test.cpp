// Scenario 48. Under any resource limit a job works, or all its ranks fail with the limit's name. None gets a signal.
#include <arpa/inet.h>
#include <braid.h>
#include <sys/mman.h>

#include <cmath>

#include "support/faults.hpp"
#include "support/lowered_limit.hpp"

namespace braid::test {
namespace {

class Limits : public testing::Test {
 protected:
  void SetUp() override {
    if (BRAID_SANITIZED) GTEST_SKIP() << "a sanitizer needs memory, threads and descriptors of its own";
  }
};

/// Root is exempt from the limits on processes and on locked memory. Returns false if it cannot become another user.
bool giveUpRoot() {
  constexpr uid_t kNobody = 65534;
  return geteuid() != 0 || setuid(kNobody) == 0;
}

bool canGiveUpRoot() {
  uid_t inside = 0;
  uid_t outside = 0;
  uint64_t count = 0;
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> count;
  return geteuid() != 0 || count > 65534;
}

/// A size in /proc/self/status, in bytes.
rlim_t bytesInUse(std::string_view field) {
  std::ifstream status("/proc/self/status");
  rlim_t kibibytes = 0;
  for (std::string word; status >> word && word != field;) {
  }
  status >> kibibytes;
  return kibibytes << 10;
}

/// Inits while `restricted` has the limit that `lower` sets. Returns whether that worked, and checks the error if not.
bool initsOrNames(Rank& rank, int restricted, const std::function<LoweredLimit()>& lower, const std::string& name) {
  const ncclUniqueId id = rank.freshId();
  ncclComm_t comm = nullptr;
  const auto init = [&] { return ncclCommInitRank(&comm, rank.size, id, rank.rank); };
  if ((rank.rank == restricted ? (lower(), init()) : init()) != ncclSuccess) {
    EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr(name));
    return false;
  }
  expectWorking(rank, comm);
  EXPECT_OK(ncclCommDestroy(comm));
  return true;
}

TEST_F(Limits, TheFileSizeLimitIsNamed) {
  runJob({.ranks = 3}, [](Rank& rank) {
    EXPECT_FALSE(initsOrNames(
        rank, 1, [] { return LoweredLimit(RLIMIT_FSIZE, 65536); },
        "the file-size limit is 64 KiB; raise it with ulimit -f"));
  });
}

/// Only slots in host memory lie in a file.
TEST_F(Limits, TheFileSizeLimitIsNamedOnAGpu) {
  requireDevice(Device::gpu);
  if (IsSkipped()) return;
  runJob({Device::gpu, 2, false, {{"NCCL_P2P_DISABLE", "1"}}}, [](Rank& rank) {
    EXPECT_OK(ncclCommDestroy(rank.connect()));
    EXPECT_FALSE(initsOrNames(rank, 1, [] { return LoweredLimit(RLIMIT_FSIZE, 65536); }, "ulimit -f"));
  });
}

/// Raises a limit step by step until the init works, so that each of its needs fails in turn. Each step has fresh
/// processes, since memory that an earlier init has freed would serve the next.
void raiseUntilInitWorks(int resource, const std::function<rlim_t(int step)>& valueAt, const std::string& name) {
  const ScratchFile successes;
  int step = 0;
  for (; step < 64 && successes.contents().empty() && !testing::Test::HasFailure(); ++step) {
    SCOPED_TRACE("step " + std::to_string(step));
    runJob({.ranks = 2, .environment = {{"BRAID_INIT_TIMEOUT", "30"}}}, [&](Rank& rank) {
      if (initsOrNames(rank, 1, [&] { return LoweredLimit(resource, valueAt(step)); }, name))
        std::ofstream(successes.path(), std::ios::app) << "+";
    });
  }
  EXPECT_GT(step, 1) << "the lowest limit must be too low";
  EXPECT_EQ(successes.contents(), "++");
}

TEST_F(Limits, TheAddressSpaceLimitIsNamedWhereverItStrikes) {
  raiseUntilInitWorks(
      RLIMIT_AS, [](int step) { return bytesInUse("VmSize:") + (rlim_t{1} << 20 << step); }, "ulimit -v");
}

TEST_F(Limits, TheDataLimitIsNamedWhereverItStrikes) {
  raiseUntilInitWorks(
      RLIMIT_DATA, [](int step) { return bytesInUse("VmData:") + (rlim_t{1} << 20 << step); }, "ulimit -d");
}

/// Takes all that the heap can give under the current limits, but for one free block of `spare` bytes.
class FullHeap {
 public:
  explicit FullHeap(size_t spare) : kept_(std::malloc(spare)), limit_(RLIMIT_DATA, bytesInUse("VmData:")) {
    // The C library keeps freed blocks by size, and so each size must be asked for.
    for (size_t bytes = 4096; bytes >= sizeof(void*); bytes -= sizeof(void*)) {
      for (void* block = nullptr; !ignoresLimit() && (block = std::malloc(bytes)) != nullptr; takenBytes_ += bytes)
        *static_cast<void**>(block) = std::exchange(taken_, block);
    }
    std::free(kept_);
  }
  FullHeap(const FullHeap&) = delete;
  FullHeap& operator=(const FullHeap&) = delete;
  ~FullHeap() {
    while (taken_ != nullptr) std::free(std::exchange(taken_, *static_cast<void**>(taken_)));
  }

  /// A kernel can be told not to enforce the limit, and the machine's whole memory must not be taken then.
  bool ignoresLimit() const { return takenBytes_ > 256 << 20; }

 private:
  size_t takenBytes_ = 0;
  void* volatile kept_;  ///< Volatile, or the compiler would drop the block.
  LoweredLimit limit_;
  void* taken_ = nullptr;  ///< A list, linked through each block's first word.
};

/// The heap runs out a little later each time, so that each early allocation of an init fails in turn.
void initWithFullHeaps(bool isGrouped) {
  runJob({.ranks = 2, .environment = {{"BRAID_INIT_TIMEOUT", "30"}}}, [&](Rank& rank) {
    for (size_t spare = 1; spare < 32 << 10 && !testing::Test::HasFailure(); spare += 128) {
      SCOPED_TRACE(std::to_string(spare) + " spare bytes");
      EXPECT_OK(ncclCommDestroy(rank.connect()));  // Sets memory aside for the error, as the first init does.
      const ncclUniqueId id = rank.freshId();
      ncclComm_t comm = nullptr;
      std::optional<FullHeap> heap;
      if (isGrouped) ncclGroupStart();
      if (rank.rank == 1) heap.emplace(spare);
      ASSERT_FALSE(heap && heap->ignoresLimit());
      ncclResult_t result = ncclCommInitRank(&comm, rank.size, id, rank.rank);
      if (isGrouped) result = ncclGroupEnd();
      heap.reset();
      if (result == ncclSuccess) {
        EXPECT_OK(ncclCommDestroy(comm));
      } else {
        EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("ulimit -d"));
      }
      EXPECT_TRUE(spare > 1 || result != ncclSuccess);
    }
  });
}

TEST_F(Limits, AFullHeapIsNamedWhereverItStrikes) { initWithFullHeaps(false); }
TEST_F(Limits, AFullHeapIsNamedWhereverItStrikesAGroup) { initWithFullHeaps(true); }

/// CUDA takes descriptors too. It has started before the limit is lowered. Braid raises the soft limit, so each step
/// lowers the hard one, in fresh processes.
TEST_F(Limits, TheOpenFileLimitIsNamedOnAGpu) {
  requireDevice(Device::gpu);
  if (IsSkipped()) return;
  const ScratchFile successes;
  rlim_t spare = 6;  // With fewer, the rank has no socket with which to tell the others.
  for (; spare < 64 && successes.contents().empty() && !HasFailure(); spare += 2) {
    SCOPED_TRACE(std::to_string(spare) + " spare descriptors");
    runJob({Device::gpu, 2, false, {{"BRAID_INIT_TIMEOUT", "10"}}}, [&](Rank& rank) {
      EXPECT_OK(ncclCommDestroy(rank.connect()));
      const auto lower = [&] {
        const int lowestFree = dup(STDOUT_FILENO);
        close(lowestFree);
        const rlimit limit{lowestFree + spare, lowestFree + spare};
        EXPECT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
        return LoweredLimit(RLIMIT_NOFILE, limit.rlim_max);
      };
      if (initsOrNames(rank, 1, lower, "ulimit -n")) std::ofstream(successes.path(), std::ios::app) << "+";
    });
  }
  EXPECT_GT(spare, 8) << "the lowest limit must be too low";
  EXPECT_EQ(successes.contents(), "++");
}

TEST_F(Limits, TheLockedMemoryLimitIsNamedOnlyIfMemoryIsLocked) {
  if (!canGiveUpRoot()) GTEST_SKIP() << "there is no user but root";
  runJob({}, [](Rank& rank) {
    ASSERT_TRUE(giveUpRoot());
    EXPECT_TRUE(initsOrNames(rank, 1, [] { return LoweredLimit(RLIMIT_MEMLOCK, 0); }, ""));
    const auto lockAll = [] {
      EXPECT_EQ(mlockall(MCL_FUTURE), 0);
      EXPECT_NE(mmap(nullptr, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), MAP_FAILED);
      return LoweredLimit(RLIMIT_MEMLOCK, 1 << 20);
    };
    EXPECT_FALSE(initsOrNames(rank, 1, lockAll, "ulimit -l"));
    munlockall();
  });
}

TEST_F(Limits, TheThreadLimitIsNamed) {
  if (!canGiveUpRoot()) GTEST_SKIP() << "there is no user but root";
  runJob({.ranks = 3}, [](Rank& rank) {
    ASSERT_TRUE(giveUpRoot());
    const auto noThreads = [] { return LoweredLimit(RLIMIT_NPROC, 1); };
    EXPECT_FALSE(initsOrNames(rank, 1, noThreads, "ulimit -u"));

    const auto expectFailure = [&](const std::function<ncclResult_t(ncclComm_t)>& call) {
      ncclComm_t comm = rank.connect();
      rank.barrier();
      EXPECT_NE(rank.rank == 1 ? (noThreads(), call(comm)) : call(comm), ncclSuccess);
      EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("ulimit -u"));
      rank.barrier();
      EXPECT_OK((noThreads(), ncclCommAbort(comm)));
    };
    int number = 0;
    braidRequest_t request = nullptr;
    const auto awaited = [&](ncclResult_t result) {
      if (result == ncclSuccess) result = braidRequestWait(request, INFINITY);
      braidRequestFree(request);
      return result;
    };
    expectFailure([&](ncclComm_t comm) {
      return awaited(braidAllReduceAsync(&number, &number, 1, ncclInt, ncclSum, comm, &request));
    });
    expectFailure(
        [&](ncclComm_t comm) { return awaited(braidRecvTagged(&number, sizeof number, 1, 0, comm, &request)); });
  });
}

/// The C library reads RLIMIT_STACK as a process starts, and makes it this default.
void setDefaultStack(size_t bytes) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  EXPECT_EQ(pthread_attr_setstacksize(&attributes, bytes), 0);
  EXPECT_EQ(pthread_setattr_default_np(&attributes), 0);
  pthread_attr_destroy(&attributes);
}

TEST_F(Limits, ATinyStackLimitIsEnoughForBraidsThreads) {
  runJob({}, [](Rank& rank) {
    const size_t tiny = PTHREAD_STACK_MIN;
    setDefaultStack(tiny);
    for (const std::string& transport : everyTransport())
      runWith(rank, over(transport, rank), [&](ncclComm_t comm) { expectWorking(rank, comm); });
    pthread_attr_t attributes;
    size_t bytes = 0;
    ASSERT_EQ(pthread_getattr_default_np(&attributes), 0);
    pthread_attr_getstacksize(&attributes, &bytes);
    EXPECT_EQ(bytes, tiny);
  });
}

TEST_F(Limits, AHugeStackLimitIsNamed) {
  constexpr rlim_t kHuge = rlim_t{1} << 60;
  if (rlimit limit{}; getrlimit(RLIMIT_STACK, &limit) != 0 || limit.rlim_max < kHuge)
    GTEST_SKIP() << "the hard limit is lower";
  runJob({}, [&](Rank& rank) {
    const rlimit huge{kHuge, RLIM_INFINITY};
    if (rank.rank == 1) {
      ASSERT_EQ(setrlimit(RLIMIT_STACK, &huge), 0);
      setDefaultStack(kHuge);
    }
    EXPECT_FALSE(initsOrNames(rank, -1, {}, "lower it with ulimit -s"));
  });
}

/// The IPv4 ports on which this process listens, all of which are Braid's, padded with zeros.
std::array<uint16_t, 8> ownListeningPorts() {
  std::array<uint16_t, 8> ports{};
  size_t found = 0;
  for (int descriptor = 3; descriptor < 256; ++descriptor) {
    int listens = 0;
    sockaddr_in address{};
    socklen_t length = sizeof listens;
    if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) != 0 || listens == 0) continue;
    length = sizeof address;
    getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &length);
    if (address.sin_family == AF_INET) ports.at(found++) = address.sin_port;
  }
  return ports;
}

/// Rank 1 connects to rank 0's bootstrap root, control listener and proxy, and says nothing.
TEST_F(Limits, SilentClientsCannotUseUpTheDescriptors) {
  constexpr int kClients = 300;
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_max < 1024)
    GTEST_SKIP() << "the hard limit is lower";
  runJob({}, [&](Rank& rank) {
    const rlimit limit{256, 256};
    ASSERT_TRUE(rank.rank == 1 || setrlimit(RLIMIT_NOFILE, &limit) == 0);
    ncclComm_t local = rank.connect();
    rank.setEnvironment(over("Socket", rank, {{"NCCL_SOCKET_FAMILY", "AF_INET"}}));
    const auto others = ownListeningPorts();
    ncclComm_t remote = rank.connect();
    const ncclUniqueId id = rank.freshId();
    auto ports = ownListeningPorts();
    for (const uint16_t other : others) std::ranges::replace(ports, other, 0);
    ASSERT_OK(ncclBcast(ports.data(), sizeof ports, ncclUint8, 0, local, nullptr));
    EXPECT_GE(std::ssize(ports) - std::ranges::count(ports, 0), 2);
    for (const uint16_t port : ports) {
      const sockaddr_in address{.sin_family = AF_INET, .sin_port = port, .sin_addr = {htonl(INADDR_LOOPBACK)}};
      for (int client = 0; rank.rank == 1 && port != 0 && client < kClients; ++client) {
        ASSERT_EQ(connect(socket(AF_INET, SOCK_STREAM, 0), reinterpret_cast<const sockaddr*>(&address), sizeof address),
                  0);
      }
    }
    rank.barrier();
    ncclComm_t later = nullptr;
    ASSERT_OK(ncclCommInitRank(&later, 2, id, rank.rank));
    for (ncclComm_t comm : {later, remote, local}) expectWorking(rank, comm);
    rank.barrier();
    for (ncclComm_t comm : {later, remote, local}) EXPECT_OK(ncclCommDestroy(comm));
  });
}

}  // namespace
}  // namespace braid::test
