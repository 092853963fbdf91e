#include "executor/cpu/slot_writer.hpp"

#include <algorithm>
#include <chrono>
#include <tuple>

#include "executor/cpu/copies.hpp"

namespace braid::cpu {
namespace {

/// How much faster streaming must be to win a trial, since it also slows the readers. On EPYC the ratio is under 1.1
/// between cores that share a cache, and over 1.4 between those that do not. On a Xeon whose cores share a cache,
/// the writer alone can gain more than 1.25 while the whole call takes up to 1.7 times as long.
double leastGain() {
#ifdef __x86_64__
  if (__builtin_cpu_is("intel")) return 2.0;
#endif
  return 1.25;
}

/// Waits until this core's stores have left it. Only x86 has streaming copies, so only it needs this.
void drainStores() {
#ifdef __x86_64__
  __builtin_ia32_mfence();
#endif
}

/// The time that the copy's stores take.
auto timeOf(decltype(copyShared) copy, std::byte* to, const std::byte* from, size_t bytes) {
  // The source is first brought into the cache by loads. A prefetch may be dropped, and reading would then be timed
  // too.
  for (size_t i = 0; i < bytes; i += kCacheLine)
    std::ignore = +*reinterpret_cast<const volatile unsigned char*>(from + i);
  drainStores();
  const auto start = std::chrono::steady_clock::now();
  copy(to, from, bytes);
  drainStores();
  return std::chrono::steady_clock::now() - start;
}

}  // namespace

void SlotWriter::write(std::byte* slot, const std::byte* payload, size_t bytes) {
  if (bytes >= kLeastStreamed && ++writes_ % kWritesPerTrial == 0) return writeOnTrial(slot, payload, bytes);
  (streams(bytes) ? copyStreaming : copyShared)(slot, payload, bytes);
}

void SlotWriter::writeOnTrial(std::byte* slot, const std::byte* payload, size_t bytes) {
  const size_t half = bytes / 2 / kCacheLine * kCacheLine;
  const auto cached = timeOf(copyShared, slot, payload, half);
  // The first streaming copy after cached writes also evicts them, which later ones need not, so the second is timed.
  copyStreaming(slot + half, payload + half, bytes - half);
  const auto streamed = timeOf(copyStreaming, slot + half, payload + half, bytes - half);
  votes_ = std::clamp(votes_ + (cached > leastGain() * streamed ? 1 : -1), 0, kMostVotes);
}

}  // namespace braid::cpu
