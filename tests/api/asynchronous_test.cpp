// Asynchronous calls, their fusion, and braid.hpp, through which they are made.
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <span>

#include "support/cpp_ranks.hpp"

namespace braid::test {
namespace {

TEST(Cpp, EveryCollectiveTakesItsCountsFromItsBuffers) {
  runRanks(3, [](Rank& rank, Communicator& comm) {
    const int me = rank.rank;
    const Ints one{me + 1};
    const Ints three{10 * me, 10 * me + 1, 10 * me + 2};
    Ints single(1);
    Ints triple(3);
    comm.all_reduce(three, triple, ncclMax);
    EXPECT_THAT(triple, ElementsAre(20, 21, 22));
    comm.all_gather(one, triple);
    EXPECT_THAT(triple, ElementsAre(1, 2, 3));
    comm.all_to_all(three, triple);
    EXPECT_THAT(triple, ElementsAre(me, 10 + me, 20 + me));
    comm.reduce_scatter(three, single);
    EXPECT_EQ(single[0], 30 + 3 * me);
    comm.scatter(three, single, 2);
    EXPECT_EQ(single[0], 20 + me);
    comm.reduce(one, single, 1, ncclProd);
    EXPECT_EQ(single[0], me == 1 ? 6 : 20 + me);
    comm.gather(one, std::span(triple).first(me == 0 ? 3 : 0), 0);
    EXPECT_EQ(triple[2], me == 0 ? 3 : 20 + me);

    struct Odd {
      char letters[3];
    } odd[2] = {{"ab"}, {{static_cast<char>('a' + me), 'z', 0}}};
    comm.broadcast(odd, 2);
    EXPECT_STREQ(odd[1].letters, "cz");
    {
      const Group group;
      comm.send(one, (me + 1) % 3);
      comm.recv(single, (me + 2) % 3);
    }
    EXPECT_EQ(single[0], (me + 2) % 3 + 1);

    const auto pair = comm.split(me == 1 ? NCCL_SPLIT_NOCOLOR : 0, -me);
    EXPECT_EQ(pair ? pair->rank() : -1, me == 1 ? -1 : 1 - me / 2);
  });
}

TEST(Cpp, ErrorsAreExceptionsAndOneDiscardsItsGroup) {
  runRanks(2, [](Rank&, Communicator& comm) {
    Ints numbers(3, 1);
    EXPECT_THAT(errorOf([&] { comm.all_to_all(numbers, numbers); }), HasSubstr("3 elements do not divide among 2"));
    EXPECT_THAT(errorOf([&] { comm.broadcast(numbers, 5); }), HasSubstr("root 5 is out of range"));
    const auto refusedGroup = [&] {
      const Group group;
      comm.all_reduce(numbers);
      comm.all_gather(numbers, numbers);
    };
    EXPECT_EQ(errorOf(refusedGroup), "all_gather: the output has 3 elements, and must have 6");
    comm.all_reduce(numbers);
    EXPECT_THAT(numbers, Each(2));
  });
}

TEST(Asynchronous, CallsRunInOrderWhileTheCallerDoesOtherThings) {
  runRanks(3, [](Rank& rank, Communicator& comm) {
    Ints numbers(kLarge, rank.rank + 1);
    Ints gathered(3);
    if (rank.rank == 0) rank.barrier();
    const Request sum = comm.all_reduce_async(numbers);
    Group group;
    comm.all_gather(std::span(numbers).last(1), gathered);
    const Request gather = group.end_async();
    if (rank.rank != 0) {
      rank.barrier();  // The calls above have therefore returned before rank 0 has begun its own.
      poll(gather);
    }
    comm.all_reduce(gathered);
    EXPECT_TRUE(sum.done());
    EXPECT_THAT(gathered, Each(18));
  });
}

TEST(Asynchronous, MessagesOnSomeRanksChangeNoCollective) {
  runRanks(3, [](Rank& rank, Communicator& comm) {
    for (int round = 0; round < 40; ++round) {
      Ints sum{1};
      Ints message{rank.rank == 0 ? round : -1};
      const bool sendsLater = round % 2 == 1;
      Group group;
      comm.all_reduce(sum);
      if (rank.rank == 0 && !sendsLater) comm.send(message, 1);
      if (rank.rank == 1) comm.recv(message, 0);
      group.end_async().wait();
      if (rank.rank == 0 && sendsLater) comm.send(message, 1);
      EXPECT_EQ(sum[0], 3);
      EXPECT_EQ(message[0], rank.rank < 2 ? round : -1);
      // This looks just like the library's own agreement.
      std::vector<uint32_t> least{7};
      comm.all_reduce(least, ncclMin);
      EXPECT_EQ(least[0], 7);
    }
  });
}

TEST(Asynchronous, TheLibrarysAgreementCannotPassForAUsersCall) {
  runJob({.ranks = 2}, [](Rank& rank) {
    ncclComm_t comm = rank.connect();
    uint32_t number = 7;
    const auto least = [&] { return ncclAllReduce(&number, &number, 1, ncclUint32, ncclMin, comm, nullptr); };
    if (rank.rank == 0) {
      ASSERT_OK(ncclGroupStart());
      ASSERT_OK(least());
      EXPECT_NE(braidGroupEndAsync(nullptr), ncclSuccess);
    } else {
      // Rank 1 wrongly makes its calls synchronously, so its second one meets rank 0's agreement.
      least();
      EXPECT_NE(least(), ncclSuccess);
    }
    EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("made by Braid for asynchronous calls"));
    EXPECT_EQ(number, 7);
    rank.barrier();
    EXPECT_OK(ncclCommAbort(comm));
  });
}

TEST(Asynchronous, TimingNeverChangesAResult) {
  const auto body = [](Rank& rank, Communicator& comm) {
    std::mt19937 alike(1);
    std::mt19937 own(rank.rank);
    for (int round = 0; round < 30; ++round) {
      std::vector<Ints> buffers;
      std::vector<int> expected;
      std::vector<Request> requests;
      for (int call = 0; call < 40; ++call) {
        // Some calls take the last one's result, and some are too large to fuse.
        if (call > 0 && alike() % 5 == 0 && expected.back() < 1000) {
          expected.back() *= 4;
        } else {
          buffers.emplace_back(alike() % 16 == 0 ? 3000 : 1 + alike() % 200, call + rank.rank);
          expected.push_back(4 * call + 6);
        }
        requests.push_back(comm.all_reduce_async(buffers.back()));
        if (own() % 20 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 500));
        if (own() % 30 == 0) requests[own() % requests.size()].wait();
      }
      for (const Request& request : requests) request.wait();
      for (size_t i = 0; i < buffers.size(); ++i) ASSERT_THAT(buffers[i], Each(expected[i]));
    }
  };
  runRanks(4, body, {{"NCCL_AGG_CHANNEL_SIZE", "8192"}, {"NCCL_AGG_CHANNEL_TIME", "300"}});
}

