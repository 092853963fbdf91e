// A group's order of data: its collectives act as if made one by one, and its sends and receives follow them.

#include "support/hosts.hpp"
#include "support/operation.hpp"

namespace braid::test {
namespace {

using GroupOrder = OnEachDevice;
ON_EACH_DEVICE(GroupOrder);

/// Random calls on a few buffers. Every rank picks buffers of its own, so the ranks differ in which calls depend on
/// which. One rank in two has a buffer for each call, and so no call of its own that must wait.
class Chain {
 public:
  struct Recipe {
    int calls;
    size_t mostElements;
    bool onlyAllReduces;
    ncclDataType_t type = ncclUint32;
    ncclRedOp_t op = ncclSum;
  };

  Chain(const Rank& rank, const Recipe& recipe, uint64_t seed)
      : rank_(rank),
        recipe_(recipe),
        seed_(seed),
        bufferBytes_(recipe.mostElements * (recipe.onlyAllReduces ? 1 : rank.size) * sizeof(uint64_t)),
        buffers_((rank.rank + seed) % 2 == 0 ? 4 : 2 * recipe.calls + 2),
        memory_(rank, bufferBytes_ * buffers_) {}

  void expectSameInAGroup(ncclComm_t comm) const {
    const std::vector<std::byte> oneByOne = run(comm, false);
    EXPECT_TRUE(run(comm, true) == oneByOne)
        << recipe_.calls << " calls of type " << recipe_.type << ", operator " << recipe_.op << " and seed " << seed_;
  }

 private:
  [[nodiscard]] std::vector<std::byte> run(ncclComm_t comm, bool isGrouped) const {
    std::mt19937_64 shared(seed_);
    std::mt19937_64 own(seed_ * 1000 + rank_.rank);
    std::vector<std::byte> image(memory_.size());
    // These bytes make finite, ordinary numbers of every type.
    std::ranges::generate(image, [&] { return static_cast<std::byte>(0x38 + own() % 8); });
    memory_.write(0, image);
    auto nextBuffers = [&, next = size_t{0}]() mutable {
      const size_t input = buffers_ > 4 ? next++ : own() % 4;
      const size_t output = buffers_ > 4 ? next++ : (input + 1 + own() % 3) % 4;
      return std::pair(memory_.data() + input * bufferBytes_, memory_.data() + output * bufferBytes_);
    };

    if (isGrouped) ncclGroupStart();
    for (int call = 0; call < recipe_.calls; ++call) {
      const auto [input, output] = nextBuffers();
      EXPECT_OK(enqueue(shared, input, output, comm));
    }
    if (!recipe_.onlyAllReduces) {
      const auto [input, output] = nextBuffers();
      ncclGroupStart();
      ncclSend(input, bufferBytes_, ncclChar, (rank_.rank + 1) % rank_.size, comm, rank_.stream);
      ncclRecv(output, bufferBytes_, ncclChar, (rank_.rank + rank_.size - 1) % rank_.size, comm, rank_.stream);
      EXPECT_OK(ncclGroupEnd());
    }
    EXPECT_OK(rank_.outcome(isGrouped ? ncclGroupEnd() : ncclSuccess, comm));
    memory_.read(0, image);
    return image;
  }

  ncclResult_t enqueue(std::mt19937_64& random, const void* input, void* output, ncclComm_t comm) const {
    const size_t most = random() % 2 == 0 ? recipe_.mostElements : std::min<size_t>(recipe_.mostElements, 50);
    const size_t count = 1 + random() % most;
    const auto root = static_cast<int>(random() % rank_.size);
    const ncclDataType_t type = recipe_.type;
    cudaStream_t stream = rank_.stream;
    switch (recipe_.onlyAllReduces ? Kind::allReduce : static_cast<Kind>(random() % kKindCount)) {
      case Kind::broadcast:
        return ncclBroadcast(input, output, count, type, root, comm, stream);
      case Kind::reduce:
        return ncclReduce(input, output, count, type, recipe_.op, root, comm, stream);
      case Kind::allGather:
        return ncclAllGather(input, output, count, type, comm, stream);
      case Kind::reduceScatter:
        return ncclReduceScatter(input, output, count, type, recipe_.op, comm, stream);
      case Kind::allToAll:
        return ncclAlltoAll(input, output, count, type, comm, stream);
      case Kind::gather:
        return ncclGather(input, output, count, type, root, comm, stream);
      case Kind::scatter:
        return ncclScatter(input, output, count, type, root, comm, stream);
      default:
        return ncclAllReduce(input, output, count, type, recipe_.op, comm, stream);
    }
  }

