// Watches over one rank from the control ring's thread, and turns what it sees into errors and reports.
//
// Ranks whose calls differ may exchange no data at all. So a rank that has waited a while, or that leaves, publishes a
// claim: its last few calls. Every rank checks claims against its own log, as it comes to those calls, and a conflict
// starts a survey, as an unexpected header does. Equal claims count as one, so a stall costs one message to each rank.
#pragma once

#include "comm/health/activity.hpp"
#include "comm/health/status_server.hpp"
#include "comm/health/surveys.hpp"
#include "comm/health/tracer.hpp"
#include "comm/init/parent_state.hpp"

namespace braid {

class Watchdog : public ControlRing::Observer {
 public:
  /// What exists once the ranks have connected. It must outlive the ring.
  struct Subject {
    Executor* executor = nullptr;
    StreamControl* streams = nullptr;  ///< Null on a CPU.
    const Proxy* proxy = nullptr;
    const Tracer* tracer = nullptr;
    uint64_t job = 0;
    int device = Device::kCpu;
    std::map<int, pid_t> processes;  ///< Of the ranks whose ids are certain to mean the same here.
  };

  Watchdog(Health& health, Invitations& invitations, int rank, int ranks, const DiagnosticSettings& settings);

  /// Both come once, in this order, and the first before the ring is joined.
  void listenTo(ControlRing& ring);
  void attach(Subject subject);
  /// Once the ring has ended.
  void detach() { server_.reset(); }

  // Any thread may call these.
  void setTimeout(Seconds limit) { timeout_.store(limit.count(), std::memory_order_relaxed); }
  /// Leaves this rank's last calls with the others, who cannot ask for them later.
  void publishLastCalls();
  TransferLog& transfers() { return transfers_; }
  GroupLog& groups() { return groups_; }

  void peerFailed(const Error& error) override { health_.stop(error); }
  void peerDeparted(int rank, DepartureKind how) override;
  bool noticed(const ControlMessage& notice) override;
  void answered(const ControlMessage& answer) override;
  void watch(std::vector<pollfd>& watched) override;
  std::chrono::milliseconds tick() override;
  [[nodiscard]] std::string describeDeparture(int rank, DepartureKind how) const override {
    return health_.describeDeparture(rank, how);
  }

 private:
  using Purpose = Question::Purpose;

  [[nodiscard]] bool isAttached() const { return attached_.load(std::memory_order_acquire); }
  [[nodiscard]] Status& status() const { return subject_.executor->status(); }
  [[nodiscard]] bool hasFailed() const { return health_.failure().get() != nullptr; }
  std::optional<RankReport> report(const Question& question, bool now);

  void sample();
  void settleDepartures();
  void checkProxy();
  void checkConnections();
  void checkAwaitedRanks();
  void checkForStall(const Wait& longest);
  void logCredits(bool totals);

  void publishClaim();
  void checkClaims();
  void explainFault();
  void inquire(uint64_t call);

  Health& health_;
  Invitations& invitations_;
  const int rank_;
  const int ranks_;
  const double stallWarning_;
  std::atomic<double> timeout_;
  ControlRing* ring_ = nullptr;
  std::unique_ptr<Surveys> surveys_;
  TransferLog transfers_;
  GroupLog groups_;

  Subject subject_;
  std::optional<StatusServer> server_;
  std::atomic<bool> attached_{false};  ///< Publishes the two above.

  WaitWatch waits_;
  Clock::time_point nextSample_;
  std::deque<RankReport> claims_;
  std::map<int, Clock::time_point> unsettled_;  ///< Departed ranks whose data may still be on its way, and since when.
  std::map<int, Clock::time_point> broken_;
  std::optional<Clock::time_point> proxyFailedAt_;
  std::optional<int> vanished_;  ///< The first rank that went without a goodbye.
  Clock::time_point stallReportedAt_;
  uint64_t stallReportedIn_ = 0;

  std::mutex creditsMutex_;
  std::vector<PeerTraffic> loggedTraffic_;
};

}  // namespace braid
