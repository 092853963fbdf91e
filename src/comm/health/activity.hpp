// What a rank has been doing: its calls, as the executor logs them, its sends and receives, and its lasting waits.
#pragma once

#include <map>

#include "base/deadline.hpp"
#include "protocol/report.hpp"

namespace braid {

/// Reads the executor's log while calls run.
class CallLog {
 public:
  explicit CallLog(const Status& status) : status_(status) {}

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
    // An entry is not stored in one piece. One that is about to be overwritten counts as gone.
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

/// The latest sends and receives, as the host enqueued them: a graph's count once. Any thread may use it.
class TransferLog {
 public:
  void add(std::span<const Task> transfers) {
    const std::scoped_lock lock(mutex_);
    for (const Task& task : transfers) {
      const size_t queue = 2 * task.signature.root + (task.signature.collective == Collective::send ? 1 : 0);
      if (queue >= counts_.size()) counts_.resize(queue + 1);
      entries_[total_++ % entries_.size()] = {++counts_[queue], task.signature};
    }
  }

  /// Up to `count`, oldest first, with that peer or with any.
  [[nodiscard]] std::vector<LoggedCall> latest(size_t count, std::optional<int> peer = std::nullopt) const {
    const std::scoped_lock lock(mutex_);
    std::vector<LoggedCall> found;
    for (uint64_t back = 1; back <= std::min<uint64_t>(total_, entries_.size()) && found.size() < count; ++back) {
      const LoggedCall& entry = entries_[(total_ - back) % entries_.size()];
      if (!peer || entry.signature.root == *peer) found.push_back(entry);
    }
    std::ranges::reverse(found);
    return found;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<uint64_t> counts_;
  std::array<LoggedCall, Status::kLogSize> entries_{};
  uint64_t total_ = 0;
};

/// The latest groups' collectives, as the host enqueued them. A group runs in an order that depends on its calls'
/// sizes, so the call that differs may be one that the executor never came to. Any thread may use it.
class GroupLog {
 public:
  /// `before` counts the collectives that the host enqueued earlier.
  void add(uint64_t before, std::span<const Task> collectives) {
    const std::scoped_lock lock(mutex_);
    const uint64_t end = before + collectives.size();
    for (const Task& task : collectives) {
      ++before;
      entries_[before % entries_.size()] = {{before, task.signature}, end};
    }
  }

  /// The calls that follow this one in its group. Empty if graph replays have put the host's count out of step.
  [[nodiscard]] std::vector<LoggedCall> restOfGroup(const LoggedCall& call) const {
    const std::scoped_lock lock(mutex_);
    const Entry& own = entries_[call.number % entries_.size()];
    std::vector<LoggedCall> rest;
    if (own.call.number != call.number || own.call.signature.hash() != call.signature.hash()) return rest;
    for (uint64_t number = call.number + 1; number <= own.groupEnd; ++number) {
      rest.push_back(entries_[number % entries_.size()].call);
    }
    return rest;
  }

 private:
  struct Entry {
    LoggedCall call;
    uint64_t groupEnd = 0;
  };

  mutable std::mutex mutex_;
  std::array<Entry, Status::kLogSize> entries_{};
};

/// Times waits by looking at the status page now and then, so that the executor needs no clock.
class WaitWatch {
 public:
  /// `meeting` is the number of one that the rank waits in, or 0.
  void sample(Status& status, int ranks, uint64_t meeting) {
    const auto now = Clock::now();
    current_.clear();
    // First, so that time for which this process was itself stopped does not count.
    std::erase_if(sightings_, [&](const auto& entry) { return now - entry.second.last > kMemory; });
    const auto see = [&](Wait::Kind kind, int peer, uint64_t word) {
      Sighting& sighting = sightings_.try_emplace({kind, peer, word}, Sighting{now, now}).first->second;
      sighting.last = now;
      const bool isCall = kind != Wait::Kind::barrier && (word & Status::kTransferWait) == 0;
      const auto age = std::chrono::duration_cast<std::chrono::milliseconds>(now - sighting.first);
      current_.push_back({isCall ? word : 0, static_cast<uint64_t>(age.count()), peer, kind});
    };
    for (int peer = 0; peer < ranks; ++peer) {
      for (const Wait::Kind kind : {Wait::Kind::data, Wait::Kind::credit}) {
        uint64_t& word = status.waits[peer][static_cast<size_t>(kind)];
        if (const uint64_t seen = loadRelaxed(word); seen != 0) {
          storeRelaxed(word, uint64_t{0});
          see(kind, peer, seen);
        }
      }
    }
    if (const uint64_t call = loadRelaxed(status.parkedCall); call != 0) see(Wait::Kind::stream, -1, call);
    if (const uint64_t word = loadRelaxed(status.parkedReceive); word != 0) {
      const auto peer = static_cast<int>(word % (uint64_t{1} << Status::kParkedPeerBits)) - 1;
      see(Wait::Kind::data, peer, Status::kTransferWait | (word >> Status::kParkedPeerBits));
    }
    if (meeting != 0) see(Wait::Kind::barrier, -1, meeting);
    std::ranges::stable_sort(current_, std::greater(), &Wait::milliseconds);
  }

  /// As of the last sample, longest first.
  [[nodiscard]] const std::vector<Wait>& current() const { return current_; }

 private:
  /// Channels that wait for one peer overwrite each other's word, and a waiter may not be running for a while.
  static constexpr Seconds kMemory{3};

  struct Sighting {
    Clock::time_point first;
    Clock::time_point last;
  };

  std::map<std::tuple<Wait::Kind, int, uint64_t>, Sighting> sightings_;
  std::vector<Wait> current_;
};

}  // namespace braid
