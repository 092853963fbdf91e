#include "bench/nccl_library.hpp"

#include <map>

#include "base/element.hpp"
#include "bench/entry_points.hpp"

namespace braid::bench {
namespace {

class OpenedLibrary : public NcclLibrary {
 public:
  OpenedLibrary(const std::string& path, Team& team, bool onGpu) : api_(path), rank_(team.rank()), ranks_(team.size()) {
    if (!onGpu && api_.braidInit == nullptr) fail(ncclInvalidUsage, "{} is not Braid, so it needs a GPU", path);
    ncclUniqueId id{};
    if (rank_ == 0) check(api_.getUniqueId(&id));
    team.share(id);
    check(api_.braidInit != nullptr ? api_.braidInit(&comm_, ranks_, id, rank_, onGpu ? braidDeviceGpu : braidDeviceCpu)
                                    : api_.init(&comm_, ranks_, id, rank_));
  }
  OpenedLibrary(const OpenedLibrary&) = delete;
  OpenedLibrary& operator=(const OpenedLibrary&) = delete;
  ~OpenedLibrary() override {
    for (void* handle : handles_) api_.deregisterBuffer(comm_, handle);
    (std::uncaught_exceptions() > 0 ? api_.abort : api_.destroy)(comm_);
    for (void* block : blocks_) api_.memFree(block);
  }

  [[nodiscard]] std::string name() const override { return api_.name(); }

  [[nodiscard]] std::string version() const override {
    if (api_.braidVersion != nullptr) return api_.braidVersion();
    int code = 0;
    check(api_.getVersion(&code));
    return text("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
  }

  [[nodiscard]] Machine machine() const override {
    if (api_.braidMachine == nullptr) fail(ncclInvalidUsage, "{} was not built with this program", api_.path());
    Machine machine;
    check(api_.braidMachine(comm_, BRAID_VERSION, sizeof machine, &machine));
    return machine;
  }

  /// Braid's first release has the function only to refuse it.
  bool suspend() override {
    const ncclResult_t result = api_.suspend != nullptr ? api_.suspend(comm_, NCCL_SUSPEND_MEM) : ncclInvalidUsage;
    if (result != ncclInvalidUsage) check(result);
    return result == ncclSuccess;
  }

  void resume() override { check(api_.resume(comm_)); }

  void run(std::span<const Work> calls, cudaStream_t stream) override {
    const bool grouped = calls.size() > 1 || calls.front().collective == Collective::send;
    if (grouped) check(api_.groupStart());
    for (const Work& work : calls) check(call(work, stream));
    if (grouped) check(api_.groupEnd());
    if (calls.front().collective != Collective::putSignal) return;
    ncclWaitSignalDesc_t wait{.opCnt = static_cast<int>(calls.size()), .peer = (rank_ + ranks_ - 1) % ranks_};
    check(present(api_.waitSignal, calls.front())(1, &wait, comm_, stream));
  }

  double predict(std::span<const Work> calls, cudaStream_t stream) override {
    if (api_.groupSimulateEnd == nullptr) fail(ncclInvalidUsage, "{} is too old for --predict", api_.path());
    check(api_.groupStart());
    for (const Work& work : calls) check(call(work, stream));
    ncclSimInfo_t simulated = NCCL_SIM_INFO_INITIALIZER;
    check(api_.groupSimulateEnd(&simulated));
    return simulated.estimatedTime;
  }

  std::byte* allocateRegistered(size_t bytes, Registering how) override {
    if (api_.registerWindow == nullptr) fail(ncclInvalidUsage, "{} is too old for --register", api_.path());
    void* block = nullptr;
    check(api_.memAlloc(&block, bytes));
    blocks_.push_back(block);
    void* handle = nullptr;
    ncclWindow_t window = nullptr;
    check(how == Registering::windows ? api_.registerWindow(comm_, block, bytes, &window, NCCL_WIN_COLL_SYMMETRIC)
                                      : api_.registerBuffer(comm_, block, bytes, &handle));
    windows_[static_cast<std::byte*>(block)] = window;
    return static_cast<std::byte*>(block);
  }

  std::byte* registered(std::byte* start, size_t bytes) override {
    if (api_.registerBuffer == nullptr) fail(ncclInvalidUsage, "{} is too old for --register", api_.path());
    check(api_.registerBuffer(comm_, start, bytes, &handles_.emplace_back()));
    return start;
  }

 private:
  void check(ncclResult_t result) const { api_.check(result); }

  /// Returns `function`, or throws if it is null: older releases of NCCL lack some collectives.
  template <class Function>
  Function* present(Function* function, const Work& work) const {
    if (function == nullptr) fail(ncclInvalidUsage, "{} has no {}", api_.path(), optionName(work.collective));
    return function;
  }

  ncclResult_t call(const Work& work, cudaStream_t stream) const {
    const auto& [collective, type, op, count, input, output, isOnePair] = work;
    switch (collective) {
      case Collective::allReduce:
        return api_.allReduce(input, output, count, type, op, comm_, stream);
      case Collective::broadcast:
        return api_.broadcast(input, output, count, type, 0, comm_, stream);
      case Collective::reduce:
        return api_.reduce(input, output, count, type, op, 0, comm_, stream);
      case Collective::allGather:
        return api_.allGather(input, output, count, type, comm_, stream);
      case Collective::reduceScatter:
        return api_.reduceScatter(input, output, count, type, op, comm_, stream);
      case Collective::allToAll:
        return present(api_.allToAll, work)(input, output, count, type, comm_, stream);
      case Collective::gather:
        return present(api_.gather, work)(input, output, count, type, 0, comm_, stream);
      case Collective::scatter:
        return present(api_.scatter, work)(input, output, count, type, 0, comm_, stream);
      case Collective::putSignal: {
        const auto& [start, window] = *windows_.lower_bound(output);
        return present(api_.putSignal, work)(input, count, type, (rank_ + 1) % ranks_, window, output - start, 0, 0, 0,
                                             comm_, stream);
      }
      default:
        if (work.sends(rank_)) check(api_.send(input, count, type, (rank_ + 1) % ranks_, comm_, stream));
        if (!work.receives(rank_)) return ncclSuccess;
        return api_.receive(output, count, type, (rank_ + ranks_ - 1) % ranks_, comm_, stream);
    }
  }

  const EntryPoints api_;
  std::vector<void*> blocks_;
  std::vector<void*> handles_;
  std::map<std::byte*, ncclWindow_t, std::greater<>> windows_;  ///< By their starts, highest first.
  int rank_;
  int ranks_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

std::string ownLibraryPath() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib" / "libnccl.so.2";
}

std::unique_ptr<NcclLibrary> openNcclLibrary(const std::string& path, Team& team, bool onGpu) {
  return std::make_unique<OpenedLibrary>(path, team, onGpu);
}

}  // namespace braid::bench
