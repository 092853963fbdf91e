#include "support/memory.hpp"

#include <cstring>

#if BRAID_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace braid::test {

Memory::Memory(const Rank& rank, size_t bytes, const Placer& place) : rank_(rank), bytes_(bytes) {
  if (place) {
    data_ = {place(bytes), [](std::byte*) {}};
    return;
  }
#if BRAID_HAS_CUDA
  if (rank.onGpu) {
    // Unlike cudaFree, these do not wait for the kernels of other ranks in the process.
    void* block = nullptr;
    EXPECT_EQ(cudaMallocAsync(&block, bytes, rank.stream), cudaSuccess);
    rank.synchronize();
    data_ = {static_cast<std::byte*>(block), [stream = rank.stream](std::byte* held) { cudaFreeAsync(held, stream); }};
    return;
  }
#endif
  constexpr std::align_val_t kAlignment{256};
  data_ = {static_cast<std::byte*>(operator new(bytes, kAlignment)),
           [=](std::byte* held) { operator delete(held, kAlignment); }};
}

void Memory::copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
#if BRAID_HAS_CUDA
  if (rank_.onGpu) {
    rank_.synchronize();  // A pageable copy that waits for a kernel can hold up other threads' launches.
    EXPECT_EQ(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, rank_.stream), cudaSuccess);
  }
#endif
  if (!rank_.onGpu) std::memcpy(to, from, bytes);
  rank_.synchronize();
}

void expectWorking(const Rank& rank, ncclComm_t comm) {
  int own = -1;
  int size = 0;
  ASSERT_OK(ncclCommUserRank(comm, &own));
  ASSERT_OK(ncclCommCount(comm, &size));
  const Array<int32_t> numbers(rank, 5, own + 1);
  ASSERT_OK(
      rank.outcome(ncclAllReduce(numbers.data(), numbers.data(), 5, ncclInt32, ncclSum, comm, rank.stream), comm));
  EXPECT_THAT(numbers.values(), testing::Each(size * (size + 1) / 2));
}

}  // namespace braid::test
