// Runs a test's body on several ranks. Jobs always run in child processes, so the test program itself never starts CUDA
// or a thread, and a job's environment ends with it.
#pragma once

#include <gmock/gmock.h>
#include <nccl.h>

#include <functional>
#include <map>
#include <string>

#define ASSERT_OK(call) ASSERT_EQ((call), ncclSuccess) << ncclGetLastError(nullptr)
#define EXPECT_OK(call) EXPECT_EQ((call), ncclSuccess) << ncclGetLastError(nullptr)
#define EXPECT_ERROR(call, code, cause)                                \
  do {                                                                 \
    EXPECT_EQ((call), (code)) << ncclGetLastError(nullptr);            \
    EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr(cause)); \
  } while (false)

namespace braid::test {

enum class Device : uint8_t { cpu, gpu };
using Environment = std::map<std::string, std::string>;

struct JobOptions {
  Device device = Device::cpu;
  int ranks = 2;
  bool asThreads = false;
  Environment environment;
  /// What each process sets beyond that, by its number, before it starts CUDA.
  std::function<Environment(int)> environmentOf;
};

struct Board;

class Rank {
 public:
  Rank(const JobOptions& options, Board& board, int number);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank();

  // All ranks must call these four.
  void barrier();
  /// An id made by rank 0.
  ncclUniqueId freshId();
  /// Replaces what the last call set.
  void setEnvironment(const Environment& environment);
  /// A new communicator, which the caller must end.
  ncclComm_t connect();

  /// Waits for the stream, if there is one.
  void synchronize() const;
  /// The outcome of a call: its own result, or else the communicator's state once the stream has drained.
  ncclResult_t outcome(ncclResult_t result, ncclComm_t comm) const;
  /// Ends this process at once, as a crash would, without failing the test.
  [[noreturn]] static void die();

  const int rank;
  const int size;
  const bool onGpu;
  cudaStream_t stream = nullptr;

 private:
  Board& board_;
  bool asThreads_;
  uint64_t barriers_ = 0;
  Environment set_;
};

void runJob(const JobOptions& options, const std::function<void(Rank&)>& body);
/// Gives the body a communicator, and destroys it afterwards.
void runConnected(const JobOptions& options, const std::function<void(Rank&, ncclComm_t)>& body);

/// The path of libNAME.so in the build that this program is of, wherever that has been copied.
std::string builtLibrary(const std::string& name);

/// Skips GPU tests where there is no GPU, unless BRAID_TEST_NEEDS_GPU is set: then they fail.
void requireDevice(Device device);

/// For tests that run on both devices.
class OnEachDevice : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override { requireDevice(GetParam()); }
};

std::string deviceName(const testing::TestParamInfo<Device>& info);
#define ON_EACH_DEVICE(suite) INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(Device::cpu, Device::gpu), deviceName)

}  // namespace braid::test
