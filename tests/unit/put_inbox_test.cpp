// The host's side of the puts that come to a GPU over TCP, and the teams that decide which those are.
#include "transport/network/put_inbox.hpp"

#include <gmock/gmock.h>

#include "plan/one_sided.hpp"
#include "plan/window_team.hpp"

namespace braid {
namespace {

class Inbox : public testing::Test {
 protected:
  /// What the WaitRemote kernel does with the next entry. Returns false if there is none.
  bool take() {
    inbox_.advance();
    if (ring_->taken == ring_->posted) return false;
    const uint32_t slot = ring_->taken++ % PutRing::kEntries;
    const PutRing::Entry& entry = ring_->entries[slot];
    std::copy_n(ring_->payloads[slot].begin(), entry.bytes, entry.target);
    if (entry.signal != nullptr) ++*entry.signal;
    return true;
  }

  std::unique_ptr<PutRing> ring_ = std::make_unique<PutRing>();
  std::array<uint32_t, size_t{2} * kSignals> signals_{};
  PutInbox inbox_{*ring_, signals_};
};

TEST_F(Inbox, ASignalFollowsAllOfItsPutAlsoAcrossTheWrap) {
  ring_->accepted = ring_->posted = ring_->taken = UINT32_MAX - 5;
  std::vector<std::byte> source(size_t{3} * PutRing::kEntries * PutRing::kEntryBytes);
  for (size_t i = 0; i < source.size(); ++i) source[i] = std::byte(i % 251);
  std::vector<std::byte> window(source.size());
  for (size_t done = 0; done < source.size(); done += 4096)
    inbox_.write(1, &window[done], std::span(source).subspan(done, 4096));
  inbox_.signal(1, 3);
  inbox_.signal(1, 3);
  EXPECT_TRUE(inbox_.advance().has_value());
  size_t entries = 0;
  for (; signals_[kSignals + 3] == 0 && take(); ++entries) {
  }
  EXPECT_TRUE(window == source);
  EXPECT_EQ(std::pair(entries, signals_[kSignals + 3]), std::pair(size_t{3} * PutRing::kEntries, 1U));
  EXPECT_TRUE(take());
  EXPECT_EQ(std::pair(signals_[kSignals + 3], ring_->accepted), std::pair(2U, ring_->taken));
  EXPECT_FALSE(inbox_.advance().has_value());
}

TEST_F(Inbox, AWithdrawnWindowsMemoryLastsAsLongAsItsEntries) {
  std::array<std::byte, 2> windows{};
  for (uint32_t i = 0; i < 2 * PutRing::kEntries; ++i)
    inbox_.write(1 + i % 2, &windows[i % 2], std::array{std::byte{1}});
  inbox_.advance();
  auto memory = std::make_shared<int>();
  inbox_.withdraw(2, 7, memory);
  for (uint32_t i = 0; i < 2 * PutRing::kEntries; ++i) {
    EXPECT_EQ(memory.use_count(), 2);
    ASSERT_TRUE(take());
    EXPECT_EQ(ring_->entries[i % PutRing::kEntries].lastLaunch, i % 2 == 1 ? 7 : UINT64_MAX);
  }
  EXPECT_FALSE(take());
  EXPECT_EQ(memory.use_count(), 1);
  inbox_.signal(0, 0);
  inbox_.withdraw(1, 7, memory);
  EXPECT_EQ(memory.use_count(), 1) << "none of that window's entries is left";
}

TEST(WindowTeams, AreEqualAndNeverSpanHosts) {
  const auto teamOf = [](int rank, const std::vector<int32_t>& hosts, int most) {
    const WindowTeam team = WindowTeam::of(rank, static_cast<int>(hosts.size()), hosts, most);
    return std::pair(team.first, team.size);
  };
  EXPECT_EQ(teamOf(5, {0, 0, 0, 0, 1, 1, 1, 1}, 16), std::pair(4, 4));
  EXPECT_EQ(teamOf(3, {0, 0, 0, 0, 1, 1}, 16), std::pair(2, 2));
  EXPECT_EQ(teamOf(2, {0, 1, 0, 1}, 16), std::pair(2, 1));
  EXPECT_EQ(teamOf(17, std::vector(18, 0), 16), std::pair(9, 9));
}

}  // namespace
}  // namespace braid
