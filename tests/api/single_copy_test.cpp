// BRAID_SINGLE_COPY, under which one of two CPU ranks reads the other's buffers through the kernel.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "support/faults.hpp"
#include "support/operation.hpp"

namespace braid::test {
namespace {

constexpr size_t kLentFloats = 100'000;

/// Leaves the peer's collective as it is, but keeps this rank from lending, as any group does.
ncclResult_t inAGroup(const Rank& rank, ncclComm_t comm, const std::function<ncclResult_t()>& call) {
  const Array<int> own(rank, 2, 0);
  ncclGroupStart();
  EXPECT_OK(call());
  EXPECT_OK(ncclSend(own.at(0), 1, ncclInt, rank.rank, comm, nullptr));
  EXPECT_OK(ncclRecv(own.at(1), 1, ncclInt, rank.rank, comm, nullptr));
  return ncclGroupEnd();
}

/// Calls of one round and of more rounds than a link has slots, in which the ranks differ in all that they may.
void runEveryKind(const Rank& rank, ncclComm_t comm) {
  uint64_t seed = 0;
  for (const Kind kind : {Kind::allReduce, Kind::allGather, Kind::reduceScatter, Kind::allToAll}) {
    for (const size_t count : {size_t{40'001}, BRAID_SANITIZED ? size_t{300'003} : size_t{1'000'003}}) {
      for (int variant = 0; variant < 4; ++variant) {
        const bool inPlace = (variant >> rank.rank) % 2 != 0;
        const Operation operation(rank, {.kind = kind, .count = count, .inPlace = inPlace, .seed = ++seed});
        const auto call = [&] { return operation.enqueue(comm, nullptr); };
        ASSERT_OK(seed % 3 == 0 && rank.rank == 1 ? inAGroup(rank, comm, call) : call());
        operation.check();
      }
    }
  }
}

void writeErrorsTo(const ScratchFile& file) { dup2(open(file.path().c_str(), O_WRONLY | O_APPEND), STDERR_FILENO); }

/// Under Yama's usual rule a process may otherwise be read only by its ancestors. Without Yama the call fails.
void letPeerRead() { prctl(PR_SET_PTRACER, getppid(), 0, 0, 0); }

void forbidReadingOtherProcesses() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{rules.size(), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
}

TEST(SingleCopy, GivesTheSameResultsIfEitherRankAsksForIt) {
  for (const Environment& more : std::vector<Environment>{{},
                                                          {{"NCCL_ALGO", "OneShot"}, {"NCCL_MIN_CTAS", "2"}},
                                                          {{"BRAID_FIRST_SEQUENCE", "18446744073709551552"}}}) {
    const auto ofRank = [](int rank) { return Environment{{"BRAID_SINGLE_COPY", std::to_string(rank)}}; };
    const ScratchFile errors;
    runConnected({.environment = more, .environmentOf = ofRank}, [&](Rank& rank, ncclComm_t comm) {
      letPeerRead();
      writeErrorsTo(errors);
      rank.barrier();
      runEveryKind(rank, comm);
    });
    EXPECT_EQ(errors.contents(), "");
  }
}

TEST(SingleCopy, IsTriedOnlyOnRequestAndARefusalDrawsOneLine) {
  for (const int isOn : {0, 1}) {
    const ScratchFile errors;
    runConnected({.environment = {{"BRAID_SINGLE_COPY", std::to_string(isOn)}}}, [&](Rank& rank, ncclComm_t comm) {
      letPeerRead();
      rank.barrier();
      if (rank.rank == 1) forbidReadingOtherProcesses();
      writeErrorsTo(errors);
      runEveryKind(rank, comm);
    });
    EXPECT_EQ(errors.count("BRAID_SINGLE_COPY is set, but"), isOn);
    EXPECT_EQ(errors.count("Operation not permitted"), isOn);
  }
}

// The call has five rounds, and a link four slots. A protected page stops each rank in one round's sum. Rank 0 stops in
// the first, so that rank 1 waits for the first slot. Rank 1 stops just after it has reused that slot, and so comes
// back to find all five freed.
TEST(SingleCopy, ALoanIsBackHoweverFarTheCreditHasRunPastIt) {
  runConnected({.environment = {{"BRAID_SINGLE_COPY", "1"}, {"BRAID_TIMEOUT", "30"}}}, [](Rank& rank, ncclComm_t comm) {
    letPeerRead();
    constexpr size_t kCount = 600'000;
    const Array<float> input(rank, 2 * kCount, 1);
    const Array<float> output(rank, kCount, 0);
    static const auto kPageBytes = static_cast<size_t>(getpagesize());
    std::byte* inside = output.data() + (rank.rank == 0 ? kPageBytes : output.size() / 2);
    static std::byte* const kPage = inside - reinterpret_cast<uintptr_t>(inside) % kPageBytes;
    std::signal(SIGSEGV, [](int) {
      usleep(50'000);
      mprotect(kPage, kPageBytes, PROT_READ | PROT_WRITE);
      std::signal(SIGSEGV, SIG_DFL);
    });
    ASSERT_EQ(mprotect(kPage, kPageBytes, PROT_NONE), 0);
    rank.barrier();
    ASSERT_OK(ncclReduceScatter(input.data(), output.data(), kCount, ncclFloat, ncclSum, comm, nullptr));
    EXPECT_EQ(std::ranges::count(output.values(), 2.0F), kCount);
  });
}

// That is not NCCL's in-place form on rank 1, but it works through slots.
TEST(SingleCopy, OneAddressMayBeBothBuffers) {
  runConnected({.environment = {{"BRAID_SINGLE_COPY", "1"}}}, [](Rank& rank, ncclComm_t comm) {
    letPeerRead();
    for (int round = 0; round < 50; ++round) {
      const Array<float> both(rank, 2 * kLentFloats, static_cast<float>(1 + rank.rank));
      ASSERT_OK(ncclAllGather(both.data(), both.data(), kLentFloats, ncclFloat, comm, nullptr));
      ASSERT_EQ(std::pair(*both.at(kLentFloats - 1), *both.at(2 * kLentFloats - 1)), std::pair(1.0F, 2.0F));
      ASSERT_OK(ncclReduceScatter(both.data(), both.data(), kLentFloats, ncclFloat, ncclSum, comm, nullptr));
      ASSERT_EQ(*both.at(kLentFloats - 1), static_cast<float>(2 + 2 * rank.rank));
    }
  });
}

// Each rank is process 1 of its own namespace, so the peer's process id names the rank itself.
TEST(SingleCopy, RanksInTwoPidNamespacesCopyAsUsual) {
  const auto passesInChild = [](const std::function<bool()>& body) {
    const pid_t child = fork();
    if (child == 0) _exit(body() ? 0 : 1);
    int status = -1;
    return waitpid(child, &status, 0) == child && status == 0;
  };
  if (BRAID_SANITIZED || !passesInChild([] { return unshare(CLONE_NEWPID) == 0; }))
    GTEST_SKIP() << "needs the right to make a PID namespace, and no sanitizer's threads";
  // With a root in neither rank, their address spaces stay alike.
  ncclUniqueId id;
  ASSERT_OK(ncclGetUniqueId(&id));
  const ScratchFile errors;
  runJob({.environment = {{"BRAID_SINGLE_COPY", "1"}}}, [&](Rank& rank) {
    ASSERT_EQ(unshare(CLONE_NEWPID), 0);
    EXPECT_TRUE(passesInChild([&] {
      writeErrorsTo(errors);
      const Array<float> input(rank, kLentFloats, static_cast<float>(1 + rank.rank));
      const Array<float> output(rank, 2 * kLentFloats, 0);
      ncclComm_t comm = nullptr;
      return ncclCommInitRank(&comm, 2, id, rank.rank) == ncclSuccess &&
             ncclAllGather(input.data(), output.data(), kLentFloats, ncclFloat, comm, nullptr) == ncclSuccess &&
             *output.at(0) == 1 && *output.at(kLentFloats) == 2 && ncclCommDestroy(comm) == ncclSuccess;
    }));
  });
  EXPECT_EQ(errors.count("BRAID_SINGLE_COPY is set, but"), 2);
}

TEST(SingleCopy, ALateRankNeverTakesABufferThatItsPeerHasLeftAndReused) {
  for (const bool dies : {false, true}) {
    runJob({.environment = {{"BRAID_SINGLE_COPY", "1"}}}, [&](Rank& rank) {
      ncclComm_t comm = rank.connect();
      const pid_t lender = processesOf(rank, comm).front();
      const Array<float> input(rank, kLentFloats, 1);
      const Array<float> output(rank, 2 * kLentFloats, 0);
      const auto gather = [&] {
        return ncclAllGather(input.data(), output.data(), kLentFloats, ncclFloat, comm, nullptr);
      };
      if (rank.rank == 0) {
        std::thread caller([&] { EXPECT_NE(gather(), ncclSuccess); });
        // The call cannot end without its peer, and needs far less time than this to lend its input.
        usleep(300'000);
        if (dies) Rank::die();
        // An abort would also unmap the slots, after which no loan can be read anyway.
        EXPECT_OK(ncclCommRevoke(comm, 0));
        caller.join();
        input.set(std::vector<float>(kLentFloats, 7));
        rank.barrier();
        rank.barrier();
        EXPECT_OK(ncclCommAbort(comm));
        return;
      }
      if (dies) {
        ASSERT_TRUE(becomesTrue([&] { return kill(lender, 0) != 0; }));
      } else {
        rank.barrier();
      }
      EXPECT_EQ(inAGroup(rank, comm, gather), ncclRemoteError);
      if (!dies) rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
    });
  }
}

}  // namespace
}  // namespace braid::test
