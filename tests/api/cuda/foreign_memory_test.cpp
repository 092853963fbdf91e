// Zero copy on memory that is not from ncclMemAlloc.
#include <cuda.h>

#include "api/cuda/zero_copies.hpp"

#define DRIVER(name) driverFunction<decltype(name)>(#name)

namespace braid::test {
namespace {

using ForeignMemoryGpu = OnGpu;

/// One range of addresses with several allocations behind it, as an expandable segment has.
class Segment {
 public:
  static constexpr size_t kPartBytes = 2 << 20;
  static constexpr size_t kParts = 2;

  explicit Segment(CUmemAllocationHandleType handles = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) : handles_(handles) {
    EXPECT_EQ(DRIVER(cuMemAddressReserve)(&start_, kParts * kPartBytes, 0, 0, 0), CUDA_SUCCESS);
    for (size_t part = 0; part < kParts; ++part) map(part);
  }
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment() {
    for (size_t part = 0; part < kParts; ++part) unmap(part);
    EXPECT_EQ(DRIVER(cuMemAddressFree)(start_, kParts * kPartBytes), CUDA_SUCCESS);
  }

  void replace(size_t part) {
    unmap(part);
    map(part);
  }
  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(start_); }  // NOLINT(*-int-to-ptr)

 private:
  void map(size_t part) {
    CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, {}}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    ASSERT_CUDA(cudaGetDevice(&access.location.id));
    const CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED, handles_, access.location};
    CUmemGenericAllocationHandle memory = 0;
    ASSERT_EQ(DRIVER(cuMemCreate)(&memory, kPartBytes, &properties, 0), CUDA_SUCCESS);
    ASSERT_EQ(DRIVER(cuMemMap)(start_ + part * kPartBytes, kPartBytes, 0, memory, 0), CUDA_SUCCESS);
    ASSERT_EQ(DRIVER(cuMemSetAccess)(start_ + part * kPartBytes, kPartBytes, &access, 1), CUDA_SUCCESS);
    ASSERT_EQ(DRIVER(cuMemRelease)(memory), CUDA_SUCCESS);
  }
  void unmap(size_t part) const { EXPECT_EQ(DRIVER(cuMemUnmap)(start_ + part * kPartBytes, kPartBytes), CUDA_SUCCESS); }

  CUmemAllocationHandleType handles_;
  CUdeviceptr start_ = 0;
};

