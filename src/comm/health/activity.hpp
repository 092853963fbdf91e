// What a rank has been doing, for the watchdog's reports: the collectives that its executor has begun, the calls that
// its host has enqueued, and how long its waits have lasted.
#pragma once

#include <map>

#include "base/deadline.hpp"
#include "protocol/report.hpp"
#include "protocol/tagged_digest.hpp"

namespace braid {

/// Reads the log of collectives in the status page, a ring buffer that the executor writes to meanwhile.
class CallLog {
 public:
  explicit CallLog(const Status& status) : status_(status) {}

  /// The number of the latest collective that has begun. A relaxed read is enough for a number alone.
  [[nodiscard]] uint64_t last() const {
    uint64_t number = 0;
    for (const LoggedCall& entry : status_.log) number = std::max(number, loadRelaxed(entry.number));
    return number;
  }

  /// Empty if the call has not begun, or is no longer in the log.
  [[nodiscard]] std::optional<Signature> find(uint64_t number) const {
    const LoggedCall& entry = status_.log[number % Status::kLogSize];
    if (number == 0 || loadAcquire(entry.number) != number) return std::nullopt;
    const Words first = wordsOf(entry);
    // The executor does not store an entry atomically. So the entry is read twice with acquire loads, as under a
    // sequence lock, and the oldest entry, which is the next to be overwritten, counts as gone.
    const bool isSafe = loadRelaxed(status_.log[(number - 1) % Status::kLogSize].number) < number;
    const auto signature = std::bit_cast<Signature>(first);
    const bool isSteady = first == wordsOf(entry) && loadAcquire(entry.number) == number;
    return isSafe && isSteady && RankReport::isSound(signature) ? std::optional(signature) : std::nullopt;
  }

  /// Up to `count` calls that end with `number`, oldest first.
  [[nodiscard]] std::vector<LoggedCall> upTo(uint64_t number, uint64_t count) const {
    std::vector<LoggedCall> calls;
    for (uint64_t back = std::min(number, count); back-- > 0;) {
      if (const auto signature = find(number - back)) calls.push_back({number - back, *signature});
    }
    return calls;
  }

 private:
  using Words = std::array<uint64_t, Status::kSignatureWords>;

  static Words wordsOf(const LoggedCall& entry) {
    Words words{};
    for (size_t i = 0; i < words.size(); ++i) {
      words[i] = loadAcquire(reinterpret_cast<const uint64_t*>(&entry.signature)[i]);
    }
    return words;
  }

  const Status& status_;
};

/// What the host has enqueued and the executor's log lacks: sends, receives, one-sided calls, and the collectives of
/// groups. A call in a graph counts once, at its capture. Any thread may use it.
class EnqueueLog {
 public:
  void addTransfers(std::span<const Task> transfers) {
    const std::scoped_lock lock(mutex_);
    for (const Task& task : transfers) {
      uint64_t& count = counts_[{task.signature.root, task.signature.collective}];
      transfers_[total_++ % transfers_.size()] = {++count, task.signature};
    }
  }

  /// The last `count` sends and receives at most, oldest first, with that peer or with any.
  [[nodiscard]] std::vector<LoggedCall> latestTransfers(size_t count, std::optional<int> peer = std::nullopt) const {
    const std::scoped_lock lock(mutex_);
    std::vector<LoggedCall> found;
    for (uint64_t back = 1; back <= std::min<uint64_t>(total_, transfers_.size()) && found.size() < count; ++back) {
      const LoggedCall& entry = transfers_[(total_ - back) % transfers_.size()];
      if (!peer || entry.signature.root == *peer) found.push_back(entry);
    }
    std::ranges::reverse(found);
    return found;
  }

  /// Records a group's collectives. A group runs in an order that depends on its calls' sizes, so the call in which
  /// ranks differ may be one that the executor never came to. `before` counts the collectives enqueued earlier.
  void addGroup(uint64_t before, std::span<const Task> collectives) {
    const std::scoped_lock lock(mutex_);
    const uint64_t end = before + collectives.size();
    for (const Task& task : collectives) {
      ++before;
      grouped_[before % grouped_.size()] = {{before, task.signature}, end};
    }
  }

