#pragma once

// Decodes one element of each floating-point type, and finds its histogram bin. The CPU and the GPU
// share these definitions.

#include <cstdint>
#include <sdcwatch/detail/bits.hpp>
#include <sdcwatch/scan/tensor.hpp>

namespace sdcwatch::detail {

inline constexpr std::uint32_t kHistogramBins = 32;
/// A *band* is a factor of four in magnitude. Its number is the top seven bits of an fp32 exponent,
/// which is the top byte of the magnitude. Each bin is one band, except that bin 0 has all bands up
/// to this one, and the last bin all from its own up.
inline constexpr int kFirstBand = 44;

SDCWATCH_HOST_DEVICE constexpr std::uint32_t bin_of_band(int band) noexcept {
  const int bin = band - kFirstBand;
  constexpr int kLast = kHistogramBins - 1;
  return static_cast<std::uint32_t>(bin < 0 ? 0 : bin > kLast ? kLast : bin);
}

/// The exponent field of a double, unbiased. Zero and subnormals give -1023.
SDCWATCH_HOST_DEVICE inline int exponent_of(double value) noexcept {
  return static_cast<int>(bit_cast<std::uint64_t>(value) >> 52 & 0x7ff) - 1023;
}

SDCWATCH_HOST_DEVICE inline std::uint32_t bin_of(double value) noexcept {
  return bin_of_band((exponent_of(value) + 127) >> 1);
}

/// Two to the power of `exponent`, which is at most 1023. Zero below the normal range.
SDCWATCH_HOST_DEVICE inline double power_of_two(int exponent) noexcept {
  return exponent < -1022 ? 0.0
                          : bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

/// A power of two that brings a finite fp32 magnitude near 1, so that fourth powers of it and of
/// its smaller neighbours can be summed in fp32.
class Float32Scale {
 public:
  SDCWATCH_HOST_DEVICE constexpr explicit Float32Scale(std::uint32_t magnitude_bits) noexcept
      : field_(magnitude_bits >> 23 > 253 ? 253 : magnitude_bits >> 23) {}

  /// The factor that scales a magnitude to near 1. `up` is its inverse.
  [[nodiscard]] SDCWATCH_HOST_DEVICE float down() const noexcept {
    return bit_cast<float>((254 - field_) << 23);
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE double up() const noexcept {
    return bit_cast<double>(static_cast<std::uint64_t>(field_ + 1023 - 127) << 52);
  }

 private:
  std::uint32_t field_;
};

/// The bit layout of a floating-point type. fp8 e4m3 has no Inf, and only its largest magnitude is
/// NaN.
template <class Word, int kExponentBits, bool kHasInf = true>
struct FloatLayout {
  using Bits = Word;
  static constexpr int kMantissaBits = 8 * sizeof(Bits) - 1 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr Bits kMagnitude = static_cast<Bits>(~Bits{0}) >> 1;
  /// Magnitudes from here up are Inf or NaN.
  static constexpr Bits kNonFinite =
      kHasInf ? static_cast<Bits>(kMagnitude >> kMantissaBits << kMantissaBits) : kMagnitude;

  SDCWATCH_HOST_DEVICE static constexpr bool is_finite(Bits bits) noexcept {
    return (bits & kMagnitude) < kNonFinite;
  }
  SDCWATCH_HOST_DEVICE static constexpr bool is_inf(Bits bits) noexcept {
    return kHasInf && (bits & kMagnitude) == kNonFinite;
  }

  /// The element's value, which is exact if the element is finite.
  SDCWATCH_HOST_DEVICE static double value(Bits bits) noexcept {
    if constexpr (sizeof(Bits) == 8) {
      return bit_cast<double>(bits);
#ifndef __CUDA_ARCH__  // On a GPU, `--use_fast_math` would flush subnormals in this conversion.
    } else if constexpr (kExponentBits == 8) {
      return bit_cast<float>(std::uint32_t{bits} << (32 - 8 * sizeof(Bits)));
#endif
    } else {
      const auto field = static_cast<int>((bits & kMagnitude) >> kMantissaBits);
      const int one = 1 << kMantissaBits;
      const int mantissa = static_cast<int>(bits & (one - 1)) + (field == 0 ? 0 : one);
      const double unit = power_of_two((field == 0 ? 1 : field) - kBias - kMantissaBits);
      return (1 - 2 * static_cast<int>(bits >> (8 * sizeof(Bits) - 1))) * mantissa * unit;
    }
  }
};

/// The `FloatLayout` of a `Dtype`.
template <Dtype kDtype>
struct Format;
template <>
struct Format<Dtype::kFloat32> : FloatLayout<std::uint32_t, 8> {};
template <>
struct Format<Dtype::kBFloat16> : FloatLayout<std::uint16_t, 8> {};
template <>
struct Format<Dtype::kFloat16> : FloatLayout<std::uint16_t, 5> {};
template <>
struct Format<Dtype::kFloat8E4M3> : FloatLayout<std::uint8_t, 4, false> {};
template <>
struct Format<Dtype::kFloat8E5M2> : FloatLayout<std::uint8_t, 5> {};
template <>
struct Format<Dtype::kFloat64> : FloatLayout<std::uint64_t, 11> {};

template <Dtype kDtype>
struct DtypeTag {
  static constexpr Dtype kValue = kDtype;
};

/// Calls `visit(DtypeTag<dtype>{})`, to turn a run-time type into a compile-time one. Integers are
/// passed as fp32, which is harmless because no scan reads their values.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
SDCWATCH_HOST_DEVICE decltype(auto) dispatch(Dtype dtype, Visitor&& visit) {
  switch (dtype) {
    case Dtype::kBFloat16:
      return visit(DtypeTag<Dtype::kBFloat16>{});
    case Dtype::kFloat16:
      return visit(DtypeTag<Dtype::kFloat16>{});
    case Dtype::kFloat8E4M3:
      return visit(DtypeTag<Dtype::kFloat8E4M3>{});
    case Dtype::kFloat8E5M2:
      return visit(DtypeTag<Dtype::kFloat8E5M2>{});
    case Dtype::kFloat64:
      return visit(DtypeTag<Dtype::kFloat64>{});
    default:
      return visit(DtypeTag<Dtype::kFloat32>{});
  }
}

/// Reads one element at any alignment. Returns NaN if the element is not finite.
SDCWATCH_HOST_DEVICE inline double value_at(const void* element, Dtype dtype) noexcept {
  return dispatch(dtype, [element](auto tag) {
    using F = Format<decltype(tag)::kValue>;
    typename F::Bits bits = 0;
    memcpy(&bits, element, sizeof(bits));
    return F::is_finite(bits) ? F::value(bits) : bit_cast<double>(~std::uint64_t{0} >> 1);
  });
}

}  // namespace sdcwatch::detail
