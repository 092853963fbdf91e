// Asks every rank for its report, and answers others who ask. Many ranks notice one fault at once, so of the surveys
// for one purpose only that of the lowest rank goes on.
#pragma once

#include "base/system.hpp"
#include "comm/health/health.hpp"

namespace braid {

/// Of the control ring's notices.
enum class Topic : uint8_t { question, claim, invitation };

struct Question {
  enum class Purpose : uint32_t { mismatch, stall, timeout, status };  // NOLINT(performance-enum-size): no padding.

  uint64_t call = 0;  ///< The collective in question, if any.
  Purpose purpose = Purpose::status;
  int32_t asker = 0;
};

/// For the control ring's thread only.
class Surveys {
 public:
  /// Indexed by rank, with what is known of those that did not answer.
  using Conclusion = std::function<void(std::vector<RankReport>)>;
  /// This rank's report. Unless `now` is set, it may decline, to be asked again.
  using Reporter = std::function<std::optional<RankReport>(const Question&, bool now)>;

  Surveys(ControlRing& ring, const Health& health, int rank, int ranks, Reporter reporter)
      : ring_(ring), health_(health), rank_(rank), ranks_(ranks), reporter_(std::move(reporter)) {}

  /// Does nothing while a survey for that purpose is under way. `conclude` is dropped if a lower rank's overtakes it.
  void ask(Question::Purpose purpose, uint64_t call, Conclusion conclude) {
    if (isUnderWay(purpose)) return;
    const Question question{call, purpose, rank_};
    const auto id = randomValue<uint64_t>();
    own_[purpose] = {id, Clock::now() + timeFor(purpose), {}, std::move(conclude)};
    owed_.push_back({id, question, Clock::now()});
    ring_.publish(static_cast<uint8_t>(Topic::question), id, bytesOf(question));
  }

  [[nodiscard]] bool isUnderWay(Question::Purpose purpose) const {
    return own_.contains(purpose) || leaderOf(purpose).has_value();
  }

  /// Returns whether to pass it on.
  bool hear(uint64_t id, const Question& question) {
    if (question.purpose != Question::Purpose::status) {
      const int leader = own_.contains(question.purpose) ? rank_ : leaderOf(question.purpose).value_or(ranks_);
      if (leader < question.asker) return false;
      own_.erase(question.purpose);
      leaders_[question.purpose] = {question.asker, Clock::now() + timeFor(question.purpose) + kTimeToTravel};
    }
    owed_.push_back({id, question, Clock::now()});
    return true;
  }

  void take(uint64_t id, const RankReport& report) {
    for (auto& [purpose, survey] : own_) {
      if (survey.id == id) survey.answers[report.head.rank] = report;
    }
  }

  /// Returns whether it should be called again soon.
  bool advance() {
    std::erase_if(owed_, [&](const Debt& debt) { return pay(debt); });
    for (auto next = own_.begin(); next != own_.end();) {
      const auto current = next++;
      if (Clock::now() < current->second.deadline && !isComplete(current->second)) continue;
      Survey survey = std::move(own_.extract(current).mapped());
      std::vector<RankReport> reports(ranks_);
      for (int rank = 0; rank < ranks_; ++rank) {
        reports[rank] = survey.answers.contains(rank) ? std::move(survey.answers[rank]) : health_.knownOf(rank);
      }
      survey.conclude(std::move(reports));
    }
    return !owed_.empty() || !own_.empty();
  }

 private:
  /// How long a rank may put off its answer, so that it has a version of the call to give.
  static constexpr std::chrono::milliseconds kTimeToCatchUp{800};
  static constexpr std::chrono::milliseconds kTimeToTravel{700};

  struct Survey {
    uint64_t id = 0;
    Clock::time_point deadline;
    std::map<int, RankReport> answers;
    Conclusion conclude;
  };

  struct Debt {
    uint64_t id = 0;
    Question question;
    Clock::time_point since;
  };

  struct Leader {
    int rank = 0;
    Clock::time_point until;
  };

  static std::chrono::milliseconds timeFor(Question::Purpose purpose) {
    return purpose == Question::Purpose::mismatch ? kTimeToCatchUp + kTimeToTravel : kTimeToTravel;
  }

  [[nodiscard]] std::optional<int> leaderOf(Question::Purpose purpose) const {
    const auto found = leaders_.find(purpose);
    if (found == leaders_.end() || Clock::now() > found->second.until) return std::nullopt;
    return health_.absenceOf(found->second.rank) == DepartureKind::none ? std::optional(found->second.rank)
                                                                        : std::nullopt;
  }

  [[nodiscard]] bool isComplete(const Survey& survey) const {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (!survey.answers.contains(rank) && !isGone(health_.absenceOf(rank))) return false;
    }
    return true;
  }

  bool pay(const Debt& debt) {
    const auto report = reporter_(debt.question, Clock::now() - debt.since > kTimeToCatchUp);
    if (!report) return false;
    if (debt.question.asker == rank_) {
      take(debt.id, *report);
    } else {
      Bytes body;
      report->appendTo(body);
      ring_.answer(debt.id, body);
    }
    return true;
  }

  ControlRing& ring_;
  const Health& health_;
  int rank_;
  int ranks_;
  Reporter reporter_;
  std::map<Question::Purpose, Survey> own_;
  std::map<Question::Purpose, Leader> leaders_;
  std::vector<Debt> owed_;
};

}  // namespace braid
