// Conversions and the CPU's vector code, against the tests' own arithmetic.
#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <random>

#include "executor/cpu/vector_code.hpp"
#include "support/numbers.hpp"

namespace braid {
namespace {

TEST(Reference, KnowsTheFormats) {
  EXPECT_EQ(test::decode(ncclFloat16, 0x7bff), 65504);
  EXPECT_EQ(test::decode(ncclFloat16, 0x0001), 0x1p-24);
  EXPECT_EQ(test::decode(ncclBfloat16, 0xc0a0), -5);
  EXPECT_EQ(test::decode(ncclFloat8e4m3, 0x7e), 448);
  EXPECT_EQ(test::decode(ncclFloat8e5m2, 0x7b), 57344);
  EXPECT_EQ(test::encode(ncclFloat32, 0.1), std::bit_cast<uint32_t>(0.1F));
  EXPECT_EQ(test::encode(ncclFloat64, -0.1), std::bit_cast<uint64_t>(-0.1));
}

template <class Element>
void checkEveryValue(ncclDataType_t type) {
  using Stored = typename Element::Stored;
  for (uint32_t bits = 0; bits <= std::numeric_limits<Stored>::max(); ++bits) {
    const auto value = static_cast<float>(test::decode(type, bits));
    const float widened = Element::widen(static_cast<Stored>(bits));
    ASSERT_TRUE(std::isnan(value) ? std::isnan(widened)
                                  : std::bit_cast<uint32_t>(value) == std::bit_cast<uint32_t>(widened))
        << bits;
    // The value itself, the tie with the one below, both sides of the tie, and what overflows.
    const float tie = value / 2 + static_cast<float>(test::decode(type, static_cast<Stored>(bits - 1))) / 2;
    for (const float probe :
         {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * value), value * 1.07F, value * 1e4F}) {
      ASSERT_EQ(Element::narrow(probe), test::encode(type, probe)) << probe;
    }
  }
}

TEST(Element, SmallFloatsConvertExactly) {
  checkEveryValue<Float16>(ncclFloat16);
  checkEveryValue<BFloat16>(ncclBfloat16);
  checkEveryValue<Float8E4M3>(ncclFloat8e4m3);
  checkEveryValue<Float8E5M2>(ncclFloat8e5m2);
}

void checkVectorCode(ncclDataType_t type, ncclRedOp_t op, size_t sourceCount, std::mt19937_64& random) {
  constexpr size_t kCount = 277;
  const size_t size = test::sizeOf(type);
  std::vector<std::vector<std::byte>> buffers(sourceCount, std::vector<std::byte>(kCount * size));
  std::vector<std::byte> expected(kCount * size);
  for (size_t i = 0; i < kCount; ++i) {
    std::vector<uint64_t> terms;
    for (auto& buffer : buffers) {
      const bool ordinary = test::isFloat(type) && i % 4 != 0;
      terms.push_back(ordinary ? test::encode(type, std::normal_distribution()(random)) : random() >> (64 - 8 * size));
      std::memcpy(&buffer[i * size], &terms.back(), size);
    }
    const uint64_t result = test::reduceElements(type, op, terms);
    std::memcpy(&expected[i * size], &result, size);
  }
  std::vector<const std::byte*> sources(sourceCount);
  std::ranges::transform(buffers, sources.begin(), [](const auto& buffer) { return buffer.data(); });
  const Reduction how{.divisor = op == ncclAvg ? uint16_t(sourceCount) : uint16_t{1},
                      .type = uint8_t(type),
                      .fold = std::array{Fold::sum, Fold::product, Fold::extremum, Fold::extremum, Fold::sum}.at(op),
                      .wantsMax = op == ncclMax,
                      .isSigned = kTypes[type].isSignedInteger};
  for (const cpu::VectorCode& code : cpu::vectorCodes()) {
    std::vector<std::byte> actual(kCount * size);
    code.reduce(how, true, sources, actual.data(), actual.size());
    EXPECT_TRUE(actual == expected) << code.name << ", " << kTypes[type].name << ", operator " << op << ", "
                                    << sourceCount << " sources";
  }
}

TEST(VectorCode, EveryInstructionSetGivesThePairwiseTree) {
  std::mt19937_64 random(1);
  for (int type = 0; type < ncclNumTypes; ++type) {
    for (int op = 0; op < ncclNumOps; ++op) {
      for (const size_t sources : {2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 29, 64}) {
        checkVectorCode(static_cast<ncclDataType_t>(type), static_cast<ncclRedOp_t>(op), sources, random);
      }
    }
  }
}

}  // namespace
}  // namespace braid