/// The long delay lets all calls queue up before the first one runs.
TEST(Asynchronous, QueuedCallsThatShareMemoryActAsIfRunOneByOne) {
  const auto body = [](Rank& rank, Communicator& comm) {
    constexpr size_t kCount = 4;
    // The ranks' buffers overlap in different ways, so each follows both ranks' memory.
    std::array<std::mt19937, 2> random{std::mt19937(1), std::mt19937(2)};
    std::array<std::vector<uint32_t>, 2> expected;
    for (const int owner : {0, 1}) std::generate_n(std::back_inserter(expected[owner]), 200, std::ref(random[owner]));
    std::vector<uint32_t> memory = expected[rank.rank];
    std::vector<Request> requests;
    for (int call = 0; call < 300; ++call) {
      std::array<uint32_t, kCount> sum{};
      std::array<size_t, 2> from{};
      std::array<size_t, 2> to{};
      for (const int owner : {0, 1}) {
        from[owner] = random[owner]() % (memory.size() - kCount);
        to[owner] = random[owner]() % (memory.size() - kCount);
        if (from[owner] < to[owner] + kCount && to[owner] < from[owner] + kCount) to[owner] = from[owner];
        for (size_t i = 0; i < kCount; ++i) sum[i] += expected[owner][from[owner] + i];
      }
      for (const int owner : {0, 1}) std::ranges::copy(sum, &expected[owner][to[owner]]);
      requests.push_back(comm.all_reduce_async(std::span(memory).subspan(from[rank.rank], kCount),
                                               std::span(memory).subspan(to[rank.rank], kCount)));
    }
    rank.barrier();
    requests.back().wait();
    EXPECT_EQ(memory, expected[rank.rank]);
  };
  runRanks(2, body, longDelay());
}

