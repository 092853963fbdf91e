// Keeps Braid's own threads, and the host memory that a rank's GPU uses, near that GPU.
#pragma once

#include <pthread.h>

#include "topology/interconnect.hpp"

namespace braid::topology {

/// Does nothing if `cores` is empty. A refusal by the system is ignored, since only speed depends on it.
inline void pinThread(pthread_t thread, const Cores& cores) {
  if (cores.none()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (size_t core = 0; core < cores.size(); ++core) {
    if (cores[core]) CPU_SET(core, &set);
  }
  pthread_setaffinity_np(thread, sizeof set, &set);
}

/// Pins the calling thread while it lives. Linux takes a page from the NUMA node of the thread that first touches it,
/// so the host memory that is pinned for a GPU meanwhile lies near those cores. NCCL's init does the same.
class ScopedAffinity {
 public:
  explicit ScopedAffinity(const Cores& cores)
      : isPinned_(cores.any() && pthread_getaffinity_np(pthread_self(), sizeof callers_, &callers_) == 0) {
    if (isPinned_) pinThread(pthread_self(), cores);
  }
  ScopedAffinity(const ScopedAffinity&) = delete;
  ScopedAffinity& operator=(const ScopedAffinity&) = delete;
  ~ScopedAffinity() {
    if (isPinned_) pthread_setaffinity_np(pthread_self(), sizeof callers_, &callers_);
  }

 private:
  cpu_set_t callers_{};
  bool isPinned_;
};

}  // namespace braid::topology
