// The log's count of zero-copy calls shows whether a call used zero copy.
#pragma once

#include <sys/mman.h>

#include <fstream>

#include "api/cuda/helpers.hpp"

namespace braid::test {

/// Gives `body` a communicator, and returns how many calls on it used zero copy.
inline int countZeroCopies(Rank& rank, Environment environment, const std::function<void(ncclComm_t)>& body) {
  const std::string log = "/proc/self/fd/" + std::to_string(memfd_create("log", 0));
  environment.insert({{"NCCL_DEBUG", "INFO"}, {"NCCL_DEBUG_SUBSYS", "INIT,REG"}, {"NCCL_DEBUG_FILE", log}});
  rank.setEnvironment(environment);
  ncclComm_t comm = rank.connect();
  body(comm);
  EXPECT_OK(ncclCommDestroy(comm));
  const std::string lines = (std::ostringstream() << std::ifstream(log).rdbuf()).str();
  const size_t end = lines.find(" calls with zero copy");
  EXPECT_NE(end, std::string::npos) << lines;
  return std::stoi(lines.substr(lines.rfind(' ', end - 1)));
}

inline Environment simple() { return {{"NCCL_PROTO", "Simple"}, {"NCCL_ALGO", "OneShot,TwoShot"}}; }

inline void run(const Rank& rank, ncclComm_t comm, const Recipe& recipe, const Placer& place) {
  const Operation operation(rank, recipe, place);
  ASSERT_OK(operation.enqueue(comm, rank.stream));
  operation.check();
}

/// Zero copy needs the ranks' kernels to run side by side, so without MPS these tests check only the results.
inline void expectZeroCopies(int found, int expected) {
  if (getenv("CUDA_MPS_PIPE_DIRECTORY") != nullptr) {
    EXPECT_EQ(found, expected);
  }
}

}  // namespace braid::test
