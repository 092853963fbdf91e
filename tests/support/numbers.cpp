#include "support/numbers.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace braid::test {
namespace {

uint64_t lowBits(size_t count) { return count == 64 ? UINT64_MAX : (uint64_t{1} << count) - 1; }

struct Format {
  explicit Format(ncclDataType_t type)
      : width(8 * static_cast<int>(sizeOf(type))),
        mantissa(mantissaBits(type)),
        bias((1 << (width - mantissa - 2)) - 1),
        nan(lowBits(width - 1)),
        infinity(nan & ~lowBits(mantissa)),
        largest(type == ncclFloat8e4m3 ? nan - 1 : infinity - 1) {}

  int width;
  int mantissa;
  int bias;
  uint64_t nan;
  uint64_t infinity;
  uint64_t largest;
};

template <class Value, class Combine>
Value pairwise(std::vector<Value> values, Combine combine) {
  while (values.size() > 1) {
    std::vector<Value> next;
    for (size_t i = 0; i < values.size(); i += 2) {
      next.push_back(i + 1 < values.size() ? combine(values[i], values[i + 1]) : values[i]);
    }
    values = std::move(next);
  }
  return values[0];
}

template <class Real>
uint64_t reduceFloats(ncclDataType_t type, ncclRedOp_t op, const std::vector<uint64_t>& terms) {
  const auto headroom = static_cast<Real>(op == ncclAvg ? std::bit_ceil(terms.size()) : 1);
  std::vector<Real> values(terms.size());
  std::ranges::transform(terms, values.begin(),
                         [&](uint64_t bits) { return static_cast<Real>(decode(type, bits)) / headroom; });
  const Real result = pairwise(values, [op](Real left, Real right) {
    if (op == ncclProd) return left * right;
    if (op == ncclSum || op == ncclAvg) return left + right;
    if (std::isnan(left) || std::isnan(right)) return std::isnan(left) ? right : left;
    const bool leftIsLess = left == right ? std::signbit(left) : left < right;
    return leftIsLess == (op == ncclMin) ? left : right;
  });
  return encode(type, op == ncclAvg ? result / (static_cast<Real>(terms.size()) / headroom) : result);
}

uint64_t reduceIntegers(ncclDataType_t type, ncclRedOp_t op, const std::vector<uint64_t>& terms) {
  const size_t unused = 64 - 8 * sizeOf(type);
  const bool isSigned = type == ncclInt8 || type == ncclInt32 || type == ncclInt64;
  const auto signedValue = [&](uint64_t bits) { return static_cast<int64_t>(bits << unused) >> unused; };
  const uint64_t mask = lowBits(64 - unused);
  const uint64_t result = mask & pairwise(terms, [&](uint64_t left, uint64_t right) {
                            if (op == ncclProd) return left * right;
                            if (op == ncclSum || op == ncclAvg) return left + right;
                            const bool leftIsLess = isSigned ? signedValue(left) < signedValue(right) : left < right;
                            return leftIsLess == (op == ncclMin) ? left : right;
                          });
  if (op != ncclAvg) return result;
  return isSigned ? mask & static_cast<uint64_t>(signedValue(result) / std::ssize(terms)) : result / terms.size();
}

}  // namespace

size_t sizeOf(ncclDataType_t type) {
  return std::array<size_t, ncclNumTypes>{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}.at(type);
}

bool isFloat(ncclDataType_t type) { return type >= ncclFloat16; }

int mantissaBits(ncclDataType_t type) { return std::array{10, 23, 52, 7, 3, 2}.at(type - ncclFloat16); }

double decode(ncclDataType_t type, uint64_t bits) {
  const Format format(type);
  const uint64_t magnitude = bits & format.nan;
  const double sign = magnitude == bits ? 1 : -1;
  if (magnitude > format.largest) return magnitude == format.infinity ? sign * HUGE_VAL : std::nan("");
  const auto exponent = static_cast<int>(magnitude >> format.mantissa);
  const uint64_t significand =
      (magnitude & lowBits(format.mantissa)) | (exponent > 0 ? uint64_t{1} << format.mantissa : 0);
  return sign * std::ldexp(static_cast<double>(significand), std::max(exponent, 1) - format.bias - format.mantissa);
}

uint64_t encode(ncclDataType_t type, double value) {
  const Format format(type);
  if (std::isnan(value)) return format.nan;
  const uint64_t sign = std::signbit(value) ? format.nan + 1 : 0;
  const uint64_t overflow = format.width == 8 ? format.largest : format.infinity;
  if (std::isinf(value)) return sign | overflow;
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  const auto steps = static_cast<uint64_t>(std::nearbyint(std::ldexp(std::abs(value), format.mantissa - exponent)));
  const uint64_t magnitude = (static_cast<uint64_t>(exponent + format.bias - 1) << format.mantissa) + steps;
  return sign | (magnitude > format.largest ? overflow : magnitude);
}

uint64_t reduceElements(ncclDataType_t type, ncclRedOp_t op, const std::vector<uint64_t>& terms) {
  if (terms.size() == 1) return terms[0];
  if (!isFloat(type)) return reduceIntegers(type, op, terms);
  return type == ncclFloat64 ? reduceFloats<double>(type, op, terms) : reduceFloats<float>(type, op, terms);
}

}  // namespace braid::test
