// NCCL's data types. Each element type says how a value is stored in a buffer (`Stored`), in which type it is reduced
// (`Wide`), and how to convert between the two (`widen` and `narrow`). Host and device give the same bits.
#pragma once

#include <nccl.h>

#include <array>
#include <bit>
#include <string_view>

#include "base/portable.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace braid {

struct TypeFacts {
  std::string_view name;
  uint32_t bytes;
  bool isFloat;
  bool isSignedInteger;
};

/// Indexed by ncclDataType_t.
constexpr std::array<TypeFacts, ncclNumTypes> kTypes{{
    {"int8", 1, false, true},
    {"uint8", 1, false, false},
    {"int32", 4, false, true},
    {"uint32", 4, false, false},
    {"int64", 8, false, true},
    {"uint64", 8, false, false},
    {"float16", 2, true, false},
    {"float32", 4, true, false},
    {"float64", 8, true, false},
    {"bfloat16", 2, true, false},
    {"float8e4m3", 1, true, false},
    {"float8e5m2", 1, true, false},
}};

/// An integer type, signed or not. The two differ only in comparison and division, for which Reduction::isSigned tells
/// them apart.
template <class Bits>
struct Integer {
  using Stored = Bits;
  using Wide = Bits;
  static BRAID_PORTABLE Wide widen(Stored bits) { return bits; }
  static BRAID_PORTABLE Stored narrow(Wide value) { return value; }
};

/// All bits set but the sign bit. GPUs produce this NaN, so every float type narrows each NaN to it and a CPU gives a
/// GPU's bits. For an integer type it is the largest signed value.
template <class Bits>
constexpr Bits kOneNan = static_cast<Bits>(~Bits{0}) >> 1;

template <class Bits, class Number>
struct NativeFloat {
  using Stored = Bits;
  using Wide = Number;
  static BRAID_PORTABLE Wide widen(Stored bits) { return std::bit_cast<Wide>(bits); }
  static BRAID_PORTABLE Stored narrow(Wide value) {
    return value != value ? kOneNan<Bits> : std::bit_cast<Stored>(value);
  }
};

using Float32 = NativeFloat<uint32_t, float>;
using Float64 = NativeFloat<uint64_t, double>;

/// Converts between fp32 and a float type with fewer exponent bits. The code has no branches, so that loops over it
/// vectorise. `kLargest` is the bit pattern of the largest finite value. The next pattern is infinity if
/// `kHasInfinity`, and all others above it are NaN. A value that is too large narrows to `kOverflow`.
template <class Bits, int kMantissaBits, uint32_t kLargest, uint32_t kOverflow, bool kHasInfinity>
struct SmallFloatInSoftware {
  static constexpr int kSignShift = 32 - 8 * sizeof(Bits);
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kBias = (1U << (8 * sizeof(Bits) - kMantissaBits - 2)) - 1;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr uint32_t kInfinity = 0x7f800000;
  /// The fp32 number whose last mantissa bit is worth one subnormal step of the small type. Adding it to a tiny value
  /// makes the hardware round that value to such steps.
  static constexpr uint32_t kSubnormalAnchor = kRebias + ((kDropped + 1) << 23);

  static BRAID_PORTABLE float widen(Bits bits) {
    const uint32_t magnitude = bits & kOneNan<Bits>;
    const float subnormal = std::bit_cast<float>(kSubnormalAnchor + magnitude) - std::bit_cast<float>(kSubnormalAnchor);
    const uint32_t normal = (magnitude << kDropped) + kRebias;
    const uint32_t finite = magnitude < (1U << kMantissaBits) ? std::bit_cast<uint32_t>(subnormal) : normal;
    const uint32_t special = kHasInfinity && magnitude == kLargest + 1 ? kInfinity : kOneNan<uint32_t>;
    return std::bit_cast<float>((magnitude > kLargest ? special : finite) | ((bits ^ magnitude) << kSignShift));
  }

  static BRAID_PORTABLE Bits narrow(float value) {
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) & kOneNan<uint32_t>;
    const uint32_t sign = (std::bit_cast<uint32_t>(value) ^ magnitude) >> kSignShift;
    const float anchored = std::bit_cast<float>(magnitude) + std::bit_cast<float>(kSubnormalAnchor);
    const uint32_t toNearestEven = (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1);
    const uint32_t normal = (magnitude - kRebias + toNearestEven) >> kDropped;
    const uint32_t rounded =
        magnitude < kRebias + (1U << 23) ? std::bit_cast<uint32_t>(anchored) - kSubnormalAnchor : normal;
    return static_cast<Bits>(magnitude > kInfinity ? kOneNan<Bits> : (rounded > kLargest ? kOverflow : rounded) | sign);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
#ifdef __CUDA_ARCH__
  static BRAID_PORTABLE Wide widen(Stored bits) { return __half2float(__ushort_as_half(bits)); }
  static BRAID_PORTABLE Stored narrow(Wide value) { return __half_as_ushort(__float2half_rn(value)); }
#else
  using Software = SmallFloatInSoftware<Stored, 10, 0x7bff, 0x7c00, true>;
  static BRAID_PORTABLE Wide widen(Stored bits) { return Software::widen(bits); }
  static BRAID_PORTABLE Stored narrow(Wide value) { return Software::narrow(value); }
#endif
};

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  static BRAID_PORTABLE Wide widen(Stored bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static BRAID_PORTABLE Stored narrow(Wide value) {
#ifdef __CUDA_ARCH__
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const auto bits = std::bit_cast<uint32_t>(value);
    return static_cast<Stored>(value != value ? kOneNan<Stored> : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
#endif
  }
};

/// Both 8-bit floats saturate at their largest finite value, as in NCCL.
template <int kMantissaBits, uint32_t kLargest, bool kHasInfinity>
struct Float8 {
  using Stored = uint8_t;
  using Wide = float;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  static constexpr auto kFormat = kHasInfinity ? __NV_E5M2 : __NV_E4M3;
  static BRAID_PORTABLE Wide widen(Stored bits) { return __half2float(__nv_cvt_fp8_to_halfraw(bits, kFormat)); }
  static BRAID_PORTABLE Stored narrow(Wide value) { return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, kFormat); }
#else
  using Software = SmallFloatInSoftware<Stored, kMantissaBits, kLargest, kLargest, kHasInfinity>;
  static BRAID_PORTABLE Wide widen(Stored bits) { return Software::widen(bits); }
  static BRAID_PORTABLE Stored narrow(Wide value) { return Software::narrow(value); }
#endif
};

using Float8E4M3 = Float8<3, 0x7e, false>;
using Float8E5M2 = Float8<2, 0x7b, true>;

/// Calls `visit` with an empty object of the element type for `type`, which turns the run-time type into a template
/// argument.
BRAID_ANY_VISITOR
template <class Visitor>
BRAID_PORTABLE auto withElement(ncclDataType_t type, Visitor&& visit) {
  switch (type) {
    case ncclInt32:
    case ncclUint32:
      return visit(Integer<uint32_t>{});
    case ncclInt64:
    case ncclUint64:
      return visit(Integer<uint64_t>{});
    case ncclFloat16:
      return visit(Float16{});
    case ncclFloat32:
      return visit(Float32{});
    case ncclFloat64:
      return visit(Float64{});
    case ncclBfloat16:
      return visit(BFloat16{});
    case ncclFloat8e4m3:
      return visit(Float8E4M3{});
    case ncclFloat8e5m2:
      return visit(Float8E5M2{});
    default:
      return visit(Integer<uint8_t>{});
  }
}

}  // namespace braid