  const Rank& rank_;
  Recipe recipe_;
  uint64_t seed_;
  size_t bufferBytes_;
  size_t buffers_;
  Memory memory_;
};

// Scenarios 38 and 54.
TEST_P(GroupOrder, ASumOfASumIsSentOn) {
  runJob({GetParam(), 3}, [](Rank& rank) {
    for (const Environment& environment : {Environment{}, Environment{{"NCCL_FLUSH_ENABLE", "1"}}}) {
      runWith(rank, environment, [&](ncclComm_t comm) {
        constexpr size_t kCount = 2048;
        const Array<float> buffers(rank, 4 * kCount, 1);
        ncclGroupStart();
        ncclSend(buffers.at(2 * kCount), kCount, ncclFloat, (rank.rank + 1) % 3, comm, rank.stream);
        ncclAllReduce(buffers.at(0), buffers.at(kCount), kCount, ncclFloat, ncclSum, comm, rank.stream);
        ncclAllReduce(buffers.at(kCount), buffers.at(2 * kCount), kCount, ncclFloat, ncclSum, comm, rank.stream);
        ncclRecv(buffers.at(3 * kCount), kCount, ncclFloat, (rank.rank + 2) % 3, comm, rank.stream);
        ASSERT_OK(rank.outcome(ncclGroupEnd(), comm));
        const std::vector<float> values = buffers.values();
        EXPECT_THAT(std::span(values).subspan(kCount, kCount), testing::Each(3));
        EXPECT_THAT(std::span(values).subspan(2 * kCount), testing::Each(9));
      });
    }
  });
}

TEST_P(GroupOrder, OneOfTwoIndependentSumsIsSentOn) {
  runConnected({GetParam(), 3}, [](Rank& rank, ncclComm_t comm) {
    constexpr size_t kCount = 2048;
    const Array<float> buffers(rank, 3 * kCount, 1);
    ncclGroupStart();
    for (const size_t at : {size_t{0}, kCount})
      ncclAllReduce(buffers.at(at), buffers.at(at), kCount, ncclFloat, ncclSum, comm, rank.stream);
    ncclSend(buffers.at(kCount), kCount, ncclFloat, (rank.rank + 1) % 3, comm, rank.stream);
    ncclRecv(buffers.at(2 * kCount), kCount, ncclFloat, (rank.rank + 2) % 3, comm, rank.stream);
    ASSERT_OK(rank.outcome(ncclGroupEnd(), comm));
    EXPECT_THAT(buffers.values(), testing::Each(3));
  });
}

TEST_P(GroupOrder, RanksMayDifferInWhichCallsShareMemory) {
  runJob({GetParam(), 4}, [](Rank& rank) {
    const std::vector<Environment> environments{{},
                                                {{"NCCL_ALGO", "Ring"}, {"NCCL_MIN_CTAS", "3"}},
                                                {{"NCCL_ALGO", "Tree"}, {"NCCL_MAX_CTAS", "2"}},
                                                onHost(rank, "aabb"),
                                                onHost(rank, "abcd", {{"NCCL_ALGO", "Halving"}})};
    uint64_t seed = 0;
    for (const Environment& environment : environments) {
      runWith(rank, environment, [&](ncclComm_t comm) {
        for (const Chain::Recipe& recipe : std::vector<Chain::Recipe>{{2, 300, true},
                                                                      {9, 3000, true},
                                                                      {40, 100, true},
                                                                      {150, 20, true},
                                                                      {30, 100, false},
                                                                      {6, 20000, false}})
          Chain(rank, recipe, ++seed).expectSameInAGroup(comm);
      });
    }
  });
}

TEST_P(GroupOrder, FusedCallsKeepItUnderEveryTypeAndOperator) {
  // With one channel and no LL, two calls are enough to be fused through the staging buffer.
  const Environment environment{{"BRAID_DETERMINISTIC", "1"}, {"NCCL_MAX_CTAS", "1"}, {"NCCL_PROTO", "^LL"}};
  runConnected({GetParam(), 3, false, environment}, [](Rank& rank, ncclComm_t comm) {
    for (int type = 0; type < ncclNumTypes; ++type) {
      for (int op = 0; op < ncclNumOps; ++op) {
        const Chain::Recipe recipe{4, 40, true, static_cast<ncclDataType_t>(type), static_cast<ncclRedOp_t>(op)};
        Chain(rank, recipe, type * ncclNumOps + op).expectSameInAGroup(comm);
      }
    }
  });
}

/// With 17 ranks and a network, all-to-all, gather and scatter run as sends and receives.
void runWithoutDirectLinks(Device device, const std::function<void(Rank&, ncclComm_t)>& body) {
  runJob({device, 17}, [&](Rank& rank) {
    runWith(rank, onHost(rank, "aaaaaaaaabbbbbbbb"), [&](ncclComm_t comm) { body(rank, comm); });
  });
}

// Scenario 37.
TEST_P(GroupOrder, CollectivesThatRunAsSendsKeepItAndPassAPendingMessage) {
  runWithoutDirectLinks(GetParam(), [](Rank& rank, ncclComm_t comm) {
    const Array<int> message(rank, 1, rank.rank == 0 ? -5 : 0);
    for (const int peer : {1, 16}) {
      if (rank.rank == 0) {
        ASSERT_OK(ncclSend(message.at(0), 1, ncclInt, peer, comm, rank.stream));
      }
    }
    for (const Kind kind : {Kind::allToAll, Kind::scatter}) {
      const Operation operation(rank, {.kind = kind, .type = ncclInt32, .count = 1});
      ASSERT_OK(rank.outcome(operation.enqueue(comm, rank.stream), comm));
      operation.check();
    }
    if (rank.rank == 1 || rank.rank == 16) {
      ASSERT_OK(rank.outcome(ncclRecv(message.at(0), 1, ncclInt, 0, comm, rank.stream), comm));
      EXPECT_EQ(message.values().front(), -5);
    }
    Chain(rank, {20, 1000, false}, 1).expectSameInAGroup(comm);
  });
}

TEST_P(GroupOrder, CollectivesThatRunAsSendsAreComparedByTheirSignatures) {
  runWithoutDirectLinks(GetParam(), [](Rank& rank, ncclComm_t comm) {
    const Array<int> buffer(rank, 34, 0);
    const ncclDataType_t type = rank.rank == 3 ? ncclFloat : ncclInt;
    EXPECT_ERROR(rank.outcome(ncclAlltoAll(buffer.at(0), buffer.at(17), 1, type, comm, rank.stream), comm),
                 ncclInvalidUsage, "rank 3 AlltoAll(count=1, float32)");
    rank.barrier();
  });
}

TEST_P(GroupOrder, RanksMayNameTheirCommunicatorsInAnyOrder) {
  runJob({GetParam(), 2}, [](Rank& rank) {
    const std::array comms{rank.connect(), rank.connect()};
    const Array<int> sums(rank, {1, 10});
    ncclGroupStart();
    for (const int i : {rank.rank, 1 - rank.rank})
      ncclAllReduce(sums.at(i), sums.at(i), 1, ncclInt, ncclSum, comms.at(i), rank.stream);
    EXPECT_OK(rank.outcome(ncclGroupEnd(), comms[0]));
    EXPECT_THAT(sums.values(), testing::ElementsAre(2, 20));
    for (ncclComm_t comm : comms) EXPECT_OK(ncclCommDestroy(comm));
  });
}

}  // namespace
}  // namespace braid::test