constexpr size_t kBytes = Segment::kParts * Segment::kPartBytes;
constexpr size_t kMargin = 4096;
const Recipe kSum{.count = 100'000};

/// The input crosses the first 2 MiB's end, and the output follows it.
Placer acrossParts(std::byte* start) {
  return [start](size_t /*bytes*/) { return start + Segment::kPartBytes - size_t{200} * 1024; };
}

void* registerMostOf(std::byte* start, ncclComm_t comm) {
  void* handle = nullptr;
  EXPECT_OK(ncclCommRegister(comm, start + kMargin, kBytes - 2 * kMargin, &handle));
  return handle;
}

std::shared_ptr<std::byte> allocateLegacy() {
  void* block = nullptr;
  EXPECT_EQ(cudaMalloc(&block, kBytes), cudaSuccess);
  return {static_cast<std::byte*>(block), cudaFree};
}

Environment withLegacyMemory() {
  Environment environment = simple();
  environment["NCCL_LEGACY_CUDA_REGISTER"] = "1";
  return environment;
}

TEST_F(ForeignMemoryGpu, VirtualMemoryGoesWithoutCopiesUntilAnAddressIsReused) {
  runJob({Device::gpu, 3}, [](Rank& rank) {
    const int found = countZeroCopies(rank, simple(), [&](ncclComm_t comm) {
      Segment segment;
      void* handle = registerMostOf(segment.data(), comm);
      ASSERT_NE(handle, nullptr);
      run(rank, comm, kSum, acrossParts(segment.data()));
      // The peers still have the old memory at that place.
      if (rank.rank == 1) segment.replace(1);
      run(rank, comm, {.count = kSum.count, .seed = 7}, acrossParts(segment.data()));
      EXPECT_OK(ncclCommDeregister(comm, handle));
      handle = registerMostOf(segment.data(), comm);
      run(rank, comm, kSum, acrossParts(segment.data()));

      const Operation operation(rank, kSum, acrossParts(segment.data()));
      const auto replay = capture(rank.stream, [&] { EXPECT_OK(operation.enqueue(comm, rank.stream)); });
      ASSERT_CUDA(cudaGraphLaunch(replay.get(), rank.stream));
      operation.check();
      EXPECT_OK(ncclCommDeregister(comm, handle));
    });
    expectZeroCopies(found, 2);
  });
}

TEST_F(ForeignMemoryGpu, VirtualMemoryThatCannotBeSharedIsCopied) {
  runConnected({Device::gpu, 2}, [](Rank& rank, ncclComm_t comm) {
    const Segment unshared(CU_MEM_HANDLE_TYPE_NONE);
    EXPECT_EQ(registerMostOf(unshared.data(), comm), nullptr);
    EXPECT_EQ(registerMostOf(allocateLegacy().get(), comm), nullptr);
    std::vector<std::byte> host(kBytes);
    EXPECT_EQ(registerMostOf(host.data(), comm), nullptr);
    run(rank, comm, kSum, acrossParts(unshared.data()));
  });
}

TEST_F(ForeignMemoryGpu, LegacyMemoryCanBeFreedAndItsAddressReused) {
  runJob({Device::gpu, 3}, [](Rank& rank) {
    const int found = countZeroCopies(rank, withLegacyMemory(), [&](ncclComm_t comm) {
      for (uint64_t turn = 0; turn < 3; ++turn) {
        const auto memory = allocateLegacy();
        void* handle = registerMostOf(memory.get(), comm);
        ASSERT_NE(handle, nullptr);
        rank.barrier();
        run(rank, comm, {.count = kSum.count, .seed = turn}, acrossParts(memory.get()));
        EXPECT_OK(ncclCommDeregister(comm, handle));
      }
    });
    expectZeroCopies(found, 3);
  });
}

TEST_F(ForeignMemoryGpu, LegacyMemoryStaysRegisteredWhileAPeersKernelWaits) {
  runJob({Device::gpu, 2}, [](Rank& rank) {
    countZeroCopies(rank, withLegacyMemory(), [&](ncclComm_t comm) {
      const auto memory = allocateLegacy();
      void* handle = registerMostOf(memory.get(), comm);
      const Operation operation(rank, {.count = 8});
      rank.barrier();
      if (rank.rank == 1) {
        ASSERT_OK(operation.enqueue(comm, rank.stream));
      }
      rank.barrier();
      if (rank.rank == 0) {
        EXPECT_ERROR(ncclCommDeregister(comm, handle), ncclInvalidUsage, "rank 1 can close it only once its kernels");
        ASSERT_OK(operation.enqueue(comm, rank.stream));
      }
      operation.check();
      EXPECT_OK(ncclCommDeregister(comm, handle));
    });
  });
}

TEST_F(ForeignMemoryGpu, AbruptEndOfAPeerKeepsNobodyFromDeregistering) {
  runJob({Device::gpu, 2}, [](Rank& rank) {
    rank.setEnvironment(withLegacyMemory());
    ncclComm_t comm = rank.connect();
    const Segment segment;
    const auto memory = allocateLegacy();
    const std::array handles{registerMostOf(segment.data(), comm), registerMostOf(memory.get(), comm)};
    EXPECT_THAT(handles, testing::Each(testing::NotNull()));
    rank.barrier();
    if (rank.rank == 1) _exit(0);
    const Operation operation(rank, kSum, acrossParts(segment.data()));
    EXPECT_EQ(rank.outcome(operation.enqueue(comm, rank.stream), comm), ncclRemoteError);
    for (void* handle : handles) EXPECT_OK(ncclCommDeregister(comm, handle));
    EXPECT_OK(ncclCommAbort(comm));
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  });
}

}  // namespace
}  // namespace braid::test
