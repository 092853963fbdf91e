#include "transport/network/put_inbox.hpp"

#include <algorithm>
#include <tuple>

#include "plan/one_sided.hpp"
#include "protocol/atomics.hpp"

namespace braid {

PutInbox::Pending& PutInbox::append(uint64_t serial, std::byte* target) {
  Pending& added = backlog_.emplace_back(Pending{serial, {.target = target}});
  backlogBytes_ += sizeof(Pending);
  storeRelease(ring_.accepted, loadRelaxed(ring_.accepted) + 1);
  return added;
}

void PutInbox::write(uint64_t serial, std::byte* target, std::span<const std::byte> data) {
  const auto continues = [&](const Pending& last) {
    return last.serial == serial && last.entry.signal == nullptr && last.entry.target + last.payload.size() == target &&
           last.payload.size() + data.size() <= PutRing::kEntryBytes;
  };
  Pending& pending = !backlog_.empty() && continues(backlog_.back()) ? backlog_.back() : append(serial, target);
  pending.payload.insert(pending.payload.end(), data.begin(), data.end());
  backlogBytes_ += data.size();
}

void PutInbox::signal(int peer, uint64_t signal) {
  Pending& pending =
      !backlog_.empty() && backlog_.back().entry.signal == nullptr ? backlog_.back() : append(0, nullptr);
  pending.entry.signal = &signals_[size_t(peer) * kSignals + signal];
}

void PutInbox::withdraw(uint64_t serial, uint64_t lastLaunch, std::shared_ptr<void> memory) {
  std::optional<uint32_t> last;
  uint32_t index = loadAcquire(ring_.taken);
  for (const uint32_t posted = loadRelaxed(ring_.posted); index != posted; ++index) {
    if (postedSerials_[index % PutRing::kEntries] != serial) continue;
    storeRelaxed(ring_.entries[index % PutRing::kEntries].lastLaunch, lastLaunch);
    last = index;
  }
  for (Pending& pending : backlog_) {
    if (pending.serial == serial) std::tie(pending.entry.lastLaunch, last) = std::pair(lastLaunch, index);
    ++index;
  }
  if (last) withdrawn_.push_back({*last + 1, std::move(memory)});
}

std::optional<Clock::duration> PutInbox::advance() {
  using namespace std::chrono_literals;
  const uint32_t taken = loadAcquire(ring_.taken);
  std::erase_if(withdrawn_, [&](const Withdrawn& each) { return static_cast<int32_t>(taken - each.end) >= 0; });
  for (uint32_t posted = loadRelaxed(ring_.posted); !backlog_.empty() && posted - taken < PutRing::kEntries;) {
    Pending& next = backlog_.front();
    const uint32_t slot = posted % PutRing::kEntries;
    next.entry.bytes = static_cast<uint32_t>(next.payload.size());
    ring_.entries[slot] = next.entry;
    std::ranges::copy(next.payload, ring_.payloads[slot].begin());
    postedSerials_[slot] = next.serial;
    storeRelease(ring_.posted, ++posted);
    backlogBytes_ -= sizeof(Pending) + next.payload.size();
    backlog_.pop_front();
    postedAt_ = Clock::now();
  }
  // Nothing tells the host that the GPU has made room. The longer it has made none, the more seldom the host looks.
  if (!backlog_.empty()) return std::clamp<Clock::duration>((Clock::now() - postedAt_) / 4, 20us, 2ms);
  return withdrawn_.empty() ? std::nullopt : std::optional<Clock::duration>(100ms);
}

}  // namespace braid
