// `braid status`: shows what each rank of this user's running jobs is doing.
#pragma once

#include <cstddef>
#include <vector>

namespace braid::cli {

struct StatusOptions {
  bool asJson = false;
  std::vector<int> processes;  ///< If not empty, only the jobs of these process ids are shown.
  size_t calls = 3;            ///< How many of each rank's last calls are shown.
};

void showStatus(const StatusOptions& options);

}  // namespace braid::cli
