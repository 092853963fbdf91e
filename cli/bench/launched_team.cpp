#include "bench/launched_team.hpp"

#include "bench/entry_points.hpp"
#include "bench/nccl_library.hpp"

namespace braid::bench {
namespace {

class LaunchedTeam : public Team {
 public:
  explicit LaunchedTeam(const braidLaunch_t& launch) : launch_(launch) {
    ncclUniqueId id{};
    api_.check(api_.braidLaunchId(&id));
    api_.check(api_.braidInit(&comm_, launch.nranks, id, launch.rank, braidDeviceCpu));
  }
  LaunchedTeam(const LaunchedTeam&) = delete;
  LaunchedTeam& operator=(const LaunchedTeam&) = delete;
  ~LaunchedTeam() override { api_.destroy(comm_); }

  [[nodiscard]] int rank() const override { return launch_.rank; }
  [[nodiscard]] int size() const override { return launch_.nranks; }

  double largest(double value) override {
    api_.check(api_.allReduce(&value, &value, 1, ncclFloat64, ncclMax, comm_, nullptr));
    return value;
  }

  void share(ncclUniqueId& id) override {
    api_.check(api_.broadcast(&id, &id, sizeof id, ncclUint8, 0, comm_, nullptr));
  }

 private:
  const EntryPoints api_{ownLibraryPath()};
  braidLaunch_t launch_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

braidLaunch_t findLaunch() {
  const EntryPoints api(ownLibraryPath());
  braidLaunch_t launch{};
  api.check(api.braidLaunch(&launch));
  return launch;
}

std::unique_ptr<Team> joinLaunch(const braidLaunch_t& launch) { return std::make_unique<LaunchedTeam>(launch); }

}  // namespace braid::bench