/// Scenario 35. Had the group been queued and skipped, rank 0's next call would have met rank 1's first.
TEST(Asynchronous, AGroupThatCannotRunIsRefusedBeforeItIsQueued) {
  runRanks(2, [](Rank& rank, Communicator& comm) {
    Ints numbers{1};
    if (braidRequest_t request = nullptr; rank.rank == 0) {
      ncclGroupStart();
      ncclAllReduce(numbers.data(), numbers.data(), 1, ncclInt, ncclSum, comm.get(), nullptr);
      ncclSend(numbers.data(), 1, ncclInt, 0, comm.get(), nullptr);
      EXPECT_ERROR(braidGroupEndAsync(&request), ncclInvalidUsage, "sends to itself need their receives");
      EXPECT_EQ(request, nullptr);
    }
    comm.all_reduce_async(numbers).wait();
    EXPECT_EQ(numbers[0], 2);
  });
}

/// Scenario 46.
TEST(Asynchronous, AGroupsCallsRunBeforeItsFinalizeOrDestroy) {
  runJob({}, [](Rank& rank) {
    for (const bool finalizes : {true, false}) {
      ncclComm_t comm = rank.connect();
      int number = 1;
      ncclGroupStart();
      ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, nullptr);
      EXPECT_OK(finalizes ? ncclCommFinalize(comm) : ncclCommDestroy(comm));
      EXPECT_OK(braidGroupEndAsync(nullptr));
      EXPECT_EQ(number, 2);
      EXPECT_OK(ncclCommDestroy(finalizes ? comm : nullptr));
    }
  });
}

/// The sizes of the batches in which 11 queued all-reduces of 400 bytes run.
Ints batchesWith(Environment environment) {
  const auto log = std::filesystem::temp_directory_path() / ("braid-fusion-" + std::to_string(getpid()));
  environment.insert({{"NCCL_DEBUG", "INFO"}, {"NCCL_DEBUG_SUBSYS", "COLL"}});
  runJob({.ranks = 2, .environment = environment}, [&](Rank& rank) {
    rank.setEnvironment({{"NCCL_DEBUG_FILE", rank.rank == 0 ? log.string() : "/dev/null"}});
    Communicator comm(rank.connect());
    std::vector<Ints> buffers(11, Ints(100, 1));
    std::vector<Request> requests;
    requests.reserve(buffers.size());
    for (Ints& buffer : buffers) requests.push_back(comm.all_reduce_async(buffer));
    rank.barrier();
    requests.back().wait();
    EXPECT_THAT(buffers, Each(Each(2)));
  });
  Ints batches;
  std::ifstream lines(log);
  for (std::string word; lines >> word;) {
    if (word == "fuses") lines >> batches.emplace_back();
  }
  std::filesystem::remove(log);
  return batches;
}

TEST(Asynchronous, QueuedAllReducesAreFusedUpToTheLimit) {
  Environment environment = longDelay();
  EXPECT_THAT(batchesWith(environment), ElementsAre(10));
  environment["NCCL_AGG_CHANNEL_SIZE"] = "1700";
  const Ints limited = batchesWith(environment);
  EXPECT_THAT(limited, testing::AllOf(testing::Not(testing::IsEmpty()), Each(testing::Le(4))));
  environment["NCCL_FLUSH_ENABLE"] = "1";
  EXPECT_THAT(batchesWith(environment), ElementsAre());
}

