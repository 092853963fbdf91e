// Keeps Braid's own threads on the cores nearest to a rank's GPU.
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

}  // namespace braid::topology
