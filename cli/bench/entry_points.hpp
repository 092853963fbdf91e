// The functions of a libnccl.so.2, Braid's or another, that is opened at run time. Optional ones are null if missing.
#pragma once

#include <braid.h>
#include <dlfcn.h>

#include <filesystem>

#include "api/machine_query.hpp"
#include "base/error.hpp"

namespace braid::bench {

class EntryPoints {
 public:
  /// The library is never closed, since NCCL leaves threads and exit handlers behind.
  explicit EntryPoints(const std::string& path)
      // The path is made absolute, or dlopen would look for a bare file name on the library path.
      : path_(std::filesystem::absolute(path)), handle_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {}

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string name() const { return braidVersion != nullptr ? "Braid" : "NCCL"; }

  void check(ncclResult_t result) const {
    if (result != ncclSuccess) fail(result, "{}: {}: {}", name(), errorString(result), lastError(nullptr));
  }

 private:
  void* find(const char* symbol, bool isRequired) const {
    if (handle_ == nullptr) fail(ncclInvalidArgument, "cannot open {}", dlerror());
    void* address = dlsym(handle_, symbol);
    if (address == nullptr && isRequired) fail(ncclInvalidArgument, "{} has no {}", path_, symbol);
    return address;
  }

  std::string path_;
  void* handle_;

 public:
  // NOLINTBEGIN(bugprone-macro-parentheses)
#define BRAID_BIND(member, symbol, isRequired) \
  decltype(&symbol) member = reinterpret_cast<decltype(&symbol)>(find(#symbol, isRequired))
  // NOLINTEND(bugprone-macro-parentheses)
  BRAID_BIND(getVersion, ncclGetVersion, true);
  BRAID_BIND(errorString, ncclGetErrorString, true);
  BRAID_BIND(lastError, ncclGetLastError, true);
  BRAID_BIND(getUniqueId, ncclGetUniqueId, true);
  BRAID_BIND(init, ncclCommInitRank, true);
  BRAID_BIND(destroy, ncclCommDestroy, true);
  BRAID_BIND(abort, ncclCommAbort, true);
  BRAID_BIND(groupStart, ncclGroupStart, true);
  BRAID_BIND(groupEnd, ncclGroupEnd, true);
  BRAID_BIND(groupSimulateEnd, ncclGroupSimulateEnd, false);
  BRAID_BIND(allReduce, ncclAllReduce, true);
  BRAID_BIND(broadcast, ncclBroadcast, true);
  BRAID_BIND(reduce, ncclReduce, true);
  BRAID_BIND(allGather, ncclAllGather, true);
  BRAID_BIND(reduceScatter, ncclReduceScatter, true);
  BRAID_BIND(send, ncclSend, true);
  BRAID_BIND(receive, ncclRecv, true);
  BRAID_BIND(allToAll, ncclAlltoAll, false);
  BRAID_BIND(gather, ncclGather, false);
  BRAID_BIND(scatter, ncclScatter, false);
  BRAID_BIND(putSignal, ncclPutSignal, false);
  BRAID_BIND(waitSignal, ncclWaitSignal, false);
  BRAID_BIND(braidVersion, braidGetVersionString, false);
  BRAID_BIND(braidInit, braidCommInitRank, false);
  BRAID_BIND(memAlloc, ncclMemAlloc, false);
  BRAID_BIND(memFree, ncclMemFree, false);
  BRAID_BIND(registerBuffer, ncclCommRegister, false);
  BRAID_BIND(deregisterBuffer, ncclCommDeregister, false);
  BRAID_BIND(registerWindow, ncclCommWindowRegister, false);
  BRAID_BIND(suspend, ncclCommSuspend, false);
  BRAID_BIND(resume, ncclCommResume, false);
  BRAID_BIND(braidLaunch, braidGetLaunch, false);
  BRAID_BIND(braidLaunchId, braidGetLaunchId, false);
  BRAID_BIND(braidMachine, braidCommGetMachineInternal, false);
#undef BRAID_BIND
};

}  // namespace braid::bench
