// The processes of peers on this machine. A child made without fork() keeps its parent's sockets open, so that only the
// kernel can tell of the parent's death.
#pragma once

#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <cerrno>

#include "base/descriptor.hpp"

namespace braid {

/// Equal for processes of one machine whose ids mean the same. 0 if it is unknown.
inline uint64_t pidNamespace() {
  struct stat link{};
  return stat("/proc/self/ns/pid", &link) == 0 ? link.st_ino : 0;
}

/// True also if its parent has not yet collected it, and false if the kernel will not say.
inline bool hasExited(pid_t process) {
  const Descriptor handle(static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
  if (!handle) return errno == ESRCH;
  pollfd end{handle.get(), POLLIN, 0};
  return poll(&end, 1, 0) > 0;
}

}  // namespace braid
