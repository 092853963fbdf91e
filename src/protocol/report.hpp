// What a rank says of itself when the job is surveyed: for a mismatch, for a stall, or for `braid status`.
#pragma once

#include <algorithm>

#include "base/error.hpp"
#include "protocol/status.hpp"

namespace braid {

/// The call for which all ranks must meet on their hosts.
// NOLINTNEXTLINE(performance-enum-size): see Wait::Kind.
enum class Meeting : uint16_t { unknown, sync, split, grow, suspend, resume, window, deviceComm };

/// Completes "waits for all ranks to meet".
inline std::string_view placeOf(Meeting meeting) {
  constexpr std::array<std::string_view, 8> kPlaces{"",
                                                    " before a call, under NCCL_DEBUG=SYNC",
                                                    " in ncclCommSplit",
                                                    " in ncclCommGrow",
                                                    " in ncclCommSuspend",
                                                    " in ncclCommResume",
                                                    " in ncclCommWindowRegister",
                                                    " in ncclDevCommCreate"};
  return kPlaces.at(static_cast<size_t>(meeting));
}

struct Wait {
  enum class Kind : uint16_t {  // NOLINT(performance-enum-size): it leaves no padding to send.
    data,
    credit,
    stream,   ///< A GPU's stream waits with no kernel running, for no peer in particular.
    barrier,  ///< For a Meeting.
    signal,
    put  ///< For a put or a signal to land.
  };

  uint64_t call = 0;  ///< 0 unless it is a collective's.
  uint64_t milliseconds = 0;
  int32_t peer = -1;
  Kind kind = Kind::data;
  Meeting meeting = Meeting::unknown;  ///< Only a barrier has one.

  [[nodiscard]] double seconds() const { return static_cast<double>(milliseconds) / 1000; }

  /// Completes "waits ...".
  [[nodiscard]] std::string toString() const {
    if (kind == Kind::barrier) return text("for all ranks to meet{}", placeOf(meeting));
    if (kind == Kind::stream) return text("in call {}", call);
    if (kind == Kind::signal) return text("for a signal from rank {}", peer);
    if (kind == Kind::put) return text("to put to rank {}", peer);
    if (call == 0) return text("to {} rank {}", kind == Kind::data ? "receive from" : "send to", peer);
    return text("in call {} for {} from rank {}", call, kind == Kind::data ? "data" : "credits", peer);
  }
};

struct LinkTraffic {
  uint64_t peer = 0;
  uint64_t bytes = 0;
  uint64_t creditWaitNanoseconds = 0;
};

struct RankReport {
  enum class State : uint32_t {  // NOLINT(performance-enum-size): it leaves no padding to send.
    unheard,                     ///< It did not answer in time.
    running,
    failed,
    revoked,
    gone,
    suspended
  };

  struct Head {
    uint64_t lastCall = 0;
    uint64_t barriers = 0;  ///< How many it has come to.
    int32_t rank = 0;
    int32_t process = 0;
    int32_t device = -1;  ///< The CUDA device, or -1.
    State state = State::unheard;
  };

  Head head;
  std::string host;
  std::string group;                  ///< The name that the program has given the communicator, if any.
  std::string cause;                  ///< Why it has failed or is gone.
  std::vector<LoggedCall> calls;      ///< Oldest first.
  std::vector<LoggedCall> transfers;  ///< Numbered by peer and direction, as they were enqueued.
  std::vector<Wait> waits;            ///< Longest first.
  std::vector<LinkTraffic> traffic;

  [[nodiscard]] bool hasAnswered() const { return head.state != State::unheard && head.state != State::gone; }
  [[nodiscard]] std::string name() const {
    return text("rank {} (host {}, process {})", head.rank, host, head.process);
  }

  /// Null if the report does not have it.
  [[nodiscard]] const Signature* call(uint64_t number) const {
    const auto found = std::ranges::find(calls, number, &LoggedCall::number);
    return found != calls.end() ? &found->signature : nullptr;
  }

  /// What the rank is doing, as in "waits to receive from rank 1".
  [[nodiscard]] std::string activity() const {
    if (head.state == State::unheard) return "does not answer, and may be stopped";
    if (head.state == State::gone) return cause;
    if (head.state == State::failed) return "has failed: " + cause;
    if (head.state == State::revoked) return "has revoked the communicator";
    if (!waits.empty()) return text("has waited {:.1f} s {}", waits.front().seconds(), waits.front().toString());
    if (head.state == State::suspended) return "has suspended the communicator";
    return head.lastCall == 0 ? "has run no collective yet" : text("has got as far as call {}", head.lastCall);
  }

  void appendTo(std::vector<std::byte>& bytes) const {
    const auto append = [&](std::span<const std::byte> part) { bytes.insert(bytes.end(), part.begin(), part.end()); };
    append(std::as_bytes(std::span(&head, 1)));
    forEachList(*this, [&](const auto& list) {
      const auto length = static_cast<uint32_t>(list.size());
      append(std::as_bytes(std::span(&length, 1)));
      append(std::as_bytes(std::span(list)));
    });
  }

  /// Takes a report off the front of `rest`. Throws if there is none that a job of this size can make.
  static RankReport decode(std::span<const std::byte>& rest, int ranks) {
    const auto take = [&](std::span<std::byte> to) {
      require(to.size() <= rest.size());
      std::copy_n(rest.begin(), to.size(), to.begin());
      rest = rest.subspan(to.size());
    };
    RankReport report;
    take(std::as_writable_bytes(std::span(&report.head, 1)));
    forEachList(report, [&](auto& list) {
      uint32_t length = 0;
      take(std::as_writable_bytes(std::span(&length, 1)));
      require(length <= rest.size() / sizeof list[0]);
      list.resize(length);
      take(std::as_writable_bytes(std::span(list)));
    });
    require(report.head.rank >= 0 && report.head.rank < ranks && report.head.state <= State::suspended);
    for (const auto* list : {&report.calls, &report.transfers}) {
      for (const LoggedCall& logged : *list) require(isSound(logged.signature));
    }
    for (const Wait& wait : report.waits) {
      require(wait.kind <= Wait::Kind::put && wait.meeting <= Meeting::deviceComm && wait.peer < ranks);
      require(wait.peer >= (wait.kind == Wait::Kind::stream || wait.kind == Wait::Kind::barrier ? -1 : 0));
    }
    for (const LinkTraffic& link : report.traffic) require(link.peer < static_cast<uint64_t>(ranks));
    return report;
  }

  /// Whether it can be printed.
  static bool isSound(const Signature& signature) {
    return signature.collective <= Collective::waitSignal && signature.type < kTypes.size() &&
           signature.op <= Operator::bitXor;
  }

 private:
  template <class Report, class Visitor>
  static void forEachList(Report& report, Visitor visit) {
    visit(report.host);
    visit(report.group);
    visit(report.cause);
    visit(report.calls);
    visit(report.transfers);
    visit(report.waits);
    visit(report.traffic);
  }

  static void require(bool holds) {
    if (!holds) fail(ncclInternalError, "a rank's report is malformed");
  }
};

}  // namespace braid
