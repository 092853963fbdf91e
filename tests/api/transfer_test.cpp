// Sends, receives and groups.
#include <numeric>

#include "support/hosts.hpp"
#include "support/memory.hpp"

namespace braid::test {
namespace {

using Transfers = OnEachDevice;
ON_EACH_DEVICE(Transfers);

std::vector<int32_t> countingFrom(int32_t first, size_t count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

TEST_P(Transfers, AGroupProgressesWhateverItsOrder) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    constexpr size_t kCount = 5'000'000;  // Far more than a link holds.
    const std::array comms{rank.connect(), rank.connect()};
    const Array<int32_t> out(rank, countingFrom(rank.rank, kCount));
    const Array<int32_t> in(rank, 2 * kCount, -1);
    const int peer = 1 - rank.rank;
    ASSERT_OK(ncclGroupStart());
    // The ranks disagree on which communicator comes first, and both send before they receive.
    for (const int which : {rank.rank, peer})
      ASSERT_OK(ncclSend(out.data(), kCount, ncclInt32, peer, comms[which], rank.stream));
    ASSERT_OK(ncclGroupStart());
    for (const int which : {0, 1})
      ASSERT_OK(ncclRecv(in.at(which * kCount), kCount, ncclInt32, peer, comms[which], rank.stream));
    ASSERT_OK(ncclGroupEnd());
    EXPECT_EQ(in.values()[0], -1) << "the inner end ran the calls";
    ASSERT_OK(ncclGroupEnd());
    const auto got = in.values();
    const auto sent = countingFrom(peer, kCount);
    EXPECT_TRUE(std::equal(sent.begin(), sent.end(), got.begin()) &&
                std::equal(sent.begin(), sent.end(), &got[kCount]));
    for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
  });
}

