#include "comm/health/diagnosis.hpp"

#include <functional>
#include <map>

#include "protocol/tagged_digest.hpp"

namespace braid {
namespace {

/// The most ranks or versions that a text lists. This keeps it readable, and within what ncclGetLastError holds.
constexpr size_t kMostListed = 6;

using Reports = std::span<const RankReport>;

std::string nameRanks(const std::vector<int>& ranks) {
  return text("rank{} {}", ranks.size() == 1 ? "" : "s", formatRanks(ranks));
}

std::vector<int> ranksWhere(Reports reports, const std::function<bool(const RankReport&)>& holds) {
  std::vector<int> ranks;
  for (const RankReport& report : reports) {
    if (holds(report)) ranks.push_back(report.head.rank);
  }
  return ranks;
}

/// The number of the first collective whose signature is not the same in all reports that have it.
std::optional<uint64_t> firstDifference(Reports reports) {
  std::map<uint64_t, uint64_t> hashes;
  std::optional<uint64_t> first;
  for (const RankReport& report : reports) {
    for (const auto& [number, signature] : report.calls) {
      const bool differs = hashes.try_emplace(number, signature.hash()).first->second != signature.hash();
      if (differs) first = std::min(first.value_or(number), number);
    }
  }
  return first;
}

/// Each version of a call, with the ranks that made it.
using Versions = std::vector<std::pair<Signature, std::vector<int>>>;

Versions versionsOf(Reports reports, const std::function<const Signature*(const RankReport&)>& madeBy) {
  Versions versions;
  for (const RankReport& report : reports) {
    const Signature* made = madeBy(report);
    if (made == nullptr) continue;
    auto version = std::ranges::find(versions, made->hash(), [](const auto& each) { return each.first.hash(); });
    if (version == versions.end()) version = versions.insert(version, {*made, {}});
    version->second.push_back(report.head.rank);
  }
  return versions;
}

/// The versions of collective `number`. Ranks whose groups differ may run them in different orders, and the calls to
/// compare are then those that have the same place in the group, not the same number.
Versions versionsAt(Reports reports, uint64_t number) {
  Versions asRun = versionsOf(reports, [&](const RankReport& report) { return report.call(number); });
  const auto allShare = [&](uint32_t Signature::* field) {
    return std::ranges::all_of(asRun,
                               [&](const auto& each) { return each.first.*field == asRun.front().first.*field; });
  };
  if (!allShare(&Signature::groupSize) || allShare(&Signature::place)) return asRun;
  for (const auto& version : asRun) {
    Versions asMade = versionsOf(reports, [&](const RankReport& report) -> const Signature* {
      const auto found = std::ranges::find_if(report.calls, [&](const LoggedCall& call) {
        return call.number >= number && call.signature.place == version.first.place;
      });
      return found != report.calls.end() ? &found->signature : nullptr;
    });
    if (asMade.size() > 1) return asMade;
  }
  return asRun;
}

/// Quotes the send and the receive whose sizes differed, if both are still in the logs.
std::string describePair(const RankReport& sender, const RankReport& receiver, uint64_t sent, uint64_t expected) {
  const auto matches = [](const Signature& made, Collective kind, const RankReport& peer, uint64_t bytes) {
    return made.collective == kind && made.root == peer.head.rank && made.bytes() == bytes;
  };
  for (const LoggedCall& receive : receiver.transfers) {
    if (!matches(receive.signature, Collective::receive, sender, expected)) continue;
    for (const LoggedCall& send : sender.transfers) {
      if (send.number != receive.number || !matches(send.signature, Collective::send, receiver, sent)) continue;
      return text("; message {} between them differs: rank {} {}; rank {} {}", send.number, sender.head.rank,
                  send.signature.toString(), receiver.head.rank, receive.signature.toString());
    }
  }
  return "";
}

void describeEach(Reports reports, const std::vector<int>& ranks, std::vector<std::string>& parts) {
  for (const int rank : std::span(ranks).first(std::min(ranks.size(), kMostListed))) {
    parts.push_back(text("{} {}", reports[rank].name(), reports[rank].activity()));
  }
}

/// Names the ranks that are behind, and those that did not answer and so may be.
void describeLaggards(Reports reports, const std::function<bool(const RankReport&)>& isBehind,
                      std::vector<std::string>& parts) {
  const std::vector<int> behind = ranksWhere(reports, [&](const RankReport& report) {
    return report.hasAnswered() ? isBehind(report) : report.head.state == RankReport::State::unheard;
  });
  if (behind.empty()) return;
  const bool allAnswered = std::ranges::all_of(behind, [&](int rank) { return reports[rank].hasAnswered(); });
  parts.push_back(text("{} {} not reached it{}", nameRanks(behind), behind.size() == 1 ? "has" : "have",
                       allAnswered ? "" : " or cannot say"));
  describeEach(reports, behind, parts);
}

/// Follows the chain of who waits for whom, from `peer` on. A cycle in it is a deadlock.
void describeChain(Reports reports, int rank, int peer, std::vector<std::string>& parts) {
  std::vector<int> chain;
  std::vector<bool> isInChain(reports.size());
  while (peer >= 0 && peer != rank && !isInChain[peer]) {
    isInChain[peer] = true;
    chain.push_back(peer);
    peer = reports[peer].waits.empty() ? -1 : reports[peer].waits.front().peer;
  }
  describeEach(reports, chain, parts);
  if (peer >= 0) parts.emplace_back("they wait for each other");
}

std::string describeLatestTransfer(const RankReport& report, const Wait& wait) {
  const Collective kind = wait.kind == Wait::Kind::data     ? Collective::receive
                          : wait.kind == Wait::Kind::signal ? Collective::waitSignal
                          : wait.kind == Wait::Kind::put    ? Collective::putSignal
                                                            : Collective::send;
  std::string latest;
  for (const auto& [number, signature] : report.transfers) {
    if (signature.collective == kind && signature.root == wait.peer) latest = signature.toString();
  }
  return latest.empty() ? "" : text(" (latest: {})", latest);
}

}  // namespace

std::optional<std::string> describeDifferingCall(Reports reports) {
  const auto number = firstDifference(reports);
  if (!number) return std::nullopt;
  const Versions versions = versionsAt(reports, *number);
  std::vector<std::string> parts;
  for (const auto& [signature, ranks] : std::span(versions).first(std::min(versions.size(), kMostListed))) {
    parts.push_back(text("{} {}", nameRanks(ranks), signature.toString()));
  }
  if (versions.size() > kMostListed) parts.push_back(text("{} more versions", versions.size() - kMostListed));
  const auto others = ranksWhere(reports, [&](const RankReport& report) { return report.call(*number) == nullptr; });
  if (!others.empty()) parts.push_back(text("not yet made or not known on {}", nameRanks(others)));
  return text("call {} differs: {}", *number, join(parts, "; "));
}

std::string describeUnexpectedData(Reports reports, int rank, const Fault& fault) {
  const RankReport& own = reports[rank];
  const RankReport& peer = reports[fault.peer];
  if (fault.call == 0) {
    const uint64_t sent = fault.header >> kHeaderFlagBits;
    const uint64_t expected = fault.expectedHeader >> kHeaderFlagBits;
    if (const bool sentTagged = isTaggedDigest(sent); sentTagged != isTaggedDigest(expected)) {
      return text(
          "a send and its receive differ: rank {} uses the communicator for tagged messages, and rank {} for other "
          "calls",
          sentTagged ? fault.peer : rank, sentTagged ? rank : fault.peer);
    }
    return text("a send and its receive differ: rank {} sent {} bytes; rank {} expected {}{}", fault.peer, sent, rank,
                expected, describePair(peer, own, sent, expected));
  }
  const Signature* made = own.call(fault.call);
  return text("call {} differs, or an earlier one did: rank {} {}; {} sent data for another call, and {}", fault.call,
              rank, made != nullptr ? made->toString() : "made a call no longer in the log", peer.name(),
              peer.activity());
}

std::string describeStall(Reports reports, int rank, const Wait& wait) {
  const RankReport& own = reports[rank];
  std::vector<std::string> parts;
  if (wait.kind == Wait::Kind::barrier) {
    parts.push_back(text("rank {} has waited {:.0f} s {}", rank, wait.seconds(), wait.toString()));
    describeLaggards(reports, [&](const RankReport& other) { return other.head.barriers < own.head.barriers; }, parts);
  } else if (wait.call != 0) {
    const Signature* made = own.call(wait.call);
    parts.push_back(text("call {}{} has waited {:.0f} s", wait.call,
                         made != nullptr ? text(", {},", made->toString()) : "", wait.seconds()));
    describeLaggards(reports, [&](const RankReport& other) { return other.head.lastCall < wait.call; }, parts);
    if (parts.size() == 1) parts.push_back(text("all ranks have reached it; rank {} waits {}", rank, wait.toString()));
  } else {
    parts.push_back(text("rank {} has waited {:.0f} s {}{}", rank, wait.seconds(), wait.toString(),
                         describeLatestTransfer(own, wait)));
    describeChain(reports, rank, wait.peer, parts);
  }
  return join(parts, "; ");
}

}  // namespace braid
