// Registered buffers and windows.
#include <list>

#include "api/cuda/zero_copies.hpp"

namespace braid::test {
namespace {

using RegistrationGpu = OnGpu;

/// Memory from ncclMemAlloc, handed out piece by piece.
class Heap {
 public:
  static constexpr size_t kBytes = 40 << 20;

  explicit Heap(size_t bytes = kBytes) : bytes_(bytes) { EXPECT_OK(ncclMemAlloc(&start_, bytes)); }
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap() { EXPECT_OK(ncclMemFree(start_)); }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(start_); }

  /// Pieces start at `offset`.
  [[nodiscard]] Placer from(size_t offset) const {
    return [this, used = offset](size_t bytes) mutable {
      std::byte* piece = data() + std::exchange(used, used + (bytes + 255) / 256 * 256);
      EXPECT_LE(used, bytes_);
      return piece;
    };
  }

  void* registerWith(ncclComm_t comm) const {
    void* handle = nullptr;
    EXPECT_OK(ncclCommRegister(comm, start_, bytes_, &handle));
    EXPECT_NE(handle, nullptr);
    return handle;
  }

 private:
  size_t bytes_;
  void* start_ = nullptr;
};

TEST_F(RegistrationGpu, EveryCollectiveGoesWithoutCopies) {
  for (const int ranks : {2, 5, 9}) {
    runJob({Device::gpu, ranks}, [](Rank& rank) {
      const Heap heap;
      for (const char* algorithm : {"OneShot", "OneShot;allreduce:TwoShot;broadcast:TwoShot;reduce:TwoShot"}) {
        Environment environment = simple();
        environment["NCCL_ALGO"] = algorithm;
        environment["NCCL_MAX_CTAS"] = "2";
        int calls = 0;
        const int found = countZeroCopies(rank, environment, [&](ncclComm_t comm) {
          heap.registerWith(comm);
          std::mt19937_64 random(rank.size);
          for (; calls < 48; ++calls) {
            Recipe recipe = Recipe::random(random, rank.size, calls < 8 ? 16 << 20 : 1 << 20, true);
            recipe.kind = static_cast<Kind>(calls % 8);
            recipe.inPlace = calls / 8 % 2 == 1 && recipe.kind != Kind::allToAll;
            recipe.count = (recipe.count / rank.size / 16 + 1) * 16;
            recipe.aligned = true;
            run(rank, comm, recipe, heap.from(size_t{4096} * rank.rank));
          }
          run(rank, comm, {.count = 3'000'000, .inPlace = true, .pairwise = true}, heap.from(0));
          ++calls;
        });
        expectZeroCopies(found, calls);
      }
    });
  }
}

TEST_F(RegistrationGpu, RanksThatDisagreeStillGetTheResult) {
  runJob({Device::gpu, 3}, [](Rank& rank) {
    const Heap heap;
    const int found = countZeroCopies(rank, simple(), [&](ncclComm_t comm) {
      void* handle = heap.registerWith(comm);
      const Placer registered = heap.from(0);
      // In every fourth call all ranks use registered buffers. A root that does not may run ahead of the others.
      for (const bool grouped : {false, true}) {
        std::list<Operation> operations;
        for (int i = 0; i < 32; ++i) {
          const Recipe recipe{.kind = static_cast<Kind>(i / 4), .count = 4000, .root = i % 3, .seed = uint64_t(i)};
          operations.emplace_back(rank, recipe, i % 4 == rank.rank ? Placer{} : Placer(std::ref(registered)));
        }
        if (rank.rank == 2) usleep(20'000);
        if (grouped) ncclGroupStart();
        for (const Operation& operation : operations) ASSERT_OK(operation.enqueue(comm, rank.stream));
        ASSERT_OK(grouped ? ncclGroupEnd() : ncclSuccess);
        for (const Operation& operation : operations) operation.check();
      }
      run(rank, comm, {.count = 4001, .aligned = false}, heap.from(0));
      if (rank.rank == 1) {
        EXPECT_OK(ncclCommDeregister(comm, handle));
        EXPECT_ERROR(ncclCommDeregister(comm, handle), ncclInvalidArgument, "not a registration");
      }
      run(rank, comm, {.count = 4000}, heap.from(0));
    });
    expectZeroCopies(found, 8);  // A group's small calls share a launch, which has no zero copy.
  });
}

TEST_F(RegistrationGpu, AnAllToAllInPlaceIsCopied) {
  runJob({Device::gpu, 3}, [](Rank& rank) {
    const Heap heap;
    const int found = countZeroCopies(rank, simple(), [&](ncclComm_t comm) {
      heap.registerWith(comm);
      for (const bool inPlace : {true, false})
        run(rank, comm, {.kind = Kind::allToAll, .count = 1 << 20, .inPlace = inPlace}, heap.from(0));
    });
    expectZeroCopies(found, 1);
  });
}

TEST_F(RegistrationGpu, ALargeCallLeavesItsPlanOnlyIfAllRanksRegistered) {
  // The cost model is told that Simple is slow, and then that the direct algorithms are too, so that it plans LL or
  // LL128, and then a ring. Five collectives have a ring algorithm.
  for (const auto& model :
       {std::pair("start=1e5,ring_start=1e5", 8), {"start=1e5,short_start=1e5,tiny_start=1e5", 5}}) {
    const char* costs = model.first;
    const int kinds = model.second;
    runJob({Device::gpu, 3}, [&](Rank& rank) {
      const Heap heap;
      const int found = countZeroCopies(rank, {{"BRAID_COST_MODEL", costs}}, [&](ncclComm_t comm) {
        heap.registerWith(comm);
        for (int i = 0; i < 4 * kinds; ++i) {
          const Recipe recipe{.kind = static_cast<Kind>(i / 4),
                              .op = i % 8 < 4 ? ncclAvg : ncclSum,
                              .count = 1 << 20,
                              .root = i % 3,
                              .seed = uint64_t(i)};
          run(rank, comm, recipe, i % 4 == rank.rank ? Placer{} : heap.from(0));
          run(rank, comm, {.count = 100, .seed = uint64_t(i)}, heap.from(0));
        }
      });
      expectZeroCopies(found, kinds);
    });
  }
}

TEST_F(RegistrationGpu, AGroupsLargeCallsGoWithoutCopiesAmongItsSmallOnes) {
  runJob({Device::gpu, 4}, [](Rank& rank) {
    const Heap heap(256 << 20);
    const int found = countZeroCopies(rank, {{"NCCL_MAX_CTAS", "2"}}, [&](ncclComm_t comm) {
      heap.registerWith(comm);
      const Placer registered = heap.from(0);
      std::list<Operation> operations;
      for (int i = 0; i < 24; ++i) {
        const Recipe recipe{.kind = static_cast<Kind>(i / 3),
                            .type = i % 2 == 0 ? ncclFloat32 : ncclBfloat16,
                            .op = ncclAvg,
                            .count = i % 3 == 0 ? size_t{1000} : size_t{1} << 20,
                            .root = i % 4,
                            .seed = uint64_t(i)};
        const bool refuses = i % 3 == 2 && i % 4 == rank.rank;
        operations.emplace_back(rank, recipe, refuses ? Placer{} : Placer(std::ref(registered)));
      }
      const auto enqueue = [&] {
        ncclGroupStart();
        for (const Operation& operation : operations) EXPECT_OK(operation.enqueue(comm, rank.stream));
        EXPECT_OK(ncclGroupEnd());
      };
      enqueue();
      for (const Operation& operation : operations) operation.check();
      const auto replay = capture(rank.stream, enqueue);
      for (const Operation& operation : operations) operation.reset();
      ASSERT_CUDA(cudaGraphLaunch(replay.get(), rank.stream));
      for (const Operation& operation : operations) operation.check();
    });
    expectZeroCopies(found, 16);
  });
}

TEST_F(RegistrationGpu, AWaitForPeersPointersEndsOnAnAbortOrADeparture) {
  for (const bool departs : {false, true}) {
    runJob({Device::gpu, 2}, [&](Rank& rank) {
      const Heap heap;
      ncclComm_t comm = rank.connect();
      heap.registerWith(comm);
      rank.barrier();
      if (rank.rank == 0) {
        ASSERT_OK(ncclAllReduce(heap.data(), heap.data(), 1 << 20, ncclFloat, ncclSum, comm, rank.stream));
        usleep(100'000);
      }
      rank.barrier();
      if (departs && rank.rank == 0) EXPECT_ERROR(rank.outcome(ncclSuccess, comm), ncclRemoteError, "rank 1");
      if (!departs && rank.rank == 1) rank.barrier();
      EXPECT_OK(ncclCommAbort(comm));
      rank.synchronize();
      if (!departs && rank.rank == 0) rank.barrier();
    });
  }
}

TEST_F(RegistrationGpu, ABufferStaysMappedForTheCallsAndGraphsThatUseIt) {
  runJob({Device::gpu, 2}, [](Rank& rank) {
    const Heap heap;
    const int found = countZeroCopies(rank, simple(), [&](ncclComm_t comm) {
      const Operation operation(rank, {.count = 100'000}, heap.from(0));
      void* handle = heap.registerWith(comm);
      rank.barrier();
      if (rank.rank == 1) usleep(50'000);
      ASSERT_OK(operation.enqueue(comm, rank.stream));
      EXPECT_OK(ncclCommDeregister(comm, handle));
      operation.check();

      handle = heap.registerWith(comm);
      const auto replay = capture(rank.stream, [&] { EXPECT_OK(operation.enqueue(comm, rank.stream)); });
      EXPECT_OK(ncclCommDeregister(comm, handle));
      for (int i = 0; i < 3; ++i) {
        usleep(10'000);
        operation.reset();
        ASSERT_CUDA(cudaGraphLaunch(replay.get(), rank.stream));
        operation.check();
      }
    });
    expectZeroCopies(found, 4);
  });
}

TEST_F(RegistrationGpu, UnequalCallsOnRegisteredBuffersFail) {
  runConnected({Device::gpu, 2, false, simple()}, [](Rank& rank, ncclComm_t comm) {
    const Heap heap;
    heap.registerWith(comm);
    const size_t count = rank.rank == 0 ? 1024 : 2048;
    EXPECT_ERROR(
        rank.outcome(ncclAllReduce(heap.data(), heap.data(), count, ncclFloat, ncclSum, comm, rank.stream), comm),
        ncclInvalidUsage, "call 1 differs");
    rank.barrier();
  });
}

TEST_F(RegistrationGpu, AWindowHasNcclsLayout) {
  runJob({Device::gpu, 3}, [](Rank& rank) {
    const Heap heap;
    const int found = countZeroCopies(rank, simple(), [&](ncclComm_t comm) {
      const auto at = [&](void* address, size_t bytes) {
        return Memory(rank, bytes, [=](size_t) { return static_cast<std::byte*>(address); });
      };
      constexpr size_t kOffset = 8192;
      const std::array own{std::byte(rank.rank + 1)};
      at(heap.data() + kOffset, 1).write(0, own);
      ncclWindow_t window = nullptr;
      ASSERT_OK(ncclCommWindowRegister(comm, heap.data() + kOffset, 1 << 20, &window, NCCL_WIN_COLL_SYMMETRIC));
      std::byte* base = nullptr;
      uint32_t stride = 0;
      at(window, 32).read(8, std::as_writable_bytes(std::span(&base, 1)));
      at(window, 32).read(24, std::as_writable_bytes(std::span(&stride, 1)));
      for (int peer = 0; peer < rank.size; ++peer) {
        std::array<std::byte, 1> seen{};
        at(base + (uint64_t{stride} << 32) * peer, 1).read(0, seen);
        EXPECT_EQ(seen[0], std::byte(peer + 1));
      }
      rank.barrier();
      run(rank, comm, {.count = 4000}, heap.from(kOffset));
      EXPECT_OK(ncclCommWindowDeregister(comm, window));

      // One rank's memory cannot be shared.
      const Memory plain(rank, 4096);
      ASSERT_OK(ncclCommWindowRegister(comm, rank.rank == 1 ? plain.data() : heap.data(), 4096, &window, 0));
      EXPECT_EQ(window == nullptr, rank.rank == 1);
      run(rank, comm, {.count = 64}, heap.from(0));
    });
    expectZeroCopies(found, 1);
  });
}

TEST_F(RegistrationGpu, OneThreadRegistersTheWindowsOfAllRanks) {
  runJob({Device::gpu, 1, false, simple()}, [](Rank& rank) {
    const std::array heaps{Heap(), Heap()};
    std::array<ncclComm_t, 2> comms{};
    std::array<ncclWindow_t, 2> windows{};
    ASSERT_OK(ncclCommInitAll(comms.data(), 2, std::array{0, 0}.data()));
    ncclGroupStart();
    for (const int own : {0, 1})
      EXPECT_OK(ncclCommWindowRegister(comms[own], heaps[own].data(), Heap::kBytes, &windows[own], 0));
    ASSERT_OK(ncclGroupEnd());
    const Recipe recipe{.count = 50'000};
    const std::array operations{Operation(rank, 0, 2, recipe, heaps[0].from(0)),
                                Operation(rank, 1, 2, recipe, heaps[1].from(0))};
    ncclGroupStart();
    for (const int own : {0, 1}) EXPECT_OK(operations[own].enqueue(comms[own], rank.stream));
    ASSERT_OK(ncclGroupEnd());
    for (const int own : {0, 1}) {
      operations[own].check();
      EXPECT_OK(ncclCommWindowDeregister(comms[own], windows[own]));
      EXPECT_OK(ncclCommDestroy(comms[own]));
    }
  });
}

}  // namespace
}  // namespace braid::test
