#include "executor/cpu/slot_writer.hpp"

#include <algorithm>
#include <chrono>
#include <tuple>

#include "executor/cpu/copies.hpp"

namespace braid::cpu {
namespace {

constexpr size_t kLine = 64;
/// Streaming slows the readers too. On EPYC a trial gives less than 1.1 within one cache, and over 1.4 between two.
constexpr double kLeastGain = 1.25;

/// Waits until this core's stores have left it. Only x86 has a second way to copy.
void drainStores() {
#ifdef __x86_64__
  __builtin_ia32_mfence();
#endif
}

/// The time that the copy's stores take.
auto timeOf(decltype(copyShared) copy, std::byte* to, const std::byte* from, size_t bytes) {
  // Loads, since a prefetch may be dropped and leave the time of reading to count.
  for (size_t i = 0; i < bytes; i += kLine) std::ignore = +*reinterpret_cast<const volatile unsigned char*>(from + i);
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
  const size_t half = bytes / 2 / kLine * kLine;
  const auto cached = timeOf(copyShared, slot, payload, half);
  // The first stream after cached writes also evicts them, which later ones need not.
  copyStreaming(slot + half, payload + half, bytes - half);
  const auto streamed = timeOf(copyStreaming, slot + half, payload + half, bytes - half);
  votes_ = std::clamp(votes_ + (cached > kLeastGain * streamed ? 1 : -1), 0, kMostVotes);
}

}  // namespace braid::cpu
