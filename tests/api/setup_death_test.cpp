// Kills a rank before each control message of each set-up call. The library needs no hook for that: this file defines
// send, sendmsg and connect, which the dynamic linker prefers to the C library's.
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>

#include "support/dial_fault.hpp"
#include "support/faults.hpp"
#include "support/hosts.hpp"
#include "support/reserved_port.hpp"

namespace braid::test {
namespace {

using SteadyClock = std::chrono::steady_clock;

/// What the ranks of one job share outside Braid. All accesses are sequentially consistent.
struct DeathBoard {
  ncclUniqueId id{};
  std::atomic<SteadyClock::rep> diedAt{0};
  std::atomic<SteadyClock::rep> longestWait{0};
  std::atomic<int> returned{0};
};

constexpr auto kInOrder = std::memory_order_seq_cst;
/// A check-in and the root's replies are longer than this, and the messages before them are not.
constexpr size_t kRendezvousBytes = 400;

std::atomic<DeathBoard*> doomedOn{nullptr};  ///< Null unless this process is to die.
std::atomic<int> messagesLeft{0};
std::atomic<int> longMessagesSent{0};

void beforeMessage() {
  DeathBoard* board = doomedOn.load(kInOrder);
  if (board == nullptr) return;
  const int left = messagesLeft.fetch_sub(1, kInOrder);
  if (left > 0) return;
  if (left == 0) {
    board->diedAt.store(SteadyClock::now().time_since_epoch().count(), kInOrder);
    Rank::die();
  }
  for (;;) pause();  // Another thread is ending the process.
}

template <class Function>
Function* nextDefinition(const char* name) noexcept {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

// These are looked up before any test forks, or starts a thread.
auto* const kRealSend = nextDefinition<ssize_t(int, const void*, size_t, int)>("send");
auto* const kRealSendmsg = nextDefinition<ssize_t(int, const msghdr*, int)>("sendmsg");
auto* const kRealConnect = nextDefinition<int(int, const sockaddr*, socklen_t)>("connect");

}  // namespace
}  // namespace braid::test

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved.
extern "C" ssize_t send(int socket, const void* data, size_t bytes, int flags) {
  using namespace braid::test;
  beforeMessage();
  const ssize_t sent = kRealSend(socket, data, bytes, flags);
  if (bytes > kRendezvousBytes) longMessagesSent.fetch_add(1, kInOrder);
  return sent;
}

extern "C" ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  braid::test::beforeMessage();
  return braid::test::kRealSendmsg(socket, message, flags);
}

