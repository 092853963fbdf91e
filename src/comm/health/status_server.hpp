// Answers `braid status`, without ever waiting for it.
#pragma once

#include <poll.h>

#include <cerrno>
#include <list>

#include "base/deadline.hpp"
#include "base/descriptor.hpp"
#include "bootstrap/atfork.hpp"
#include "protocol/report.hpp"
#include "protocol/status_socket.hpp"

namespace braid {

class StatusServer {
 public:
  StatusServer(uint64_t job, int rank, int ranks)
      : ranks_(ranks),
        listener_(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open the status socket") {
    const StatusSocket place(StatusSocket::nameOf(job, rank));
    if (bind(listener_.get(), place.address(), place.length) != 0 || listen(listener_.get(), kMaxCallers) != 0) {
      failErrno("listen on the status socket");
    }
    closeInChildren(listener_.get());
  }
  StatusServer(const StatusServer&) = delete;
  StatusServer& operator=(const StatusServer&) = delete;
  ~StatusServer() { forgetInChildren(listener_.get()); }

  void watch(std::vector<pollfd>& watched) const {
    if (takesCallers()) watched.push_back({listener_.get(), POLLIN, 0});
    for (const Caller& caller : callers_) {
      if (!caller.unsent.empty()) watched.push_back({caller.connection.get(), POLLOUT, 0});
    }
  }

  /// Returns whether a caller waits for reply().
  bool serve() {
    if (takesCallers()) admit();
    callers_.remove_if([](Caller& caller) { return !caller.unsent.empty() && !sendSome(caller); });
    return std::ranges::any_of(callers_, [](const Caller& caller) { return caller.unsent.empty(); });
  }

  void reply(std::span<const RankReport> reports) {
    for (Caller& caller : callers_) {
      if (!caller.unsent.empty()) continue;
      for (const RankReport& report : reports) report.appendTo(caller.unsent);
    }
  }

 private:
  static constexpr size_t kMaxCallers = 16;
  static constexpr Seconds kTimeToRead{10};
  static constexpr std::chrono::seconds kPauseWithoutDescriptors{1};

  struct Caller {
    Descriptor connection;
    Deadline deadline{kTimeToRead};
    std::vector<std::byte> unsent;
  };

  [[nodiscard]] bool takesCallers() const { return callers_.size() < kMaxCallers && Clock::now() >= pausedUntil_; }

  void admit() {
    Descriptor connection(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!connection && errno != EAGAIN) pausedUntil_ = Clock::now() + kPauseWithoutDescriptors;
    if (connection && StatusSocket::leadsToOwnUser(connection.get()) &&
        send(connection.get(), &ranks_, sizeof ranks_, MSG_NOSIGNAL) == sizeof ranks_) {
      callers_.push_back({std::move(connection)});
    }
  }

  /// Returns whether there is more to do.
  static bool sendSome(Caller& caller) {
    const ssize_t sent = send(caller.connection.get(), caller.unsent.data(), caller.unsent.size(), MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN && !caller.deadline.expired();
    caller.unsent.erase(caller.unsent.begin(), caller.unsent.begin() + sent);
    return !caller.unsent.empty();
  }

  int32_t ranks_;
  Descriptor listener_;
  std::list<Caller> callers_;
  Clock::time_point pausedUntil_;
};

}  // namespace braid
