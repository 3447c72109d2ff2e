#pragma once

// Elements as bits, and the transforms of a GEMM's operands that change its result in a known way.
// A card that is always wrong for certain data passes a plain repeat, but not a transformed one.

#include <sdcwatch/scan/detail/element.hpp>

namespace sdcwatch::detail {

/// A set of transforms of a GEMM's left factor and addend. The values are stored in evidence logs.
using Transform = std::uint8_t;
inline constexpr Transform kNegate = 1;
inline constexpr Transform kScale = 2;  ///< By 2 to the power of `kScaleExponent`.
inline constexpr Transform kRoll = 4;   ///< Each row takes the place of an earlier one.
inline constexpr int kScaleExponent = 3;

/// How far `kRoll` moves the rows: to other lanes of a tile, and to other tiles.
SDCWATCH_HOST_DEVICE constexpr std::uint64_t roll_of(std::uint64_t rows) noexcept {
  return rows > 512 ? 293 : rows > 37 ? 37 : rows > 1 ? 1 : 0;
}

/// The bit fields of a floating-point type that is known only at run time. All 0 for an integer.
struct BitLayout {
  std::uint64_t sign = 0;
  std::uint64_t non_finite = 0;
  int mantissa_bits = 0;
  int bias = 0;

  SDCWATCH_HOST_DEVICE explicit BitLayout(Dtype dtype) noexcept {
    if (!is_float(dtype)) return;
    dispatch(dtype, [this](auto tag) {
      using F = Format<decltype(tag)::kValue>;
      sign = std::uint64_t{F::kMagnitude} + 1;
      non_finite = F::kNonFinite;
      mantissa_bits = F::kMantissaBits;
      bias = F::kBias;
    });
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE double least_normal() const noexcept {
    return power_of_two(1 - bias);
  }

  /// Negates and scales one element. Zeros, subnormals and the largest values are not scaled;
  /// `scaling_is_exact` finds out afterwards if that mattered.
  template <class Word>
  [[nodiscard]] SDCWATCH_HOST_DEVICE Word transformed(Word bits,
                                                      Transform transform) const noexcept {
    const std::uint64_t one = std::uint64_t{1} << mantissa_bits;
    const auto step = static_cast<Word>((transform & kScale) != 0 ? kScaleExponent * one : 0);
    const auto flip = static_cast<Word>((transform & kNegate) != 0 ? sign : 0);
    const auto above_least =
        static_cast<Word>((bits & static_cast<Word>(sign - 1)) - static_cast<Word>(one));
    const bool scales = above_least < static_cast<Word>(non_finite - one - step);
    return static_cast<Word>(static_cast<Word>(bits + (scales ? step : Word{0})) ^ flip);
  }

  /// Whether both are zeros or both are NaN. A transform keeps neither a zero's sign nor a NaN's
  /// bits.
  [[nodiscard]] SDCWATCH_HOST_DEVICE bool are_alike(std::uint64_t a,
                                                    std::uint64_t b) const noexcept {
    return sign != 0 && (((a | b) & (sign - 1)) == 0 || (is_nan(a) && is_nan(b)));
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE bool is_nan(std::uint64_t bits) const noexcept {
    const std::uint64_t least_nan = non_finite == sign - 1 ? non_finite : non_finite + 1;
    return sign != 0 && (bits & (sign - 1)) >= least_nan;
  }

  /// See `Operand::is_poisoned`.
  template <class Word>
  [[nodiscard]] SDCWATCH_HOST_DEVICE bool is_poison(Word bits) const noexcept {
    return static_cast<Word>(~bits) == 0 || is_nan(bits);
  }

  /// The bits of a value within the type's range, truncated to the type's precision.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t bits_of(double value) const noexcept {
    const auto wide = bit_cast<std::uint64_t>(value);
    const int field = exponent_of(value) + bias;
    if (field <= 0) return 0;
    return (wide >> 63) * sign | static_cast<std::uint64_t>(field) << mantissa_bits |
           (wide << 12 >> (64 - mantissa_bits));
  }
};

/// Aligned elements of one size, whatever their type.
template <class Word>
struct Words {
  SDCWATCH_HOST_DEVICE static Word load(const void* data, std::uint64_t index) noexcept {
#ifdef __CUDA_ARCH__
    return static_cast<const Word*>(data)[index];
#else
    Word word = 0;
    std::memcpy(&word, static_cast<const Word*>(data) + index, sizeof(word));
    return word;
#endif
  }

  SDCWATCH_HOST_DEVICE static void store(void* data, std::uint64_t index,
                                         std::uint64_t bits) noexcept {
    const auto word = static_cast<Word>(bits);
#ifdef __CUDA_ARCH__
    static_cast<Word*>(data)[index] = word;
#else
    std::memcpy(static_cast<Word*>(data) + index, &word, sizeof(word));
#endif
  }
};

#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
SDCWATCH_HOST_DEVICE void with_words(Dtype dtype, Visitor&& visit) {
  switch (size_of(dtype)) {
    case 8:
      return visit(Words<std::uint64_t>{});
    case 4:
      return visit(Words<std::uint32_t>{});
    case 2:
      return visit(Words<std::uint16_t>{});
    default:
      return visit(Words<std::uint8_t>{});
  }
}

/// An element's value, or NaN if it is not finite.
SDCWATCH_HOST_DEVICE inline double value_of(std::uint64_t bits, Dtype dtype) noexcept {
  return value_at(&bits, dtype);
}

SDCWATCH_HOST_DEVICE inline double magnitude_of(double value) noexcept {
  return bit_cast<double>(bit_cast<std::uint64_t>(value) << 1 >> 1);
}

/// `std::isfinite`, in a form that survives `-ffast-math`.
SDCWATCH_HOST_DEVICE inline bool is_finite_value(double value) noexcept {
  return exponent_of(value) != 1024;
}

}  // namespace sdcwatch::detail
