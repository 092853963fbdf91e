#include "bench/test_data.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "algorithm/buffers.hpp"
#include "base/element.hpp"

namespace braid::bench {
namespace {

/// The period of the data, in elements. It is a prime, so that a chunk in the wrong place does not look right.
constexpr size_t kPeriod = 4099;
constexpr size_t kPeriodsPerRead = 256;

/// A bound up to which the type represents every whole number exactly.
uint64_t exactUpTo(ncclDataType_t type) {
  if (type == ncclFloat8e5m2) return 8;
  if (type == ncclFloat8e4m3) return 16;
  if (type == ncclBfloat16) return 256;
  return kTypes[type].bytes == 1 ? 127 : 2048;
}

/// Rings multiply each term of a float average by 1 / ranks, which is exact only for a power of two. The factor, each
/// term, each partial sum and the expected value are then rounded.
double toleranceOf(ncclDataType_t type, ncclRedOp_t op, int ranks) {
  if (op != ncclAvg || !kTypes[type].isFloat || std::has_single_bit(static_cast<unsigned>(ranks))) return 0;
  const int mantissaBits = std::array{10, 23, 52, 7, 3, 2}[type - ncclFloat16];
  return std::expm1((ranks + 2) * std::log1p(std::ldexp(0.5, -mantissaBits)));
}

/// Element `index` of a rank's input.
uint64_t inputOf(ncclDataType_t type, ncclRedOp_t op, int owner, int ranks, size_t index) {
  const uint64_t limit = exactUpTo(type);
  const uint64_t random = scramble(owner * kPeriod + index + 1);
  // With more ranks than the type can count exactly, only some of them contribute to each element.
  const uint64_t place = (owner + index) % ranks;
  if (op == ncclProd) return place + 1 < std::bit_width(limit) ? 1 + random % 2 : 1;
  if (op == ncclMax || op == ncclMin) return random % (limit + 1);
  return place < limit ? random % (std::max<uint64_t>(limit / ranks, 1) + 1) : 0;
}

double combined(ncclRedOp_t op, double left, double right) {
  if (op == ncclMax || op == ncclMin) return op == ncclMax ? std::max(left, right) : std::min(left, right);
  return op == ncclProd ? left * right : left + right;
}

/// An integer type drops the fractions, as its average does.
std::vector<std::byte> encodeTwice(ncclDataType_t type, const std::vector<double>& values) {
  std::vector<std::byte> bytes(2 * values.size() * kTypes[type].bytes);
  withElement(type, [&]<class Element>(Element) {
    for (size_t i = 0; i < 2 * values.size(); ++i) {
      const auto bits = Element::narrow(static_cast<typename Element::Wide>(values[i % values.size()]));
      std::memcpy(&bytes[i * sizeof bits], &bits, sizeof bits);
    }
  });
  return bytes;
}

}  // namespace

TestData::TestData(ncclDataType_t type, ncclRedOp_t op, int rank, int ranks, Workspace& workspace)
    : type_(type),
      size_(kTypes[type].bytes),
      rank_(rank),
      ranks_(ranks),
      workspace_(workspace),
      tolerance_(toleranceOf(type, op, ranks)),
      spoiled_(2 * kPeriod * size_, std::byte{0xff}) {
  std::vector<double> results(kPeriod);
  for (int owner = 0; owner < ranks; ++owner) {
    std::vector<double> values(kPeriod);
    for (size_t i = 0; i < kPeriod; ++i) {
      values[i] = static_cast<double>(inputOf(type, op, owner, ranks, i));
      results[i] = owner == 0 ? values[i] : combined(op, results[i], values[i]);
    }
    inputs_.push_back(encodeTwice(type, values));
  }
  for (double& result : results) result /= op == ncclAvg ? ranks : 1;
  reduced_ = encodeTwice(type, results);
}

bool TestData::isClose(const std::byte* actual, const std::byte* expected, const Period& period) const {
  if (tolerance_ == 0 || &period != &reduced_) return false;
  const auto valueAt = [&](const std::byte* at) {
    return withElement(type_, [&]<class Element>(Element) {
      typename Element::Stored bits;
      std::memcpy(&bits, at, sizeof bits);
      return static_cast<double>(Element::widen(bits));
    });
  };
  return std::abs(valueAt(actual) - valueAt(expected)) <= tolerance_ * valueAt(expected);
}

void TestData::fill(std::byte* to, size_t count, const Period& period, size_t phase) const {
  if (count == 0) return;
  size_t done = std::min(count, kPeriod);
  workspace_.copy(to, &period[phase % kPeriod * size_], done * size_);
  for (; done < count; done *= 2) workspace_.copy(to + done * size_, to, std::min(done, count - done) * size_);
}

uint64_t TestData::compare(const std::byte* actual, size_t count, const Period& period, size_t phase) const {
  const std::byte* expected = &period[phase % kPeriod * size_];
  std::vector<std::byte> read(std::min(count, kPeriod * kPeriodsPerRead) * size_);
  uint64_t wrong = 0;
  for (size_t start = 0; start < count * size_; start += read.size()) {
    const size_t bytes = std::min(read.size(), count * size_ - start);
    workspace_.copy(read.data(), actual + start, bytes);
    for (size_t at = 0; at < bytes; at += kPeriod * size_) {
      const size_t length = std::min(kPeriod * size_, bytes - at);
      if (std::memcmp(&read[at], expected, length) == 0) continue;
      for (size_t i = 0; i < length; i += size_) {
        const bool isSame = std::memcmp(&read[at + i], expected + i, size_) == 0;
        wrong += isSame || isClose(&read[at + i], expected + i, period) ? 0 : 1;
      }
    }
  }
  return wrong;
}

void TestData::prepare(const Work& work, size_t salt) const {
  const Blocks blocks = blocksOf(work.collective, ranks_, rank_ == 0);
  fill(work.output, work.count * (work.collective == Collective::send ? 1 : blocks.output), spoiled_, 0);
  fill(const_cast<std::byte*>(work.input), work.count * blocks.input, inputs_[rank_], salt);
}

uint64_t TestData::check(const Work& work, size_t salt) const {
  const Collective kind = work.collective;
  if (!work.receives(rank_)) return 0;
  if (kind == Collective::send || kind == Collective::putSignal)
    return compare(work.output, work.count, inputs_[(rank_ + ranks_ - 1) % ranks_], salt);
  const size_t phase = salt + (blocksOf(kind, ranks_, true).input > 1 ? rank_ * work.count : 0);
  uint64_t wrong = 0;
  for (int block = 0; block < blocksOf(kind, ranks_, rank_ == 0).output; ++block) {
    wrong +=
        compare(work.output + block * work.count * size_, work.count, reduces(kind) ? reduced_ : inputs_[block], phase);
  }
  return wrong;
}

}  // namespace braid::bench
