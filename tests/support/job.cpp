#include "support/job.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <thread>

#if BRAID_HAS_CUDA
#include <cuda_runtime_api.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace braid::test {

struct Board {
  std::atomic<uint64_t> arrivals{0};
  ncclUniqueId id{};
};

namespace {

constexpr unsigned kSecondsBeforeGivingUp = 600;
/// After one rank has failed, the others have this long to report their side.
constexpr auto kTimeToFollow = std::chrono::seconds(3);

[[noreturn]] void finishProcess() {
  std::fflush(nullptr);
#ifdef __SANITIZE_ADDRESS__
  __lsan_do_leak_check();
#endif
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

pid_t startProcess(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kSecondsBeforeGivingUp);
  setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  finishProcess();
}

void awaitProcesses(std::vector<pid_t> running) {
  auto deadline = std::chrono::steady_clock::time_point::max();
  while (!running.empty()) {
    std::erase_if(running, [&](pid_t child) {
      int status = 0;
      if (waitpid(child, &status, WNOHANG) == 0) return false;
      EXPECT_EQ(status, 0) << "a rank failed" << (WIFSIGNALED(status) ? " on a signal" : "");
      if (status != 0) deadline = std::min(deadline, std::chrono::steady_clock::now() + kTimeToFollow);
      return true;
    });
    if (std::chrono::steady_clock::now() > deadline) {
      for (const pid_t child : running) kill(child, SIGKILL);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

bool hasGpu() {
#if BRAID_HAS_CUDA
  static const bool kFound = [] {
    const pid_t probe = startProcess([] {
      int count = 0;
      _exit(cudaGetDeviceCount(&count) == cudaSuccess && count > 0 ? 0 : 1);
    });
    int status = 1;
    waitpid(probe, &status, 0);
    return status == 0;
  }();
  return kFound;
#else
  return false;
#endif
}

}  // namespace

Rank::Rank(const JobOptions& options, Board& board, int number)
    : rank(number),
      size(options.ranks),
      onGpu(options.device == Device::gpu),
      board_(board),
      asThreads_(options.asThreads) {
#if BRAID_HAS_CUDA
  if (!onGpu) return;
  int gpus = 1;
  EXPECT_EQ(cudaGetDeviceCount(&gpus), cudaSuccess);
  EXPECT_EQ(cudaSetDevice(rank % gpus), cudaSuccess);
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
#endif
}

Rank::~Rank() {
#if BRAID_HAS_CUDA
  if (onGpu) cudaStreamDestroy(stream);
#endif
}

void Rank::barrier() {
  board_.arrivals.fetch_add(1, std::memory_order_release);
  ++barriers_;
  while (board_.arrivals.load(std::memory_order_acquire) < barriers_ * size) {
    std::this_thread::sleep_for(std::chrono::microseconds(50 * size));
  }
}

ncclUniqueId Rank::freshId() {
  if (rank == 0) {
    EXPECT_OK(ncclGetUniqueId(&board_.id));
  }
  barrier();
  const ncclUniqueId id = board_.id;
  barrier();
  return id;
}

void Rank::setEnvironment(const Environment& environment) {
  barrier();
  if (!asThreads_ || rank == 0) {
    for (const auto& [name, value] : set_) unsetenv(name.c_str());
    for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
  }
  set_ = environment;
  barrier();
}

ncclComm_t Rank::connect() {
  ncclComm_t comm = nullptr;
  if (ncclCommInitRank(&comm, size, freshId(), rank) != ncclSuccess) {
    ADD_FAILURE() << ncclGetLastError(nullptr);
    finishProcess();
  }
  return comm;
}

void Rank::synchronize() const {
#if BRAID_HAS_CUDA
  if (onGpu) {
    EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  }
#endif
}

ncclResult_t Rank::outcome(ncclResult_t result, ncclComm_t comm) const {
  if (result != ncclSuccess || !onGpu) return result;
  synchronize();
  EXPECT_OK(ncclCommGetAsyncError(comm, &result));
  return result;
}

void Rank::die() {
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

void runJob(const JobOptions& options, const std::function<void(Rank&)>& body) {
  void* shared = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(shared, MAP_FAILED);
  Board& board = *new (shared) Board;
  const auto runRank = [&](int number) {
    SCOPED_TRACE("rank " + std::to_string(number));
    Rank rank(options, board, number);
    body(rank);
    if (testing::Test::HasFatalFailure()) finishProcess();
  };
  const auto runProcess = [&](int number) {
    setenv("BRAID_DEVICE", options.device == Device::gpu ? "gpu" : "cpu", 1);
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);  // Some tests put all ranks on one GPU, however many there are.
    for (const auto& [name, value] : options.environment) setenv(name.c_str(), value.c_str(), 1);
    for (const auto& [name, value] : options.environmentOf ? options.environmentOf(number) : Environment{})
      setenv(name.c_str(), value.c_str(), 1);
    std::vector<std::jthread> threads;
    for (int other = 1; options.asThreads && other < options.ranks; ++other) threads.emplace_back(runRank, other);
    runRank(number);
  };
  std::vector<pid_t> children;
  for (int number = 0; number < (options.asThreads ? 1 : options.ranks); ++number) {
    children.push_back(startProcess([&] { runProcess(number); }));
    ASSERT_GT(children.back(), 0);
  }
  awaitProcesses(children);
  munmap(shared, sizeof(Board));
}

void runConnected(const JobOptions& options, const std::function<void(Rank&, ncclComm_t)>& body) {
  runJob(options, [&](Rank& rank) {
    ncclComm_t comm = rank.connect();
    body(rank, comm);
    EXPECT_OK(testing::Test::HasFailure() ? ncclCommAbort(comm) : ncclCommDestroy(comm));
  });
}

std::string builtLibrary(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib" / ("lib" + name + ".so");
}

void requireDevice(Device device) {
  if (device == Device::cpu || getenv("BRAID_TEST_NEEDS_GPU") != nullptr || hasGpu()) return;
  GTEST_SKIP() << "there is no GPU";
}

std::string deviceName(const testing::TestParamInfo<Device>& info) { return info.param == Device::cpu ? "Cpu" : "Gpu"; }

}  // namespace braid::test
