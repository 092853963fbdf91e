// The arithmetic of a reduction, written once for CPUs and GPUs.
#pragma once

#include <type_traits>

#include "base/element.hpp"

namespace braid {

/// How two values are combined. `extremum` is the minimum or the maximum, as Reduction::wantsMax says.
enum class Fold : uint8_t { sum, product, extremum, bitAnd, bitOr, bitXor };

/// Where to find the scalar by which a rank multiplies its own input before reducing or sending it, as for
/// ncclRedOpCreatePreMulSum.
enum class Factor : uint8_t { none, immediate, pointer };

/// A data type and an ncclRedOp_t, in the form that executors use.
struct Reduction {
  uint64_t factorBits = 0;  ///< The scalar's bits, or its address if `factor` is Factor::pointer.
  uint16_t divisor = 1;     ///< For an average, the number that divides the finished sum.
  uint8_t type = ncclUint8;
  Fold fold = Fold::sum;
  Factor factor = Factor::none;
  bool wantsMax = false;
  bool isSigned = false;

  [[nodiscard]] BRAID_PORTABLE ncclDataType_t dataType() const { return static_cast<ncclDataType_t>(type); }
};

/// The operations of a reduction on one of the element types of element.hpp.
template <class Element>
struct Arithmetic {
  using Stored = typename Element::Stored;
  using Wide = typename Element::Wide;
  static constexpr bool kIsFloat = std::is_floating_point_v<Wide>;

  template <Fold kFold>
  static BRAID_PORTABLE Wide fold(Wide left, Wide right, const Reduction& how) {
    if constexpr (kFold == Fold::sum) {
      return static_cast<Wide>(left + right);
    } else if constexpr (kFold == Fold::product) {
      return static_cast<Wide>(left * right);
    } else if constexpr (kFold >= Fold::bitAnd) {
      return static_cast<Wide>(kFold == Fold::bitAnd  ? left & right
                               : kFold == Fold::bitOr ? left | right
                                                      : left ^ right);
    } else if constexpr (kIsFloat) {
      return floatExtremum(left, right, how.wantsMax);
    } else {
      // Flipping the sign bit orders signed numbers as unsigned ones, and flipping all bits reverses the order.
      const auto flip = static_cast<Wide>((how.isSigned ? ~kOneNan<Wide> : 0) ^ (how.wantsMax ? ~Wide{0} : 0));
      return static_cast<Wide>(left ^ flip) < static_cast<Wide>(right ^ flip) ? left : right;
    }
  }

  static BRAID_PORTABLE Wide factorOf(const Reduction& how) {
    return Element::widen(how.factor == Factor::pointer ? *std::bit_cast<const Stored*>(how.factorBits)
                                                        : static_cast<Stored>(how.factorBits));
  }

  static BRAID_PORTABLE Stored scaled(Stored bits, Wide factor) {
    return Element::narrow(static_cast<Wide>(Element::widen(bits) * factor));
  }

  /// The scale for each term of a float average. It is a power of two, so it changes no mantissa, and is small enough
  /// that the sum overflows only if the average does.
  static BRAID_PORTABLE Wide headroom(const Reduction& how) {
    if constexpr (kIsFloat) {
      float scale = 1;
      for (uint32_t covered = 1; covered < how.divisor; covered *= 2) scale *= 0.5F;
      return scale;
    } else {
      return 1;
    }
  }

  /// Finishes an average whose terms were multiplied by `headroom`.
  static BRAID_PORTABLE Wide divided(Wide sum, Wide headroom, const Reduction& how) {
    if constexpr (kIsFloat) {
      return sum / (static_cast<Wide>(how.divisor) * headroom);
    } else {
      const bool negative = how.isSigned && sum > kOneNan<Wide>;
      const auto quotient = static_cast<Wide>(static_cast<Wide>(negative ? 0 - sum : sum) / how.divisor);
      return static_cast<Wide>(negative ? 0 - quotient : quotient);
    }
  }

 private:
  /// The minimum or maximum as a GPU computes it: a NaN loses to any number, and -0 is less than +0.
  static BRAID_PORTABLE Wide floatExtremum(Wide left, Wide right, bool wantsMax) {
#ifdef __CUDA_ARCH__
    return wantsMax ? fmax(left, right) : fmin(left, right);
#else
    using Order = std::conditional_t<sizeof(Wide) == 4, int32_t, int64_t>;
    const auto order = [flip = wantsMax ? Order{-1} : Order{0}](Wide value) {
      const auto bits = std::bit_cast<Order>(value);
      constexpr auto kLast = static_cast<Order>(kOneNan<std::make_unsigned_t<Order> >);
      return value != value ? kLast : (bits < 0 ? bits ^ kLast : bits) ^ flip;
    };
    return order(left) < order(right) ? left : right;
#endif
  }
};

}  // namespace braid
