#include "bench/nccl_library.hpp"

#include <braid.h>
#include <dlfcn.h>

#include <filesystem>

#include "base/element.hpp"
#include "base/error.hpp"

namespace braid::bench {
namespace {

class NcclLibrary : public Library {
 public:
  NcclLibrary(const std::string& path, Team& team, bool onGpu)
      // Never closed: NCCL leaves threads and exit handlers behind.
      : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)), rank_(team.rank()), ranks_(team.size()) {
    if (!onGpu && braidInit_ == nullptr) fail(ncclInvalidUsage, "{} is not Braid, so it needs a GPU", path);
    ncclUniqueId id{};
    if (rank_ == 0) check(getUniqueId_(&id));
    team.share(id);
    check(braidInit_ != nullptr ? braidInit_(&comm_, ranks_, id, rank_, onGpu ? braidDeviceGpu : braidDeviceCpu)
                                : init_(&comm_, ranks_, id, rank_));
  }
  NcclLibrary(const NcclLibrary&) = delete;
  NcclLibrary& operator=(const NcclLibrary&) = delete;
  ~NcclLibrary() override { (std::uncaught_exceptions() > 0 ? abort_ : destroy_)(comm_); }

  [[nodiscard]] std::string name() const override { return braidVersion_ != nullptr ? "Braid" : "NCCL"; }

  [[nodiscard]] std::string version() const override {
    if (braidVersion_ != nullptr) return braidVersion_();
    int code = 0;
    check(getVersion_(&code));
    return text("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
  }

  void run(std::span<const Work> calls, cudaStream_t stream) override {
    const bool grouped = calls.size() > 1 || calls.front().collective == Collective::send;
    if (grouped) check(groupStart_());
    for (const Work& work : calls) check(call(work, stream));
    if (grouped) check(groupEnd_());
  }

 private:
  void* find(const char* symbol, bool isRequired) const {
    if (handle_ == nullptr) fail(ncclInvalidArgument, "cannot open {}", dlerror());
    void* address = dlsym(handle_, symbol);
    if (address == nullptr && isRequired) fail(ncclInvalidArgument, "{} has no {}", path_, symbol);
    return address;
  }

  void check(ncclResult_t result) const {
    if (result != ncclSuccess) fail(result, "{}: {}: {}", name(), errorString_(result), lastError_(nullptr));
  }

  /// Older NCCLs lack some collectives.
  template <class Function>
  Function* present(Function* function, const Work& work) const {
    if (function == nullptr) fail(ncclInvalidUsage, "{} has no {}", path_, optionName(work.collective));
    return function;
  }

  ncclResult_t call(const Work& work, cudaStream_t stream) const {
    const auto& [collective, type, count, input, output] = work;
    switch (collective) {
      case Collective::allReduce:
        return allReduce_(input, output, count, type, ncclSum, comm_, stream);
      case Collective::broadcast:
        return broadcast_(input, output, count, type, 0, comm_, stream);
      case Collective::reduce:
        return reduce_(input, output, count, type, ncclSum, 0, comm_, stream);
      case Collective::allGather:
        return allGather_(input, output, count, type, comm_, stream);
      case Collective::reduceScatter:
        return reduceScatter_(input, output, count, type, ncclSum, comm_, stream);
      case Collective::allToAll:
        return present(allToAll_, work)(input, output, count, type, comm_, stream);
      case Collective::gather:
        return present(gather_, work)(input, output, count, type, 0, comm_, stream);
      case Collective::scatter:
        return present(scatter_, work)(input, output, count, type, 0, comm_, stream);
      default:
        check(send_(input, count, type, (rank_ + 1) % ranks_, comm_, stream));
        return receive_(output, count, type, (rank_ + ranks_ - 1) % ranks_, comm_, stream);
    }
  }

  std::string path_;
  void* handle_;
  int rank_;
  int ranks_;
  ncclComm_t comm_ = nullptr;

  // NOLINTBEGIN(bugprone-macro-parentheses)
#define BRAID_BIND(member, symbol, isRequired) \
  decltype(&symbol) member = reinterpret_cast<decltype(&symbol)>(find(#symbol, isRequired))
  // NOLINTEND(bugprone-macro-parentheses)
  BRAID_BIND(getVersion_, ncclGetVersion, true);
  BRAID_BIND(errorString_, ncclGetErrorString, true);
  BRAID_BIND(lastError_, ncclGetLastError, true);
  BRAID_BIND(getUniqueId_, ncclGetUniqueId, true);
  BRAID_BIND(init_, ncclCommInitRank, true);
  BRAID_BIND(destroy_, ncclCommDestroy, true);
  BRAID_BIND(abort_, ncclCommAbort, true);
  BRAID_BIND(groupStart_, ncclGroupStart, true);
  BRAID_BIND(groupEnd_, ncclGroupEnd, true);
  BRAID_BIND(allReduce_, ncclAllReduce, true);
  BRAID_BIND(broadcast_, ncclBroadcast, true);
  BRAID_BIND(reduce_, ncclReduce, true);
  BRAID_BIND(allGather_, ncclAllGather, true);
  BRAID_BIND(reduceScatter_, ncclReduceScatter, true);
  BRAID_BIND(send_, ncclSend, true);
  BRAID_BIND(receive_, ncclRecv, true);
  BRAID_BIND(allToAll_, ncclAlltoAll, false);
  BRAID_BIND(gather_, ncclGather, false);
  BRAID_BIND(scatter_, ncclScatter, false);
  BRAID_BIND(braidVersion_, braidGetVersionString, false);
  BRAID_BIND(braidInit_, braidCommInitRank, false);
#undef BRAID_BIND
};

}  // namespace

std::string ownLibraryPath() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib" / "libnccl.so.2";
}

std::unique_ptr<Library> openNcclLibrary(const std::string& path, Team& team, bool onGpu) {
  // A bare file name would be looked for on the library path.
  return std::make_unique<NcclLibrary>(std::filesystem::absolute(path), team, onGpu);
}

}  // namespace braid::bench
