// Asks the kernel whether a peer's process on this machine has exited. A death normally shows as closed sockets, but a
// child made by a raw clone system call keeps its parent's sockets open.
#pragma once

#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <cerrno>

#include "base/descriptor.hpp"

namespace braid {

/// Identifies this process's PID namespace within its machine. 0 if it is unknown.
inline uint64_t pidNamespace() {
  struct stat link{};
  return stat("/proc/self/ns/pid", &link) == 0 ? link.st_ino : 0;
}

/// True also for a zombie, and false if the kernel will not say.
inline bool hasExited(pid_t process) {
  const Descriptor handle(static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
  if (!handle) return errno == ESRCH;
  pollfd end{handle.get(), POLLIN, 0};
  return poll(&end, 1, 0) > 0;
}

}  // namespace braid