extern "C" int connect(int socket, const sockaddr* address, socklen_t length) {
  braid::test::beforeMessage();
  if (braid::test::failsDial(address)) return -1;
  return braid::test::kRealConnect(socket, address, length);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace braid::test {
namespace {

using SetupDeath = OnEachDevice;
ON_EACH_DEVICE(SetupDeath);

enum class SetupKind : uint8_t { init, scalableInit, split, shrink, grow };

/// The job has four ranks. A split gives rank 3 no colour and ranks 1 and 2 one of their own, unless `ranks` is 5: then
/// ranks 0 and 4 share one. A shrink excludes rank 0. A grow adds ranks 2 and 3.
struct Victim {
  const char* role;
  SetupKind call;
  int rank;
  int idMaker = 0;
  /// How many messages the victim sends before any other process knows of it. Only a timeout can show a death there.
  int unseenMessages = 0;
  int ranks = 4;
  const char* hosts = "aaaaa";  ///< A letter for each rank.
};

/// One rank's part in a job that loses `victim` before its message number `point`.
class DeathRank {
 public:
  DeathRank(Rank& rank, DeathBoard& board, const Victim& victim, int point)
      : rank_(rank), board_(board), victim_(victim), point_(point) {}

  void run() {
    prepare();
    const bool isVictim = rank_.rank == victim_.rank;
    messagesLeft.store(point_, kInOrder);
    if (isVictim) doomedOn.store(&board_, kInOrder);
    const ncclResult_t result = call();
    doomedOn.store(nullptr, kInOrder);
    if (result != ncclSuccess) checkFailure(result);
    board_.returned.fetch_add(1, kInOrder);
    // At odd points, a rank that has failed leaves at once. The others must not blame it for that.
    if (result == ncclSuccess || point_ % 2 == 0) {
      EXPECT_TRUE(becomesTrue([&] { return board_.returned.load(kInOrder) + (hasDied() ? 1 : 0) >= rank_.size; }));
    }
    for (ncclComm_t comm : {made_, parent_}) EXPECT_OK(ncclCommAbort(comm));
  }

 private:
  [[nodiscard]] bool hasDied() const { return board_.diedAt.load(kInOrder) != 0; }
  [[nodiscard]] bool isUnseen() const { return point_ < victim_.unseenMessages; }

  void prepare() {
    const int oldRanks = victim_.call == SetupKind::grow ? 2 : rank_.size;
    if (victim_.call >= SetupKind::split) {
      const ncclUniqueId id = rank_.freshId();
      if (rank_.rank < oldRanks) {
        EXPECT_OK(ncclCommInitRank(&parent_, oldRanks, id, rank_.rank));
      }
    }
    if (victim_.call == SetupKind::scalableInit) relay_ = rank_.freshId();
    if (rank_.rank == victim_.idMaker && victim_.call != SetupKind::split && victim_.call != SetupKind::shrink) {
      EXPECT_OK(parent_ != nullptr ? ncclCommGetUniqueId(parent_, &board_.id) : ncclGetUniqueId(&board_.id));
    }
    const char* briefly = BRAID_SANITIZED || rank_.onGpu ? "5" : "3";
    rank_.setEnvironment(onHost(rank_, victim_.hosts, {{"BRAID_INIT_TIMEOUT", isUnseen() ? briefly : "100"}}));
  }

  ncclResult_t call() {
    const int own = rank_.rank;
    std::array ids{board_.id, relay_};
    int excluded = 0;
    switch (victim_.call) {
      case SetupKind::init:
        return ncclCommInitRank(&made_, rank_.size, board_.id, own);
      case SetupKind::scalableInit:
        return ncclCommInitRankScalable(&made_, rank_.size, own, 2, ids.data(), nullptr);
      case SetupKind::split:
        return ncclCommSplit(parent_, own == 3 ? NCCL_SPLIT_NOCOLOR : int{own % 4 == 0}, 0, &made_, nullptr);
      case SetupKind::shrink:
        return own == excluded ? ncclSuccess : ncclCommShrink(parent_, &excluded, 1, &made_, nullptr, 0);
      case SetupKind::grow:
        break;
    }
    return ncclCommGrow(parent_, rank_.size, &board_.id, parent_ != nullptr ? -1 : own, &made_, nullptr);
  }

  void checkFailure(ncclResult_t result) {
    const std::string cause = ncclGetLastError(nullptr);
    ASSERT_TRUE(hasDied()) << cause;
    EXPECT_EQ(result, ncclRemoteError) << cause;
    EXPECT_EQ(made_, nullptr);
    const std::string name = "rank " + std::to_string(victim_.rank);
    if (isUnseen()) {
      EXPECT_THAT(cause, testing::HasSubstr(name + " never arrived"));
      return;
    }
    // A rank without a parent may know the root's process only as the maker of the id.
    const bool hasOnlyId = victim_.rank == victim_.idMaker && parent_ == nullptr;
    if (!hasOnlyId || cause.find("the process that made the unique id") == std::string::npos) {
      EXPECT_THAT(cause, testing::ContainsRegex("^nccl[A-Za-z]+: " + name + " (\\([^)]*\\) )?died or exited"));
    }
    const SteadyClock::rep wait = SteadyClock::now().time_since_epoch().count() - board_.diedAt.load(kInOrder);
    SteadyClock::rep longest = board_.longestWait.load(kInOrder);
    while (longest < wait && !board_.longestWait.compare_exchange_weak(longest, wait, kInOrder)) {
    }
  }

  Rank& rank_;
  DeathBoard& board_;
  const Victim& victim_;
  const int point_;
  ncclUniqueId relay_{};
  ncclComm_t parent_ = nullptr;
  ncclComm_t made_ = nullptr;
};

/// Tries each point until the victim outlives its call. The jobs mostly sleep, so several run at once. Under a
/// sanitizer or on a GPU a job takes far longer, and only some points are tried.
void killAtEachPoint(Device device, const std::vector<Victim>& victims) {
  const bool isSlow = BRAID_SANITIZED || device == Device::gpu;
  const int workers = isSlow ? 1 : 6;
  const int stride = isSlow ? 11 : workers;
  const int jobs = workers * static_cast<int>(victims.size());
  void* shared = mmap(nullptr, sizeof(DeathBoard) * jobs, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(shared, MAP_FAILED);
  const std::span boards(new (shared) DeathBoard[jobs], jobs);
  runJob({.ranks = jobs}, [&](Rank& worker) {
    const Victim& victim = victims[worker.rank / workers];
    DeathBoard& board = boards[worker.rank];
    int deaths = 0;
    // A death that nobody sees takes a timeout. Slow jobs try one only for a grow, where it is scenario 51.
    const int firstIfSlow = victim.call == SetupKind::grow ? 0 : victim.unseenMessages + victim.rank;
    for (int point = isSlow ? firstIfSlow : worker.rank % workers; !testing::Test::HasFailure();
         point += stride, ++deaths) {
      SCOPED_TRACE(testing::Message() << victim.role << " dies before message " << point);
      board.diedAt.store(0, kInOrder);
      board.returned.store(0, kInOrder);
      runJob({device, victim.ranks}, [&](Rank& rank) { DeathRank(rank, board, victim, point).run(); });
      if (board.diedAt.load(kInOrder) == 0) break;
    }
    EXPECT_GT(deaths, 0) << victim.role;
  });
  SteadyClock::rep longest = 0;
  for (const DeathBoard& board : boards) longest = std::max(longest, board.longestWait.load(kInOrder));
  const std::chrono::duration<double> seconds = SteadyClock::duration(longest);
  std::cout << "the slowest error came " << seconds.count() << " s after the death\n";
  EXPECT_LT(seconds.count(), 50) << "a rank waited for BRAID_INIT_TIMEOUT";
  munmap(shared, sizeof(DeathBoard) * jobs);
}

TEST_P(SetupDeath, EveryPointOfAnInit) {
  killAtEachPoint(GetParam(), {{"rank 0", SetupKind::init, 0, 2, 2},
                               {"the root's host", SetupKind::init, 2, 2},
                               {"an ordinary rank", SetupKind::init, 3, 0, 2},
                               {"a rank of another host", SetupKind::init, 3, 0, 2, 4, "aabb"}});
}

TEST_P(SetupDeath, EveryPointOfAScalableInit) {
  killAtEachPoint(GetParam(), {{"the root's host", SetupKind::scalableInit, 0},
                               {"a rank behind a relay", SetupKind::scalableInit, 3, 0, 2}});
}

// Scenario 42.
TEST_P(SetupDeath, EveryPointOfASplit) {
  killAtEachPoint(GetParam(), {{.role = "rank 0", .call = SetupKind::split, .rank = 0, .ranks = 5},
                               {"a colour's leader", SetupKind::split, 1},
                               {"an ordinary rank", SetupKind::split, 2},
                               {"a rank without a colour", SetupKind::split, 3}});
}

TEST_P(SetupDeath, EveryPointOfAShrink) {
  killAtEachPoint(GetParam(), {{"the leader", SetupKind::shrink, 1}, {"an ordinary rank", SetupKind::shrink, 3}});
}

// Scenario 51 is the new rank's first two points.
TEST_P(SetupDeath, EveryPointOfAGrow) {
  killAtEachPoint(GetParam(), {{"the root's host", SetupKind::grow, 1, 1},
                               {"rank 0", SetupKind::grow, 0, 1},
                               {"a new rank", SetupKind::grow, 2, 0, 2}});
}

TEST(SetupDeathAtFixedRoot, RanksDoNotWaitForTheRootToComeBack) {
  const ReservedPort port;
  runJob({.ranks = 2, .environment = port.asCommId()}, [](Rank& rank) {
    ncclUniqueId id;
    ncclComm_t comm = nullptr;
    ncclConfig_t config = nonBlocking();
    longMessagesSent.store(0, kInOrder);
    ASSERT_OK(ncclGetUniqueId(&id));
    ASSERT_EQ(ncclCommInitRankConfig(&comm, 3, id, rank.rank, &config), ncclInProgress);
    if (rank.rank == 0) {
      // These are its own check-in, and the root's acknowledgements to both ranks.
      EXPECT_TRUE(becomesTrue([] { return longMessagesSent.load(kInOrder) >= 3; }));
      Rank::die();
    }
    EXPECT_ERROR(settle(comm), ncclRemoteError, "rank 0, which runs the bootstrap root, died");
    EXPECT_OK(ncclCommAbort(comm));
  });
}

}  // namespace
}  // namespace braid::test