TEST_P(Transfers, ThousandsInOneGroupKeepTheirOrder) {
  runConnected({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    constexpr int kMessages = 700;
    const auto length = [](int message) { return size_t(message % 100 == 0 ? 70'000 : message % 7 * 13); };
    size_t total = 0;
    for (int message = 0; message < kMessages; ++message) total += length(message);
    const Array<int32_t> out(rank, countingFrom(rank.rank << 24, total));
    const Array<int32_t> in(rank, rank.size * total, -1);
    ASSERT_OK(ncclGroupStart());
    size_t at = 0;
    for (int message = 0; message < kMessages; at += length(message++)) {
      for (int peer = 0; peer < rank.size; ++peer) {
        ASSERT_OK(ncclRecv(in.at(peer * total + at), length(message), ncclInt32, peer, comm, rank.stream));
        ASSERT_OK(ncclSend(out.at(at), length(message), ncclInt32, peer, comm, rank.stream));
      }
    }
    ASSERT_OK(ncclGroupEnd());
    const auto got = in.values();
    for (int peer = 0; peer < rank.size; ++peer) {
      const auto sent = countingFrom(peer << 24, total);
      EXPECT_TRUE(std::equal(sent.begin(), sent.end(), &got[peer * total])) << "from rank " << peer;
    }
  });
}

TEST_P(Transfers, ExchangesEndWhetherOrNotTheirLinksAreFull) {
  runConnected({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    constexpr size_t kCount = 100;
    const Array<int32_t> out(rank, countingFrom(rank.rank << 24, 3 * kCount));
    const int next = (rank.rank + 1) % rank.size;
    const int previous = (rank.rank + 2) % rank.size;
    // Two messages fill a GPU's link.
    for (const size_t early : {0, 2, 1, 2, 0}) {
      const Array<int32_t> in(rank, 4 * kCount, -1);
      const auto send = [&](size_t part, int peer) {
        return ncclSend(out.at(part * kCount), kCount, ncclInt32, peer, comm, rank.stream);
      };
      const auto receive = [&](size_t part, int peer) {
        return ncclRecv(in.at(part * kCount), kCount, ncclInt32, peer, comm, rank.stream);
      };
      for (size_t part = 0; part < early; ++part) ASSERT_OK(send(part, next));
      ASSERT_OK(ncclGroupStart());
      ASSERT_OK(send(early, next));
      for (size_t part = 0; part <= early; ++part) ASSERT_OK(receive(part, previous));
      if (early < 2) {
        ASSERT_OK(send(0, previous));
        ASSERT_OK(receive(3, next));
      }
      ASSERT_OK(rank.outcome(ncclGroupEnd(), comm));
      auto expected = countingFrom(previous << 24, (early + 1) * kCount);
      expected.resize(4 * kCount, -1);
      if (early < 2) std::ranges::copy(countingFrom(next << 24, kCount), &expected[3 * kCount]);
      EXPECT_EQ(in.values(), expected) << early << " early messages";
    }
  });
}

/// Rank 0 receives from all others at once, which are more than its pool has buffers, and then sends to each in turn.
void exchangeLongMessages(Rank& rank, ncclComm_t comm) {
  constexpr size_t kCount = 1'500'003;
  const auto messageOf = [](int sender, int turn) { return countingFrom((sender << 24) + turn, kCount - turn); };
  for (int turn = 0; turn < 2; ++turn) {
    if (rank.rank != 0) {
      const Array<int32_t> out(rank, messageOf(rank.rank, turn));
      const Array<int32_t> in(rank, kCount - turn, -1);
      ASSERT_OK(ncclSend(out.data(), kCount - turn, ncclInt32, 0, comm, rank.stream));
      ASSERT_OK(rank.outcome(ncclRecv(in.data(), kCount - turn, ncclInt32, 0, comm, rank.stream), comm));
      EXPECT_TRUE(in.values() == messageOf(rank.rank, turn));
      continue;
    }
    const Array<int32_t> all(rank, rank.size * kCount, -1);
    ASSERT_OK(ncclGroupStart());
    for (int peer = 1; peer < rank.size; ++peer)
      ASSERT_OK(ncclRecv(all.at(peer * kCount), kCount - turn, ncclInt32, peer, comm, rank.stream));
    ASSERT_OK(ncclGroupEnd());
    for (int peer = 1; peer < rank.size; ++peer)
      ASSERT_OK(rank.outcome(ncclSend(all.at(peer * kCount), kCount - turn, ncclInt32, peer, comm, rank.stream), comm));
  }
}

TEST_P(Transfers, LongOnesShareTheReceiversPool) {
  runJob({GetParam(), 4}, [](Rank& rank) {
    runWith(rank, {{"NCCL_MAX_CTAS", "2"}}, [&](ncclComm_t comm) { exchangeLongMessages(rank, comm); });
  });
}

TEST_P(Transfers, LongOnesShareThePoolsBetweenHosts) {
  for (const char* network : {"Socket", "plugin", "UCX"}) {
    if (network == std::string_view("UCX") && !hasUcx()) continue;
    runJob({GetParam(), 4}, [&](Rank& rank) {
      // The links' own slots would otherwise be as large as the pool's.
      const Environment narrow{{"NCCL_NET", network}, {"NCCL_MAX_CTAS", "2"}};
      runWith(rank, onHost(rank, "aabc", narrow), [&](ncclComm_t comm) { exchangeLongMessages(rank, comm); });
    });
  }
}

TEST_P(Transfers, AGroupWaitsForASenderThatIsSecondsLate) {
  runConnected({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    for (const int late : {1, 0, 2, 0}) {
      const Array<int32_t> buffer(rank, 2, rank.rank + late);
      if (rank.rank == late && late != 0) sleep(2);
      ASSERT_OK(ncclGroupStart());
      if (rank.rank != 0) ncclSend(buffer.data(), 1, ncclInt32, 0, comm, rank.stream);
      for (int sender = 1; rank.rank == 0 && sender < rank.size; ++sender)
        ncclRecv(buffer.at(sender - 1), 1, ncclInt32, sender, comm, rank.stream);
      ASSERT_OK(rank.outcome(ncclGroupEnd(), comm));
      if (rank.rank == 0) {
        EXPECT_EQ(buffer.values(), countingFrom(1 + late, 2));
      }
    }
  });
}

TEST_P(Transfers, LoneSendsPassCollectivesByAndOutliveTheirSender) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    const Array<int32_t> buffer(rank, countingFrom(rank.rank == 0 ? 40 : 0, 100));
    if (rank.rank == 0) {
      ASSERT_OK(ncclSend(buffer.data(), 100, ncclInt32, 1, comm, rank.stream));
      expectWorking(rank, comm);
      EXPECT_OK(ncclCommDestroy(comm));
      rank.barrier();
      return;
    }
    expectWorking(rank, comm);
    rank.barrier();
    usleep(100'000);
    // Only bytes are compared, as in NCCL.
    ASSERT_OK(rank.outcome(ncclRecv(buffer.data(), 400, ncclUint8, 0, comm, rank.stream), comm));
    EXPECT_EQ(buffer.values(), countingFrom(40, 100));
    EXPECT_OK(ncclCommDestroy(comm));
  });
}

}  // namespace
}  // namespace braid::test