TEST(Asynchronous, TheDelayEndsOnceAnyRankWaits) {
  const auto body = [](Rank& rank, Communicator& comm) {
    Ints numbers(1, 1);
    const Request request = comm.all_reduce_async(numbers);
    std::this_thread::sleep_for(50ms);
    EXPECT_FALSE(request.done());
    rank.barrier();
    if (rank.rank == 0) {
      EXPECT_TRUE(request.wait_for(30s));
    }
    poll(request);
    EXPECT_EQ(numbers[0], 3);
  };
  runRanks(3, body, longDelay());
}

TEST(Asynchronous, TheDelayEndsByItself) {
  runRanks(2, [](Rank&, Communicator& comm) {
    Ints numbers(1, 1);
    poll(comm.all_reduce_async(numbers));
    EXPECT_EQ(numbers[0], 2);
  });
}

TEST(Asynchronous, AMismatchFailsItsRequestAndTheLaterOnes) {
  runRanks(2, [](Rank& rank, Communicator& comm) {
    Ints uneven(5 + rank.rank);
    Ints later(1);
    const Request first = comm.all_reduce_async(uneven);
    const Request second = comm.all_reduce_async(later);
    EXPECT_THAT(errorOf([&] { second.wait(); }), HasSubstr("call 1 differs"));
    EXPECT_THAT(errorOf([&] { first.wait(); }), HasSubstr("AllReduce(count="));
  });
}

TEST(Asynchronous, DestroyFinishesTheQueueAndAbortFailsIt) {
  runRanks(2, [](Rank& rank, Communicator& comm) {
    Ints numbers(1, 1);
    std::optional<Communicator> other = comm.split(0);
    ASSERT_TRUE(other);
    const Request finished = other->all_reduce_async(numbers);
    other.reset();
    EXPECT_TRUE(finished.done());
    EXPECT_EQ(numbers[0], 2);
    if (rank.rank == 0) {
      const Request lonely = comm.all_reduce_async(numbers);
      EXPECT_FALSE(lonely.wait_for(20ms));
      comm.abort();
      EXPECT_THAT(errorOf([&] { lonely.wait(); }), HasSubstr("aborted"));
    }
    rank.barrier();
  });
}

TEST(Asynchronous, MisuseIsRefusedByName) {
  runRanks(1, [](Rank& rank, Communicator& comm) {
    Communicator mail(rank.connect());
    Ints numbers(1);
    comm.all_reduce_async(numbers).wait();
    mail.send_tagged(numbers, 0).wait();
    EXPECT_THAT(errorOf([&] { comm.send_tagged(numbers, 0).wait(); }), HasSubstr("takes no other calls"));
    EXPECT_THAT(errorOf([&] { mail.all_reduce(numbers); }), HasSubstr("takes no other calls"));
    EXPECT_THAT(errorOf([&] { mail.recv_tagged(numbers, 1).wait(); }), HasSubstr("peer 1 is out of range"));
    EXPECT_ERROR(braidAllReduceAsync(nullptr, numbers.data(), 1, ncclInt, ncclSum, comm.get(), nullptr),
                 ncclInvalidArgument, "sendbuff is NULL");
    EXPECT_ERROR(braidGroupEndAsync(nullptr), ncclInvalidUsage, "no group is open");
    EXPECT_ERROR(braidRequestWait(nullptr, 1), ncclInvalidArgument, "request is NULL");
    EXPECT_ERROR(braidCommSetTimeout(comm.get(), -1), ncclInvalidArgument, "must be 0 or more");
    const auto inAGroup = [&] {
      const Group group;
      comm.all_reduce_async(numbers).wait();
    };
    EXPECT_THAT(errorOf(inAGroup), HasSubstr("cannot be part of a group"));
  });
}

TEST(AsynchronousGpu, IsRefused) {
  requireDevice(Device::gpu);
  if (IsSkipped()) return;
  runConnected({.device = Device::gpu, .ranks = 1}, [](Rank&, ncclComm_t comm) {
    EXPECT_ERROR(braidSendTagged(nullptr, 0, 0, 0, comm, nullptr), ncclInvalidUsage, "needs a CPU communicator");
  });
}

}  // namespace
}  // namespace braid::test
