#include "bootstrap/atfork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

namespace braid {
namespace {

/// Linux's default ceiling on descriptors. A higher one is left unshielded.
constexpr int kMaxDescriptors = 1 << 20;
constexpr int kWordBits = 64;

// A bit for each descriptor, since the child of a threaded process may take no lock.
std::array<std::atomic<uint64_t>, kMaxDescriptors / kWordBits> shielded;
std::atomic<int> wordsInUse{0};

uint64_t bitOf(int descriptor) { return uint64_t{1} << (descriptor % kWordBits); }

/// The numbers stay taken, so that the child's copies of their owners cannot close anything else.
void dropInChild() {
  const int words = wordsInUse.load(std::memory_order_relaxed);
  const int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
  if (nothing < 0) return;
  for (int word = 0; word < words; ++word) {
    for (uint64_t bits = shielded[word].exchange(0, std::memory_order_relaxed); bits != 0; bits &= bits - 1) {
      dup3(nothing, word * kWordBits + std::countr_zero(bits), O_CLOEXEC);
    }
  }
  close(nothing);
}

}  // namespace

void closeInChildren(int descriptor) {
  [[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, dropInChild);
  if (descriptor < 0 || descriptor >= kMaxDescriptors) return;
  const int word = descriptor / kWordBits;
  int known = wordsInUse.load(std::memory_order_relaxed);
  while (known <= word && !wordsInUse.compare_exchange_weak(known, word + 1, std::memory_order_relaxed)) {
  }
  shielded[word].fetch_or(bitOf(descriptor), std::memory_order_relaxed);
}

void forgetInChildren(int descriptor) {
  if (descriptor < 0 || descriptor >= kMaxDescriptors) return;
  shielded[descriptor / kWordBits].fetch_and(~bitOf(descriptor), std::memory_order_relaxed);
}

}  // namespace braid
