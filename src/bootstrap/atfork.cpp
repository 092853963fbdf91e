#include "bootstrap/atfork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <array>

#include <bit>
#include <cstdint>

namespace braid {
namespace {

/// Linux's default ceiling on descriptor numbers. Children inherit any higher descriptor as usual.
constexpr int kMaxDescriptors = 1 << 20;
constexpr int kWordBits = 64;

// The set of descriptors is a bitmap of atomics, since the child of a threaded process must not take a lock. All
// accesses are relaxed: the bits publish no other data, and the child reads its own copy of them with one thread.
std::array<std::atomic<uint64_t>, kMaxDescriptors / kWordBits> marked;
std::atomic<int> wordsInUse{0};

uint64_t bitOf(int descriptor) { return uint64_t{1} << (descriptor % kWordBits); }

/// Runs in the child. Descriptors are replaced and not closed, because the child has copies of the Socket objects,
/// whose destructors would otherwise close unrelated files that had reused the numbers.
void replaceInChild() {
  forkDepth.fetch_add(1, std::memory_order_relaxed);
  const int words = wordsInUse.load(std::memory_order_relaxed);
  const int devNull = open("/dev/null", O_RDWR | O_CLOEXEC);
  if (devNull < 0) return;
  for (int word = 0; word < words; ++word) {
    for (uint64_t bits = marked[word].exchange(0, std::memory_order_relaxed); bits != 0; bits &= bits - 1) {
      dup3(devNull, word * kWordBits + std::countr_zero(bits), O_CLOEXEC);
    }
  }
  close(devNull);
}

}  // namespace

void closeInChildren(int descriptor) {
  [[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, replaceInChild);
  if (descriptor < 0 || descriptor >= kMaxDescriptors) return;
  const int word = descriptor / kWordBits;
  int known = wordsInUse.load(std::memory_order_relaxed);
  while (known <= word && !wordsInUse.compare_exchange_weak(known, word + 1, std::memory_order_relaxed)) {
  }
  marked[word].fetch_or(bitOf(descriptor), std::memory_order_relaxed);
}

void forgetInChildren(int descriptor) {
  if (descriptor < 0 || descriptor >= kMaxDescriptors) return;
  marked[descriptor / kWordBits].fetch_and(~bitOf(descriptor), std::memory_order_relaxed);
}

}  // namespace braid
