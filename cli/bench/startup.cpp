#include "bench/startup.hpp"

#include <algorithm>
#include <cstdio>

#include "base/deadline.hpp"
#include "bench/entry_points.hpp"
#include "bench/medians.hpp"
#include "bench/nccl_library.hpp"

namespace braid::bench {
namespace {

class Alone : public Team {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  double largest(double value) override { return value; }
  void share(ncclUniqueId& /*id*/) override {}
};

struct Kind {
  const char* name;
  int count;
  bool isAlone;
};

/// GPU memory comes in pages of 2 MiB, so small figures are averaged over several communicators.
constexpr std::array kKinds{Kind{"first", 1, false}, Kind{"further", 2, false}, Kind{"one-rank", 8, true}};

/// A line with the median time of a suspend and its resume, and the memory that is free between them.
std::string measureSuspend(NcclLibrary& library, Team& team, Workspace& workspace) {
  const auto bytesInUse = [&] {
    team.largest(0);
    const double bytes = workspace.bytesInUse(team.size());
    team.largest(0);
    return bytes;
  };
  std::vector<double> times(5);
  double freed = 0;
  for (double& seconds : times) {
    const double before = bytesInUse();
    auto start = Clock::now();
    if (!library.suspend()) return text("# {} cannot suspend", library.name());
    seconds = team.largest(Seconds(Clock::now() - start).count());
    freed = std::max(freed, team.largest(before - bytesInUse()));
    start = Clock::now();
    library.resume();
    seconds += team.largest(Seconds(Clock::now() - start).count());
  }
  return text("# {} suspends and resumes the first in {:.1f} ms, and frees {:.2f} MiB a rank", library.name(),
              1e3 * medianOf(times), freed / kMiB);
}

}  // namespace

void measureStartup(std::span<const std::string> paths, Team& team, Workspace& workspace) {
  std::byte* buffer = workspace.allocate(sizeof(float));
  const std::array<Work, 1> call{{{Collective::allReduce, ncclFloat32, ncclSum, 1, buffer, buffer}}};
  const auto print = [&](const std::string& line) {
    if (team.rank() == 0) std::puts(line.c_str());
    std::fflush(stdout);  // With many ranks, the next line may take minutes.
  };
  print(text("# Init and a first all-reduce: {} ranks on {}", team.size(), workspace.name()));
  print(text("#{:>7} {:>13} {:>10} {:>11}", "library", "communicator", "time (ms)", "MiB a rank"));
  Alone alone;
  for (const std::string& path : paths) {
    const std::string name = EntryPoints(path).name();
    std::vector<std::unique_ptr<NcclLibrary>> kept;
    for (const Kind& kind : kKinds) {
      team.largest(0);
      const double before = workspace.bytesInUse(team.size());
      team.largest(0);
      const auto start = Clock::now();
      for (int i = 0; i < kind.count; ++i) {
        kept.push_back(openNcclLibrary(path, kind.isAlone ? alone : team, workspace.isGpu()));
        kept.back()->run(call, workspace.stream());
        workspace.synchronize();
      }
      const double seconds = team.largest(Seconds(Clock::now() - start).count());
      const double bytes = team.largest(workspace.bytesInUse(team.size()) - before);
      print(text("{:>8} {:>13} {:>10.1f} {:>11.2f}", name, kind.name, 1e3 * seconds / kind.count,
                 bytes / kMiB / kind.count));
    }
    print(measureSuspend(*kept.front(), team, workspace));
  }
}

}  // namespace braid::bench