  /// The calls that follow this one in its group. Empty if graph replays have put the host's count out of step.
  [[nodiscard]] std::vector<LoggedCall> restOfGroup(const LoggedCall& call) const {
    const std::scoped_lock lock(mutex_);
    const GroupedCall& own = grouped_[call.number % grouped_.size()];
    std::vector<LoggedCall> rest;
    if (own.call.number != call.number || own.call.signature.hash() != call.signature.hash()) return rest;
    for (uint64_t number = call.number + 1; number <= own.groupEnd; ++number) {
      rest.push_back(grouped_[number % grouped_.size()].call);
    }
    return rest;
  }

 private:
  struct GroupedCall {
    LoggedCall call;
    uint64_t groupEnd = 0;
  };

  mutable std::mutex mutex_;
  std::map<std::pair<int, Collective>, uint64_t> counts_;  ///< Of the transfers so far, by peer and direction.
  std::array<LoggedCall, Status::kLogSize> transfers_{};
  uint64_t total_ = 0;
  std::array<GroupedCall, Status::kLogSize> grouped_{};
};

/// Times a rank's waits, so that the executor needs no clock. A lasting wait keeps writing a word into the status page;
/// each sample clears the word, and a wait's age is the time since its word was first seen.
class WaitTimer {
 public:
  /// `barrier` is the number of the control ring's all-gather that the rank is waiting in for `meeting`, or 0.
  void sample(const Status& status, const PeerStatus& peers, uint64_t barrier, Meeting meeting) {
    const auto now = Clock::now();
    current_.clear();
    all_.clear();
    // Old waits are forgotten first, so that time for which this process was itself stopped does not count.
    std::erase_if(seen_, [&](const auto& entry) { return now - entry.second.last > kMemory; });
    const auto see = [&](Wait::Kind kind, int peer, uint64_t word) {
      SeenWait& times = seen_.try_emplace({kind, peer, word}, SeenWait{now, now}).first->second;
      times.last = now;
      const bool isCall = kind != Wait::Kind::barrier && (word & Status::kTransferWait) == 0;
      const auto age = std::chrono::duration_cast<std::chrono::milliseconds>(now - times.first);
      const Wait& wait = all_.emplace_back(Wait{isCall ? word : 0, static_cast<uint64_t>(age.count()), peer, kind});
      if (word >> 32 != kTaggedWait >> 32) current_.push_back(wait);
    };
    // The words are only hints, and so are read and cleared relaxed.
    for (int peer = 0; peer < std::ssize(peers.waits); ++peer) {
      for (const Wait::Kind kind : {Wait::Kind::data, Wait::Kind::credit}) {
        uint64_t& word = peers.waits[peer][static_cast<size_t>(kind)];
        if (const uint64_t seen = loadRelaxed(word); seen != 0) {
          storeRelaxed(word, uint64_t{0});
          const bool isOneSided = seen >> 32 == Status::kOneSidedWait >> 32;
          see(!isOneSided ? kind : kind == Wait::Kind::data ? Wait::Kind::signal : Wait::Kind::put, peer, seen);
        }
      }
    }
    if (const uint64_t call = loadRelaxed(status.parkedCall); call != 0) see(Wait::Kind::stream, -1, call);
    if (const uint64_t word = loadRelaxed(status.parkedReceive); word != 0) {
      const auto peer = static_cast<int>(word % (uint64_t{1} << Status::kParkedPeerBits)) - 1;
      see(Wait::Kind::data, peer, Status::kTransferWait | (word >> Status::kParkedPeerBits));
    }
    if (barrier != 0) {
      see(Wait::Kind::barrier, -1, barrier);
      current_.back().meeting = meeting;
    }
    for (auto* waits : {&current_, &all_}) std::ranges::stable_sort(*waits, std::greater(), &Wait::milliseconds);
  }

  /// As of the last sample, longest first.
  [[nodiscard]] const std::vector<Wait>& current() const { return current_; }
  /// Those, and the waits of tagged receives, which may last for ever without being a stall.
  [[nodiscard]] const std::vector<Wait>& withTagged() const { return all_; }

 private:
  /// How long a wait is remembered without being seen. It can miss samples, since channels that wait for one peer
  /// overwrite each other's word, and a waiter may not be running for a while.
  static constexpr Seconds kMemory{3};

  struct SeenWait {
    Clock::time_point first;
    Clock::time_point last;
  };

  std::map<std::tuple<Wait::Kind, int, uint64_t>, SeenWait> seen_;
  std::vector<Wait> current_;
  std::vector<Wait> all_;
};

}  // namespace braid
