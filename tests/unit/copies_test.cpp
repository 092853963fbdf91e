// The CPU's ways to copy, against memcpy.
#include "executor/cpu/copies.hpp"

#include <gmock/gmock.h>

#include <cstring>

#include "executor/cpu/slot_writer.hpp"

namespace braid {
namespace {

/// More copies than a slot writer makes between two trials.
void checkCopies(const std::function<void(std::byte*, const std::byte*, size_t)>& copy) {
  constexpr size_t kRoom = 9000;
  std::vector<std::byte> from(kRoom);
  for (size_t i = 0; i < from.size(); ++i) from[i] = static_cast<std::byte>(1 + i % 251);
  for (size_t shift = 0; shift < 200; ++shift) {
    for (const size_t bytes : {0, 1, 63, 64, 65, 300, 2111, 2112, 4096, 4097, 8765}) {
      std::vector<std::byte> actual(kRoom);
      std::vector<std::byte> expected(kRoom);
      copy(&actual[shift], &from[3], bytes);
      std::memcpy(&expected[shift], &from[3], bytes);
      ASSERT_EQ(std::memcmp(actual.data(), expected.data(), kRoom), 0) << shift << ", " << bytes;
    }
  }
}

TEST(Copies, ASharedCopyTakesAnyAlignment) { checkCopies(cpu::copyShared); }

TEST(Copies, AStreamingCopyTakesAnyAlignment) { checkCopies(cpu::copyStreaming); }

TEST(Copies, ASlotIsWrittenWholeOnTrialToo) {
  cpu::SlotWriter writer;
  checkCopies([&](std::byte* slot, const std::byte* payload, size_t bytes) { writer.write(slot, payload, bytes); });
}

}  // namespace
}  // namespace braid
