// Where `braid status` asks. Each rank listens on an abstract Unix socket, which leaves nothing behind. It sends a
// caller of its own user the job's size at once, as an int32_t, then every rank's report, and hangs up. It reads
// nothing.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/text.hpp"

namespace braid {

struct StatusSocket {
  /// Process, job and rank follow it, with slashes between them.
  static std::string prefix() { return text("braid-status/{}/", geteuid()); }
  static std::string nameOf(uint64_t job, int rank) { return text("{}{}/{:016x}/{}", prefix(), getpid(), job, rank); }

  explicit StatusSocket(std::string_view name)
      : length(offsetof(sockaddr_un, sun_path) + 1 + name.copy(&local.sun_path[1], sizeof local.sun_path - 1)) {}

  [[nodiscard]] const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&local); }

  /// Anyone can take or call an abstract name, so both sides must ask the kernel.
  static bool leadsToOwnUser(int connection) {
    ucred peer{};
    socklen_t size = sizeof peer;
    return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
  }

  sockaddr_un local{.sun_family = AF_UNIX};
  socklen_t length;
};

}  // namespace braid
